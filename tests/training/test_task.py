import math
import warnings

import lightning
import pytest
import sacrebleu
import torch
import torch.nn.functional as F
from helpers import MODES, QUIET, gap, shaken, write_pairs
from torch.utils.data import DataLoader, TensorDataset

import odeformer as of

SMALL = {"dim": 16, "heads": 2, "depth": 2}


class Record(lightning.Callback):
    def __init__(self):
        self.updates, self.validations = [], []

    def on_train_batch_start(self, trainer, *_):
        self.rate = trainer.optimizers[0].param_groups[0]["lr"]

    def on_train_batch_end(self, trainer, *_):
        self.updates.append(
            {k: float(v) for k, v in trainer.callback_metrics.items()} | {"lr": self.rate}
        )

    def on_validation_end(self, trainer, _):
        self.validations.append((trainer.global_step, float(trainer.callback_metrics["val/nfe"])))

    def curve(self, name):
        return [update[name] for update in self.updates]


def loader(*tensors):
    return DataLoader(TensorDataset(*tensors), batch_size=8)


def train(task, data, steps, **settings):
    record = Record()
    trainer = lightning.Trainer(
        max_steps=steps, callbacks=[record], num_sanity_val_steps=0, **QUIET, **settings
    )
    if isinstance(data, lightning.LightningDataModule):
        trainer.fit(task, datamodule=data)
    else:
        trainer.fit(task, data, data)
    return record


def problem(name, **settings):
    """A task, and a plain DataLoader that it can learn by heart."""
    torch.manual_seed(0)
    settings = SMALL | {"lr": 0.02, "dropout": 0.05} | settings
    ids, labels = torch.randint(9, (16, 1)).repeat(1, 7), torch.arange(16) % 2
    if name == "ImageClassification":
        images = torch.rand(16, 3, 4, 4) * (1 + labels.view(-1, 1, 1, 1)) / 2
        return of.ImageClassification(2, 4, **settings), loader(images, labels)
    if name == "TextClassification":
        return of.TextClassification(2, 10, 8, **settings), loader(ids, ids[:, 0] % 2)
    tensors = (ids, ids) if name == "Translation" else (ids,)
    return getattr(of, name)(10, 8, **settings), loader(*tensors)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "name",
    [
        "ImageClassification",
        "LanguageModeling",
        "MaskedLanguageModeling",
        "TextClassification",
        "Translation",
    ],
)
def test_every_task_learns_in_every_gradient_mode(name, mode):
    task, data = problem(name, solver=MODES[mode], watch=False)
    losses = train(task, data, 40, limit_val_batches=0).curve("train/loss")
    assert sum(losses[-6:]) / 6 < 0.65 * losses[0]


def test_reversible_and_backprop_train_along_the_same_curve():
    curves = []
    for gradient in ("backprop", "reversible"):
        task, data = problem(
            "Translation", solver=of.Solver("leapfrog", gradient=gradient), kinetic=0.1
        )
        curves.append(
            train(task, data, 20, limit_val_batches=0, precision="64-true").curve("train/loss")
        )
    assert curves[1] == pytest.approx(curves[0], rel=1e-6)


def test_the_rate_warms_up_then_falls_and_validation_follows_the_last_update():
    task, data = problem("ImageClassification", warmup=5, schedule="cosine")
    record = train(task, data, 25, check_val_every_n_epoch=5)
    rates = record.curve("lr")
    assert rates[:5] == pytest.approx([0.004, 0.008, 0.012, 0.016, 0.02])
    assert rates[15] == pytest.approx(0.02 * 0.505)
    assert [step for step, _ in record.validations] == [10, 20, 25]


def test_gains_of_the_simplified_blocks_get_no_weight_decay():
    task, data = problem("LanguageModeling", block="sas")
    train(task, data, 1)
    free = task.trainer.optimizers[0].param_groups[1]
    block = task.model.encoder.blocks[0]
    assert free["weight_decay"] == 0
    assert {block.mlp_gain, block.attention_gain, block.attention.gamma} <= set(free["params"])


def test_elastic_training_draws_every_count_and_validates_at_its_own():
    record = train(*problem("LanguageModeling", elastic_steps=[3, 5]), 30)
    assert set(record.curve("train/nfe")) == {3, 4, 5}
    assert {nfe for _, nfe in record.validations} == {2}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"elastic_steps": []}, r"such as \[2,10\]"),
        ({"elastic_steps": [5, 2]}, r"reversed.*\[2, 5\]"),
        ({"elastic_steps": [0, 2]}, "at least 1"),
        ({"elastic_steps": [2, 4], "solver": of.Solver("dopri5")}, "needs a fixed method"),
        ({"elastic_steps": [1, 4], "weight_sets": 2}, "starts too low"),
        ({"kinetic": -1}, "kinetic"),
        ({"compile": "fast"}, "reduce-overhead"),
    ],
)
def test_a_wrong_training_setting_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        problem("LanguageModeling", **settings)


def test_the_penalty_lowers_the_kinetic_energy():
    energies = [
        train(*problem("LanguageModeling", kinetic=weight), 30).curve("train/kinetic")[-1]
        for weight in (1e-6, 1.0)
    ]
    assert energies[1] < energies[0] / 10


def test_the_watch_warns_once_names_the_cure_and_changes_no_result():
    weights = []
    for watch in (True, False):
        torch.manual_seed(0)
        solver = of.Solver("euler", steps=2, gradient="backsolve")
        task = of.ImageClassification(10, 8, 1, dim=16, dropout=0.1, solver=solver, watch=watch)
        with warnings.catch_warnings(record=True, action="always") as caught:
            train(task, of.Digits(), 101, limit_val_batches=0)
        said = [str(w.message) for w in caught if "backsolve's gradient" in str(w.message)]
        assert ["adjoint" in message for message in said] == [True] * watch
        weights.append(list(task.parameters()))
    assert gap(*weights) == 0


def test_a_lightning_checkpoint_holds_only_plain_values(tmp_path):
    task, data = problem("TextClassification", solver=MODES["reversible"])
    train(task, data, 2)
    task.trainer.save_checkpoint(tmp_path / "a.ckpt")
    again = of.TextClassification.load_from_checkpoint(tmp_path / "a.ckpt", weights_only=True)
    assert again.solver == MODES["reversible"]
    assert gap(list(again.parameters()), list(task.parameters())) == 0


def test_a_language_models_loss_is_the_mean_over_real_tokens_of_all_batches():
    task = shaken(of.LanguageModeling(10, 8, **SMALL))
    rows = [torch.randint(10, (n,)) for n in (9, 3, 5)]
    batches = [F.pad(row, (0, 9 - len(row)), value=-1)[None] for row in rows]
    (got,) = lightning.Trainer(**QUIET).test(task, DataLoader(batches, None), verbose=False)
    logits = torch.cat([task(row[None, :-1])[0] for row in rows])
    wanted = F.cross_entropy(logits, torch.cat([row[1:] for row in rows])).item()
    assert (got["test/loss"], got["test/perplexity"]) == pytest.approx((wanted, math.exp(wanted)))


def test_a_masked_model_is_scored_on_the_same_gaps_at_any_batch_size():
    task, ids = shaken(of.MaskedLanguageModeling(10, 8, **SMALL)), torch.randint(9, (12, 8))
    trainer = lightning.Trainer(**QUIET)
    one, other = (trainer.test(task, DataLoader(ids, n), verbose=False)[0] for n in (5, 12))
    assert one == pytest.approx(other)


def test_bleu_is_sacrebleus_over_the_whole_part(tmp_path):
    references = write_pairs(tmp_path / "pairs") / "test.tgt"
    references.write_text("alt alt " + references.read_text())  # so that no model is perfect
    data = of.ParallelText(tmp_path / "pairs", batch_size=16)
    sizes = data.describe()
    task = of.Translation(sizes["vocab_size"], 12, sizes["end_id"], dim=32, depth=2)
    train(task, data, 500, limit_val_batches=0)
    (got,) = lightning.Trainer(**QUIET).test(task, datamodule=data, verbose=False)
    source, target = (
        (tmp_path / "pairs" / f"test.{s}").read_text().splitlines() for s in ("src", "tgt")
    )
    wanted = sacrebleu.corpus_bleu(task.model.translate(source), [target]).score
    assert 5 < wanted < 100
    assert got["test/bleu"] == pytest.approx(wanted)


@pytest.mark.parametrize(("given", "mode"), [(True, "default"), ("reduce-overhead",) * 2])
def test_compile_hands_its_mode_to_torch(given, mode, monkeypatch):
    asked = []
    monkeypatch.setattr(torch, "compile", lambda work, **options: asked.append(options) or work)
    train(*problem("LanguageModeling", compile=given), 1)
    assert asked == [{"mode": mode}]


def test_clipping_works_on_a_device_without_foreach_kernels(monkeypatch):
    """As Apple's MPS is."""
    monkeypatch.setattr("torch.nn.utils.clip_grad._device_has_foreach_support", lambda _: False)
    task = of.ImageClassification(2, 8, 1, clip=0.5, **SMALL)
    for weight in task.parameters():
        weight.grad = torch.ones_like(weight)
    task.configure_gradient_clipping(None)
    assert torch.cat([p.grad.flatten() for p in task.parameters()]).norm().item() == pytest.approx(
        0.5, 1e-4
    )
