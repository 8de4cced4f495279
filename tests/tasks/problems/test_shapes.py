"""Inputs of unlike shapes cost what they would apart, and get the same answers."""

import lightning
import pytest
import torch
from helpers import QUIET, gap, shaken
from torch.utils.data import DataLoader

import odeformer as of

SHAPES = {False: [(5,)] * 6 + [(300,)] + [(7,)] * 6, True: [(2, 60), (3, 3), (60, 2), (3, 2)]}


def task_and_cells(**settings):
    """With the count of the cells, padding included, that each of its rounds has had."""
    torch.manual_seed(0)
    task = of.Reasoning(3, dim=8, heads=2, depth=1, test_rounds=2, confidence=1, **settings)
    cells = []
    task.model.feedback.register_forward_hook(
        lambda _, given, __: cells.append(given[0][..., 0].numel())
    )
    return shaken(task, 0.3), cells


def padded(inputs):
    return torch.nested.nested_tensor(inputs).to_padded_tensor(-1)


@pytest.mark.parametrize("reach", ["near", "all"])
@pytest.mark.parametrize("grid", [False, True])
def test_a_padded_batch_is_answered_and_scored_in_parts(grid, reach):
    task, cells = task_and_cells(grid=grid, reach=reach)
    inputs = [torch.randint(3, shape) for shape in SHAPES[grid]]
    batch, real = padded(inputs), sum(map(torch.numel, inputs))
    together = task.eval().model.think(batch)
    assert sum(cells) < 2 * 1.6 * real
    for n, ids in enumerate(inputs):
        alone = task.model.think(ids[None]).logits[0]
        assert gap(alone, together.logits[(n, *map(slice, ids.shape))]) < 1e-4
    losses = [task.step((ids[None], ids[None]))["loss"] for ids in inputs]
    assert gap(task.step((batch, batch))["loss"], sum(losses) / len(losses)) < 1e-4


@pytest.mark.parametrize("grid", [False, True])
def test_unlike_examples_of_different_batches_never_share_a_round_in_training(grid):
    task, cells = task_and_cells(grid=grid, rounds=3, reach="all")
    small, large = (3, 3) if grid else (5,), [(2, 60), (60, 2)] if grid else [(120,)]
    batches = [
        padded([torch.randint(3, one) for one in [shape] + [small] * 7]) for shape in large * 8
    ]
    trainer = lightning.Trainer(max_steps=8, **QUIET)
    trainer.fit(task, DataLoader([(ids, ids) for ids in batches], None))
    assert 120 <= max(cells) <= 3 * 120


def test_a_loader_does_not_pad_a_wide_grid_to_a_tall_one(tmp_path):
    grids = ["/".join(["ab" * 150] * 2), "/".join(["ab"] * 300), "ab/ba", "aa/bb"]
    (tmp_path / "valid.csv").write_text("\n".join(["input,target", *[f"{g},{g}" for g in grids]]))
    (tmp_path / "train.csv").write_text("input,target\naaa/bbb,aaa/bbb")
    data = of.Puzzles(tmp_path)
    task = of.Reasoning(**data.describe(), dim=8, depth=1, test_rounds=1)
    (batch,) = data.val_dataloader()
    assert [tuple(ids.shape) for ids, _ in batch] == [(1, 2, 300), (1, 300, 2), (2, 2, 2)]
    trainer = lightning.Trainer(**QUIET)
    assert 0 < trainer.validate(task, data, verbose=False)[0]["val/loss"] < 9
    assert [len(logits) for logits, _, _ in trainer.predict(task, data)[0]] == [1, 1, 2]
