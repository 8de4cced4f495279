from dataclasses import replace
from itertools import pairwise

import lightning
import pytest
import torch
from helpers import MODES, QUIET, gap, shaken
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import odeformer as of
from odeformer.diagnostics.memory import peak_bytes
from odeformer.errors import UsageError
from odeformer.tasks.problems.calibration import Calibration, Outcomes

# For random weights, which never come to rest.
RESTLESS = {"settle": None, "zero_init": False, "verify": False}


def trainer(steps, **settings):
    return lightning.Trainer(max_steps=steps, num_sanity_val_steps=0, **QUIET, **settings)


def new_task(**settings):
    torch.manual_seed(0)
    return of.Reasoning(3, **{"dim": 16, "heads": 2, "depth": 2, "test_rounds": 4} | settings)


class Counting(of.RoundTask):
    """Example n is solved in its round n % 5, and its state counts its rounds."""

    def __init__(self):
        super().__init__(rounds=3, test_rounds=5)
        self.weight, self.seen = nn.Parameter(torch.ones(())), []

    def round(self, batch, state):
        assert state is None or not state.requires_grad
        state = (torch.zeros(len(batch["n"])) if state is None else state) + 1 + 0 * self.weight
        self.seen.append(dict(zip(batch["n"].tolist(), state.tolist(), strict=True)))
        return {"loss": self.weight**2, "state": state, "solved": state == batch["n"] % 5}


def numbered(start):
    return DataLoader([{"n": n} for n in range(start, start + 400)], 4)


def check_stays(seen):
    for before, now in pairwise(seen):
        staying = {n: made + 1 for n, made in before.items() if made not in (n % 5, 3)}
        assert len(now) == 4
        assert {n: made for n, made in now.items() if made > 1} == staying


def test_an_example_stays_until_it_is_solved_or_has_had_its_rounds_even_over_a_resume(tmp_path):
    torch.manual_seed(0)
    trainer(20).fit(first := Counting(), numbered(0))
    first.trainer.save_checkpoint(tmp_path / "a.ckpt")
    resume = {"ckpt_path": tmp_path / "a.ckpt", "weights_only": True}
    trainer(23).fit(second := Counting(), numbered(1000), **resume)
    assert len(first.seen + second.seen) == 23
    assert min(second.seen[0]) < 1000
    check_stays(first.seen + second.seen)
    (figures,) = trainer(1).validate(second, numbered(0), verbose=False)
    assert (figures["val/rounds"], max(second.seen[-1].values())) == (5, 5)


def test_batches_of_different_shapes_are_refused_for_a_users_task():
    batches = [{"n": torch.arange(4), "x": torch.ones(4, length)} for length in (2, 3)]
    with pytest.raises(UsageError, match="Pad all batches alike"):
        trainer(2).fit(Counting(), DataLoader(batches, None))


@pytest.mark.filterwarnings("ignore:backsolve")
@pytest.mark.parametrize("mode", MODES)
def test_it_learns_in_every_gradient_mode_from_batches_of_any_length(mode):
    task = new_task(solver=MODES[mode], lr=0.02, rounds=3)
    batches = [torch.randint(3, (8, 3 + n % 4)) for n in range(50)]
    data = DataLoader([(ids, (ids + 1) % 3) for ids in batches], None)
    trainer(50, limit_val_batches=2).fit(task, data, data)
    figures = task.trainer.callback_metrics
    assert figures["val/accuracy"] == figures["val/halted"] == 1
    assert figures["val/rounds"] < 4


def test_memory_is_flat_in_the_rounds_and_the_steps_under_reversible():
    def peak(rounds, steps):
        task = new_task(rounds=rounds, solver=MODES["reversible"].replace(steps=steps))
        data = DataLoader(TensorDataset(*torch.randint(3, (2, 64, 64))), 8)
        return peak_bytes(lambda: trainer(rounds + 1).fit(task, data), torch.device("cpu"))

    assert max(peak(6, 4), peak(2, 12)) < 1.05 * peak(2, 4)


@pytest.mark.parametrize("reach", ["near", "all"])
@pytest.mark.parametrize("grid", [False, True])
def test_an_input_gets_the_same_answer_and_count_alone_and_padded_among_others(grid, reach):
    model = (
        shaken(new_task(grid=grid, reach=reach, **RESTLESS, patience=3).model, 0.3).double().eval()
    )
    model.config = replace(model.config, confidence=1 - 1e-9)
    shapes = [(2, 3), (3, 2), (1, 1), (3, 3), (2, 2)] if grid else [(6,), (2,), (1,), (4,), (3,)]
    inputs = [torch.randint(3, shape) for shape in shapes]
    batch = torch.nested.nested_tensor(inputs).to_padded_tensor(-1)
    history = []
    model.think(batch, 40, 1, lambda _, confidence: history.append(confidence))
    history = torch.stack(history)
    bar = float(history.amax(0).median()) * 0.999
    together = model.think(batch, 40, bar)
    wanted = torch.where((history >= bar).any(0), (history >= bar).int().argmax(0) + 1, 40)
    assert together.rounds.tolist() == wanted.tolist()
    assert len(set(wanted.tolist())) > 1
    for n, ids in enumerate(inputs):
        alone = model.think(ids[None], 40, bar)
        assert alone.rounds == together.rounds[n]
        assert gap(alone.logits[0], together.logits[(n, *map(slice, ids.shape))]) < 1e-6


def test_a_restart_tries_something_else_and_the_surest_attempt_is_kept():
    ids = torch.arange(48).view(8, 6) ** 2 % 7 % 3
    plain, restarting = (
        shaken(new_task(patience=p, **RESTLESS).model, 0.3).eval() for p in (None, 2)
    )
    first = plain.think(ids, 2, 1)
    assert gap(restarting.think(ids, 2, 1).logits, first.logits) == 0
    later = restarting.think(ids, 4, 1)
    surer = later.confidence > first.confidence
    assert 0 < surer.sum() < 8
    assert gap(later.logits[~surer], first.logits[~surer]) == 0
    assert gap(later.logits[surer], plain.think(ids, 4, 1).logits[surer]) > 0.01


def test_the_figures_are_those_of_repeated_calls():
    task = shaken(new_task(confidence=1)).eval()
    ids, state = torch.randint(3, (6, 4)), None
    for _ in range(4):
        logits, state, _ = task.model(ids, state)
    targets = logits.argmax(-1)
    targets[:2, 0] = (targets[:2, 0] + 1) % 3
    figures = task.step_metrics((ids, targets))
    loss = nn.functional.cross_entropy(logits.transpose(1, 2), targets).item()
    wanted = {"loss": loss, "accuracy": 4 / 6, "cell_accuracy": 22 / 24, "rounds": 4, "nfe": 8}
    assert {name: float(figures[name]) for name in wanted} == pytest.approx(wanted)


def test_heads_that_follow_boxes_see_just_a_cells_peers():
    for heads in (2, 3):
        task = new_task(grid=[4, 4], box=[2, 2], depth=1, dim=12, heads=heads, zero_init=False)
        ids = torch.zeros(2, 4, 4, dtype=torch.long)
        ids[1, 1, 2] = 1
        before, after = task.model(ids)[0]
        changed = (before - after).abs().amax(-1) > 1e-6
        assert changed.int().tolist() == [[0, 0, 1, 1], [1, 1, 1, 1], [0, 0, 1, 0], [0, 0, 1, 0]]


def test_compiled_it_trains_and_halts_as_it_does_eagerly():
    batches = [torch.randint(3, (4, 3, 3 + n % 2)) for n in range(3)]
    data, found = DataLoader([(ids, ids) for ids in batches], None), []
    for compiled in (False, True):
        task = new_task(grid=True, optimizer="adamw")
        if compiled:
            torch.compiler.reset()
            task.model.compile(backend="aot_eager")
        trainer(3).fit(task, data)
        found.append(task.model.eval().think(batches[0]).logits)
    assert gap(*found) < 1e-4


@pytest.mark.parametrize(
    ("strict", "usual", "wanted"), [(False, 8, (2, 4)), (False, 1024, (2, 8)), (True, 8, (8, 4))]
)
def test_validation_sets_how_far_the_confidence_is_trusted(strict, usual, wanted):
    """Wrong answers halt below a caution of 2, and right ones up to `usual`."""
    confidence = 0.9 ** (1 / torch.tensor([1.7] * 5 + [1.1 * usual] * 95))
    right, cells = torch.arange(100) >= 5, torch.tensor([9] * 5 + [7] * 95)
    fitted, _ = Calibration().fitted(
        Outcomes(confidence, right, cells, 0 * confidence), 0.9, strict
    )
    assert (fitted.caution, fitted.caution_when_larger, fitted.tested_cells) == (*wanted, 7)


def test_a_verifier_that_suspects_right_answers_is_trusted_less():
    ones, suspicion = torch.ones(101), torch.linspace(0, 10, 101)
    fitted, confidence = Calibration().fitted(Outcomes(ones, ones, ones, suspicion), 0.9, False)
    assert fitted.most_suspicion == pytest.approx(9.9)
    assert confidence[-1] == 0 < confidence[-3]


def test_the_calibration_is_stored_with_a_model_and_a_checkpoint(tmp_path):
    task, ids = new_task(), torch.randint(3, (8, 5))
    config, data = task.model.config, DataLoader(TensorDataset(ids, ids), 4)
    trainer(2).fit(task, data, data)
    assert (task.model.config, task.model.calibration.trained_cells) == (config, 5)
    task.model.calibration = wanted = replace(task.model.calibration, caution=3.0)
    task.model.save_pretrained(tmp_path)
    task.trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert of.load(tmp_path).calibration == wanted
    assert of.Reasoning.load_from_checkpoint(tmp_path / "a.ckpt").model.calibration == wanted


@pytest.mark.parametrize("reach", ["near", "all"])
def test_the_task_of_a_model_trains_as_a_new_task_would(reach):
    new = new_task(reach=reach)
    again = of.Reasoning.from_model(new.model, jitter=0.1)
    optimizers = [task.build_optimizer() for task in (new, again)]
    assert type(optimizers[0]) is type(optimizers[1])
    assert (again.lr, again.weight_decay) == (new.lr, new.weight_decay)
    assert again.model.way.jitter == 0.1


@pytest.mark.parametrize("graph", [False, True])
def test_a_trainer_predicts_with_targets_or_without(graph):
    task, ids = shaken(new_task(graph=graph, reach="near"), 0.3), torch.randint(3, (4, 5))
    edges = [torch.randint(5, (4, 6, 2))] * graph
    wanted = task.model.think(ids, edges=edges[0] if graph else None).logits
    batches = [(ids, ids, *edges), (ids, *edges), *[ids] * (not graph)]
    for logits, _, _ in trainer(1).predict(task, DataLoader(batches, None)):
        assert gap(logits, wanted) < 1e-6
