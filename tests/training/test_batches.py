"""What the tasks make of a batch. A bad one never reaches the weights."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import MODES, gap
from updates import IDS, LABELS, TASKS, fit, small, task_and_batch

import odeformer as of
from odeformer.errors import UsageError


@pytest.mark.parametrize(
    ("name", "bad", "message"),
    [
        ("images", (TASKS["images"][2][0], LABELS + 1), "this batch has 1 to 2"),
        ("images", (TASKS["images"][2][0] * torch.nan, LABELS), r"non-finite .* t=0 \(leapfrog"),
        ("language", (IDS * 2,), "a target is 8"),
        ("language", (IDS.repeat(1, 2),), "11 tokens are more than the model's context of 6"),
        ("masked", (IDS + 9,), "vocab_size=5"),
        ("table", (IDS, IDS >= 0, LABELS - 1), "this batch has -1 to 0"),
        ("table", (IDS, IDS >= -1, LABELS), "these go from -1 to 4"),
        ("table", (IDS.abs(), IDS, LABELS), "must hold only 1 for a real token"),
        ("translation", (IDS + 1, IDS), "these go from 0 to 5"),
        ("rounds", (IDS + 1, IDS), "an id cannot be 5"),
        ("rounds", (IDS, IDS + 1), "a target cannot be 5"),
    ],
)
def test_a_bad_batch_gets_its_error_and_changes_no_weight(name, bad, message):
    task, good = task_and_batch(name, solver=MODES["reversible"], rotary=None)
    before = copy.deepcopy(task.state_dict())
    with pytest.raises((UsageError, of.SolveError), match=message):
        task.step(bad)
    with pytest.raises((UsageError, of.SolveError), match=message):
        fit(task, [bad, good], accumulate_grad_batches=2)
    assert all(torch.equal(before[key], value) for key, value in task.state_dict().items())


def test_a_failed_check_of_the_backward_pass_changes_no_weight():
    task, batch = task_and_batch("table", solver=MODES["reversible"])
    calls, before = [], task.model.head.weight.detach().clone()
    task.model.encoder.blocks[0].register_forward_hook(
        lambda *a: calls.append(1) or len(calls) * a[2]
    )
    with pytest.raises(of.SolveError, match="did not arrive at the start"):
        fit(task, [batch])
    assert torch.equal(task.model.head.weight, before)


def test_the_loss_and_the_teachers_term_count_real_tokens_alone():
    task, _ = task_and_batch("language", taught=True)
    real = IDS[:, 1:] >= 0
    ours, theirs = (m(IDS[:, :-1].abs())[real] for m in (task.model, task.teacher.model))
    divergence = (theirs.softmax(1) * (theirs.log_softmax(1) - ours.log_softmax(1))).sum(1).mean()
    logged = fit(task, [IDS]).callback_metrics
    assert gap(logged["train/loss"], F.cross_entropy(ours, IDS[:, 1:][real])) < 1e-5
    assert gap(logged["train/distillation"], divergence) < 1e-4


def test_a_masked_model_scores_every_hidden_token():
    task, ids = small(of.MaskedLanguageModeling, 5, 64, 0), torch.randint(1, 5, (8, 64))
    draws = torch.rand(3, 8, 64)
    draws[1] = 0  # so each hidden token is masked
    task._draws, hidden = lambda _: draws, draws[0] < 0.15
    wanted = F.cross_entropy(task.model(ids * ~hidden)[hidden], ids[hidden])
    assert gap(task.step(ids)["loss"], wanted) < 1e-5
