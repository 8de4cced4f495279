import itertools

import lightning
import pytest
import torch
from helpers import QUIET, shaken
from torch.utils.data import DataLoader, TensorDataset

import odeformer as of
from odeformer.errors import UsageError
from odeformer.tasks.problems.ways import searched


def searcher(**settings):
    torch.manual_seed(0)
    return of.Reasoning(3, dim=16, heads=2, depth=2, answers="searched", **settings)


def knowing_only(model, answer, doubt=0.0):
    """It rules nothing out, and sees a mistake only once every cell is decided."""
    met = []

    def deduce(self, model, problems, out):
        real = problems.real
        done = searched._decided(out, real)
        said = (~out).int().argmax(-1).tolist()
        met.extend(tuple(one) for one in itertools.compress(said, done))
        wrong = done & torch.tensor([one != answer for one in said])
        return searched._among(torch.zeros(out.shape), out), -(9.0 * wrong[:, None] + doubt) * real

    model.way = type("Knowing", (searched.Searched,), {"deduce": deduce})()
    return met


def test_it_tries_every_answer_once_before_any_twice():
    model = searcher().model
    met = knowing_only(model, None)
    result = model.think(torch.zeros(1, 3, dtype=torch.long), 80)
    assert sorted(met[:27]) == list(itertools.product(range(3), repeat=3))
    assert len(met) > 27
    assert result.confidence < 0.01


@pytest.mark.parametrize("answer", [[0, 0, 0], [2, 1, 0], [1, 2, 2]])
def test_it_halts_at_the_answer_and_is_sure(answer):
    model = searcher().model
    knowing_only(model, answer)
    result = model.think(torch.zeros(2, 3, dtype=torch.long), 80)
    assert result.logits.argmax(-1).tolist() == [answer] * 2
    assert result.confidence.tolist() == [1, 1]
    assert result.rounds.max() <= 53  # the nodes of a binary tree with 27 leaves


def test_an_answer_that_it_passed_without_being_sure_is_its_best_guess():
    model = searcher().model
    knowing_only(model, [2, 1, 0], doubt=0.1)
    result = model.think(torch.zeros(1, 3, dtype=torch.long), 70)
    assert result.logits.argmax(-1).tolist() == [[2, 1, 0]]
    assert result.rounds == 70
    assert result.confidence < 0.9


@pytest.mark.parametrize("reach", ["near", "all"])
def test_an_input_gets_the_same_alone_and_padded_among_others(reach):
    model, ids = shaken(searcher(reach=reach).model, 0.3), torch.randint(3, (3, 6))
    ids[0, 4:] = -1
    alone, among = model.think(ids[:1, :4], 20), model.think(ids, 20)
    assert torch.allclose(alone.logits[0], among.logits[0, :4], atol=1e-4)
    assert alone.rounds[0] == among.rounds[0]


def test_training_shows_wrong_guesses_and_finished_answers_with_one_wrong_cell():
    torch.manual_seed(0)
    targets, before = torch.randint(4, (400, 10)), torch.zeros(400, 10, 4, dtype=torch.bool)
    guesses = searched._next_in_training(searched._among(before.float(), before), before, targets)
    assert guesses.sum((1, 2)).tolist() == [3] * 400
    assert 0.6 < searched._holds(guesses, targets).float().mean() < 0.8
    knowing = searched._among(20.0 * torch.nn.functional.one_hot(targets), before)
    finished = (~searched._next_in_training(knowing, before, targets)).int().argmax(-1)
    wrong = (finished != targets).sum(1)
    assert wrong.max() == 1
    assert 0.35 < wrong.float().mean() < 0.55


def test_training_gives_a_blank_a_wrong_clue_but_leaves_an_input_that_dictates_its_answer():
    torch.manual_seed(0)
    targets, rows = torch.randint(4, (200, 12)), torch.arange(200)
    ids = (targets + 1) * (torch.rand(200, 12) < 0.5)  # 0 is a blank
    changed, answers = searched._spoiled(ids, targets, rows)
    assert (answers != targets).sum(1).unique().tolist() == [0, 1]
    wrong_clue = changed != ids
    assert wrong_clue.any(1).sum() > 15
    assert (ids[wrong_clue] == 0).all()
    assert torch.equal(changed[wrong_clue] - 1, answers[wrong_clue])
    assert (answers != targets)[wrong_clue].all()
    assert torch.equal(searched._spoiled(targets, targets, rows)[0], targets)


def test_it_learns_and_is_stored_with_its_way_of_answering(tmp_path):
    task, ids = searcher(reach="near"), torch.randint(3, (256, 5))
    loader = DataLoader(TensorDataset(ids, ids.roll(1, 1).index_fill(1, torch.tensor(0), 0)), 16)
    lightning.Trainer(max_steps=700, **QUIET).fit(task, loader)
    task.model.save_pretrained(tmp_path)
    ids, targets = next(iter(loader))
    result = of.load(tmp_path).think(ids)
    assert torch.equal(result.logits.argmax(-1), targets)
    assert result.confidence.min() > 0.9
    targets[:, 2] = (targets[:, 2] + 1) % 3
    spoiled = 1.0 - torch.nn.functional.one_hot(targets, 3)
    assert task.model(ids, spoiled)[2].max() < 0.2


@pytest.mark.parametrize(
    "setting", [{"patience": 8}, {"jitter": 0.1}, {"settle": 0.1}, {"layout": "free"}]
)
def test_a_setting_that_cannot_act_is_refused(setting):
    with pytest.raises(UsageError, match=next(iter(setting))):
        searcher(**setting)
