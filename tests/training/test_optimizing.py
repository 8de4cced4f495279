import lightning
import pytest
import torch
from helpers import QUIET, TINY, command, gap, shaken, write_corpus
from lightning.pytorch.callbacks import Timer
from torch.utils.data import DataLoader

import odeformer as of
from odeformer.runs.folder import Folder
from odeformer.training.muon import Muon, orthogonalised


class Record(lightning.Callback):
    def __init__(self):
        self.rates, self.weights, self.validated = [], [], []

    def on_train_batch_start(self, trainer, *_):
        self.rates.append([group["lr"] for group in trainer.optimizers[0].param_groups])

    def on_train_batch_end(self, _, task, *__):
        self.weights.append(flat(task))

    def on_validation_batch_start(self, _, task, *__):
        self.validated.append(flat(task))


def flat(task):
    return torch.cat([p.detach().flatten() for p in task.parameters()])


def new_task(**settings):
    torch.manual_seed(0)
    return of.LanguageModeling(10, 8, dim=16, heads=2, depth=2, dropout=0, lr=0.02, **settings)


def fit(task, steps, checkpoint=None, **settings):
    record, data = Record(), DataLoader(torch.arange(8)[:, None].repeat(1, 7), 8)
    trainer = lightning.Trainer(
        max_steps=steps, callbacks=[record], num_sanity_val_steps=0, **QUIET, **settings
    )
    trainer.fit(task, data, data, ckpt_path=checkpoint, weights_only=True)
    return record


def test_muon_moves_matrices_as_torchs_does_and_the_rest_as_adamw():
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in [(16, 48), (48, 16), (16, 16), (16, 48), (5, 7), (9,)]]
    ours, theirs = ([p.clone().requires_grad_() for p in start] for _ in range(2))
    groups = [{"params": ours[:4], "muon": True}, {"params": ours[4:]}]
    optimizers = [
        Muon(groups, 0.01, (0.9, 0.99), 0.1),
        torch.optim.Muon(theirs[:4], 0.01, 0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[4:], 0.01, (0.9, 0.99), weight_decay=0.1),
    ]
    for _ in range(5):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    gaps = [gap(one - p, other - p) for one, other, p in zip(ours, theirs, start, strict=True)]
    assert max(gaps[:4]) < 0.03  # torch iterates in bf16
    assert max(gaps[4:]) < 1e-4


def test_the_iteration_is_the_quintic_on_each_singular_value():
    torch.manual_seed(0)
    matrix = torch.randn(6, 9, dtype=torch.float64)
    left, values, right = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    found, zero = orthogonalised((matrix, 0 * matrix))
    assert gap(found, left * values @ right) < 1e-10
    assert not zero.any()


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true", "scaled"])
def test_muon_gets_the_blocks_matrices_and_learns(precision):
    task, settings = new_task(optimizer="muon", ema=0.9), {"precision": precision}
    if precision == "scaled":  # which Lightning itself offers only on a GPU
        scaler = torch.amp.GradScaler("cpu", init_scale=256)
        settings = {"plugins": lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)}
    fit(task, 25, check_val_every_n_epoch=25, gradient_clip_val=1, **settings)
    (group,) = [group for group in task.trainer.optimizers[0].param_groups if group["muon"]]
    assert set(group["params"]) == {p for p in task.model.encoder.parameters() if p.ndim == 2}
    assert task.trainer.callback_metrics["val/loss"] < 0.5


@pytest.mark.parametrize(
    ("schedule", "wanted"), [("linear", [0.5, 1, 1, 0.505]), ("constant", [0.5, 1, 1, 1])]
)
def test_a_schedule_has_its_shape_in_every_group(schedule, wanted):
    rates = fit(new_task(schedule=schedule, warmup=2, optimizer="muon"), 10).rates
    for update, share in zip([0, 2, 6, 8], wanted, strict=True):
        assert rates[update] == pytest.approx([0.02 * share] * 3)


def test_the_average_is_validated_and_kept_and_does_not_disturb_training(tmp_path):
    average = flat(new_task())
    raw, record = fit(new_task(), 12), fit(task := new_task(ema=0.5), 12)
    assert gap(record.weights, raw.weights) == 0
    for update, weights in enumerate(raw.weights, 1):
        average = average.lerp(weights, 1 - min(0.5, update / (update + 9)))
        assert gap(record.validated[update - 1], average) < 1e-6
    task.trainer.save_checkpoint(tmp_path / "a.ckpt")
    loaded = of.LanguageModeling.load_from_checkpoint(tmp_path / "a.ckpt", weights_only=True)
    assert gap(flat(task), average) < 1e-6
    assert gap(flat(loaded), average) < 1e-6


def test_muon_and_the_average_resume_exactly(tmp_path):
    settings = {"optimizer": "muon", "ema": 0.9, "schedule": "constant", "warmup": 0}
    fit(whole := new_task(**settings), 6)
    fit(first := new_task(**settings), 3)
    first.trainer.save_checkpoint(tmp_path / "a.ckpt")
    fit(second := new_task(**settings), 6, tmp_path / "a.ckpt")
    assert gap(flat(second), flat(whole)) == 0


@pytest.mark.parametrize(
    "flags",
    [
        ["--model.ema", 0.99],
        ["--trainer.callbacks+=lightning.pytorch.callbacks.EMAWeightAveraging"],
    ],
)
def test_the_stored_model_is_the_one_that_was_scored(tmp_path, flags):
    data = ["--data", "TextCorpus", "--data.path", write_corpus(tmp_path / "a.txt")]
    flags = [*flags, "--data.context", 8, "--trainer.max_steps", 10, "--out", tmp_path / "run"]
    command("fit", "--model", "LanguageModeling", *TINY, *data, *flags)
    losses = [
        float(row["val/loss"]) for row in Folder(tmp_path / "run").metrics() if row["val/loss"]
    ]
    stored = command("validate", tmp_path / "run", "--json").json["loss"]
    assert stored == pytest.approx(min(losses), rel=1e-5)


@pytest.mark.parametrize(("verb", "part"), [("validate", "val"), ("test", "test")])
def test_each_of_several_loaders_is_scored_as_if_alone(verb, part):
    task = shaken(new_task())
    loaders = [DataLoader(torch.randint(10, (n, 7)), 4) for n in (6, 9)]

    def score(data):
        return getattr(lightning.Trainer(**QUIET), verb)(task, data, verbose=False)[0]

    both, alone = score(loaders), [score(loader)[f"{part}/loss"] for loader in loaders]
    assert [both[f"{part}/loss"], both[f"{part}/loss/dataloader_idx_1"]] == pytest.approx(alone)


@pytest.mark.parametrize("settings", [{"optimizer": "sgd"}, {"schedule": "step"}, {"ema": 1}])
def test_a_wrong_setting_is_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        new_task(**settings)


class Own(of.Task):
    def __init__(self, body, **settings):
        super().__init__(**settings)
        self.body = body

    def step(self, batch):
        return self.body(batch.float()[:, None]).sin().mean()


def test_muon_gets_the_matrices_of_a_loop_round_any_module():
    task = Own(of.Loop(torch.nn.Linear(7, 7)), optimizer="muon")
    fit(task, 1)
    (group,) = [group for group in task.trainer.optimizers[0].param_groups if group["muon"]]
    assert group["params"] == [task.body.module.weight]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "muon"}, "holds neither"),
        ({"compile": True}, "holds none"),
        ({"kinetic": 1}, "saw no solve"),
        ({"elastic_steps": [1, 2]}, "no solver to change"),
    ],
)
def test_a_setting_that_finds_nothing_to_act_on_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        fit(Own(torch.nn.Linear(7, 7), **settings), 1)


def test_under_a_time_limit_alone_the_schedule_spans_that_time(monkeypatch):
    """Each update takes a second."""
    task = new_task(schedule="linear", warmup=2)
    monkeypatch.setattr(Timer, "time_elapsed", lambda *_: task.trainer.global_step)
    timed = fit(task, -1, max_time={"seconds": 10}).rates
    counted = fit(new_task(schedule="linear", warmup=2), 10).rates
    assert gap(torch.tensor(timed), torch.tensor(counted)) < 1e-6


def test_a_run_in_which_muon_had_no_matrices_resumes(tmp_path):
    """As one of format 4 did, round any module but a transformer."""

    class Earlier(Own):
        _muon_resumes_empty = True

    fit(first := Earlier(of.Loop(torch.nn.Linear(7, 7)), optimizer="muon"), 1)
    first.trainer.save_checkpoint(tmp_path / "a.ckpt")
    task = Own(of.Loop(torch.nn.Linear(7, 7)), optimizer="muon")
    fit(task, 2, tmp_path / "a.ckpt")
    assert task.trainer.optimizers[0].state[task.body.module.weight]["step"] == 2
