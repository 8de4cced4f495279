import lightning
import pytest
import torch
from helpers import QUIET, gap, shaken
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import odeformer as of
from odeformer.diagnostics.memory import peak_bytes
from odeformer.tasks.problems import ways
from odeformer.tasks.problems.calibration import Calibration


def near_model(**settings):
    return of.Reasoning(3, dim=8, heads=1, depth=2, reach="near", **settings).model.eval()


def test_a_round_under_near_reaches_one_cell_further_for_each_step():
    model, ids = shaken(near_model(grid=True), 0.3), torch.zeros(2, 7, 7, dtype=torch.long)
    ids[1, 3, 3] = 1
    before, after = model(ids)[0]
    away = (torch.arange(7) - 3).abs()
    assert torch.equal((before - after).abs().amax(-1) > 1e-6, away[:, None] + away <= 2)


def test_the_memory_of_a_round_under_near_is_linear_in_the_cells():
    model = near_model(grid=True)

    def peak(side):
        ids = torch.zeros(1, side, side, dtype=torch.long)
        return peak_bytes(lambda: model.think(ids, 1), torch.device("cpu"))

    assert peak(160) < 17 * peak(40)


def test_cells_that_nothing_can_reach_are_skipped_and_the_others_are_exact():
    model, ids = shaken(near_model(), 0.3), torch.randint(3, (2, 30))
    problems = model.embed(ids, None)
    state, moving = torch.randn_like(problems.inputs), torch.zeros(2, 30, dtype=torch.bool)
    moving[0, 10] = True
    whole, part = (model.advance(problems, state, torch.ones(3), which) for which in (None, moving))
    assert gap(part[0, 8:13], whole[0, 8:13]) < 1e-5
    assert (part != state).any(-1).nonzero().tolist() == [[0, n] for n in range(8, 13)]


def test_an_answer_that_has_not_come_to_rest_is_never_sure():
    model, ids = near_model(), torch.randint(3, (4, 6))
    nn.init.constant_(model.halting.out.bias, 30)
    assert model(ids)[2].min() > 0.99
    assert model.think(ids, 1).confidence.max() == 0
    result = model.think(ids, 64)
    assert result.confidence.min() > 0.99
    assert 1 < result.rounds.max() < 64


def test_on_a_larger_input_than_in_training_a_shaken_twin_must_agree():
    """Without inputs, this model holds whatever state it is in, so noise changes its answer."""
    model, ids = near_model(), torch.zeros(2, 40, dtype=torch.long)
    ids[0, 5:] = -1
    nn.init.constant_(model.halting.out.bias, 30)
    for weight in (model.embedding.symbols, model.feedback.weight):
        nn.init.zeros_(weight)
    assert (model.think(ids).confidence > 0.9).tolist() == [True, True]
    model.calibration = Calibration(trained_cells=5)
    assert (model.think(ids).confidence > 0.9).tolist() == [True, False]


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [({}, [64, 74]), ({"base_rounds": 4}, [4, 14]), ({"answers": "many"}, [256, 296])],
)
def test_the_most_rounds_grow_with_the_input_and_all_count_as_evaluations(settings, wanted):
    model, ids = near_model(confidence=1, **settings), torch.zeros(2, 48, dtype=torch.long)
    model.calibration, ids[0, 8:] = Calibration(trained_cells=8), -1
    assert model.think(ids).rounds.tolist() == wanted
    assert model.stats.nfe == 2 * wanted[1]
    assert of.Reasoning.from_model(model).inference_settings()["rounds"] == wanted[0]


@pytest.mark.parametrize("answers", ["one", "many", "searched"])
@pytest.mark.parametrize("confidence", [0, 0.9, 1])
def test_with_a_checker_only_the_very_answer_that_passed_is_sure(answers, confidence):
    model, ids, first = shaken(near_model(answers=answers), 0.5), torch.randint(3, (12, 9)), {}

    def passes(row, cells):
        return row > 0 and first.setdefault(row, cells.tolist()) == cells.tolist()

    result = model.think(ids, 6, confidence, passes=passes)
    wanted = [passes(row, cells) for row, cells in enumerate(result.logits.argmax(-1))]
    assert (result.confidence >= model.bar(confidence, checked=True)).tolist() == wanted


def test_the_verifier_rejects_a_long_run_of_mistakes_that_training_never_showed():
    """Each cell holds the parity so far. From some cell on, a wrong answer holds the opposite."""
    torch.manual_seed(0)
    model = near_model()
    optimizer = torch.optim.Adam(model.verifier.parameters(), 0.01)
    for bits in torch.randint(2, (150, 32, 6)):
        optimizer.zero_grad()
        model.verifier.loss(model.embed(bits, None), bits.cumsum(1) % 2).backward()
        optimizer.step()
    bits = torch.randint(2, (20, 50))
    right, problems = bits.cumsum(1) % 2, model.embed(bits, None)
    wrong = right ^ (torch.arange(50) >= torch.randint(1, 50, (20, 1)))
    assert model.verifier(problems, right).max() < 1 < model.verifier(problems, wrong).min()

    nn.init.constant_(model.halting.out.bias, 30)  # so it is confident of its random answers
    assert model.think(bits).confidence.min() > 0.9
    model.calibration = Calibration(most_suspicion=1)
    assert model.think(bits).confidence.max() == 0


def test_with_many_answers_a_cell_that_is_not_fixed_is_in_doubt():
    logits, _, confidence = near_model(answers="many")(torch.randint(3, (4, 6)))
    assert (confidence <= logits.softmax(-1).amax(-1).amin(1)).all()


def test_a_new_way_of_answering_is_one_class_and_one_entry(monkeypatch):
    class Once(ways.One):
        def round_in_use(self, search, each):
            return super().round_in_use(search, each) | True

    monkeypatch.setitem(ways.WAYS, "once", Once)
    assert near_model(answers="once").think(torch.randint(3, (2, 6))).rounds.tolist() == [1, 1]


def test_a_solver_for_one_call_leaves_the_model_as_it_is():
    model, ids = shaken(near_model(), 0.3), torch.randint(3, (2, 6))
    solver, own = of.Solver("midpoint", steps=3), model.solver
    once = model.think(ids, 3, 1, solver=solver).logits
    assert model.solver == own
    model.solver = solver
    assert gap(once, model.think(ids, 3, 1).logits) < 1e-6


class Countdown(of.RoundTask):
    """Its state counts the rounds. An example halts at its number, and is right if that is even."""

    def __init__(self):
        super().__init__(test_rounds=6)
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, inputs, state=None):
        state = (0 * inputs if state is None else state) + self.weight
        return 10 * state, state, state >= inputs

    def round(self, batch, state):
        outputs, state, halt = self(batch[0], state)
        return {"loss": outputs.mean(), "state": state, "halt": halt, "solved": state % 2 == 0}


def test_a_task_of_ones_own_halts_in_validation_and_in_use():
    task, numbers = Countdown(), torch.tensor([1.0, 4, 2, 9])
    outputs, rounds, halted = task.think(numbers)
    assert (outputs.tolist(), rounds.tolist()) == ([10, 40, 20, 60], [1, 4, 2, 6])
    assert halted.tolist() == [True, True, True, False]
    loader = DataLoader(TensorDataset(numbers), 4)
    (figures,) = lightning.Trainer(**QUIET).validate(task, loader, verbose=False)
    wanted = {"loss": 32.5, "rounds": 3.25, "accuracy": 0.75, "halted": 0.75, "halted_wrong": 0.25}
    assert {name: figures[f"val/{name}"] for name in wanted} == pytest.approx(wanted)
