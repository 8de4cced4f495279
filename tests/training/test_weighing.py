"""However an update is cut into batches, its gradient is that of one batch that holds them all."""

import lightning
import pytest
import torch
from helpers import gap
from updates import fit, small

import odeformer as of

RANDOM = torch.Generator().manual_seed(0)
IDS = torch.randint(1, 5, (6, 7), generator=RANDOM)
IDS[1:4, 2:] = -1
LABELS = torch.tensor([0, 1, 1, 0, 1, 0])


class Own(of.Task):
    def __init__(self, dim, heads, depth, dropout):
        super().__init__()
        self.encoder = of.ODETransformer(dim, heads, depth)

    def step(self, batch):
        return self.encoder(batch[0]).sin().mean()


class SameGaps(of.MaskedLanguageModeling):
    def _draws(self, ids):
        return (ids / 20).expand(3, -1, -1)


TASKS = {
    "images": (of.ImageClassification, (2, 4), (torch.rand(6, 3, 4, 4, generator=RANDOM), LABELS)),
    "language": (of.LanguageModeling, (5, 7), (IDS,)),
    "masked": (SameGaps, (5, 7, 0), (IDS,)),
    "table": (of.TextClassification, (2, 5, 7), (IDS, LABELS)),
    "translation": (of.Translation, (5, 7, 0), (IDS.flip(0), IDS)),
    "own": (Own, (), (torch.randn(6, 3, 8, generator=RANDOM),)),
}


class Gradients(lightning.Callback):
    def __init__(self):
        self.seen = []

    def on_before_optimizer_step(self, trainer, task, optimizer):
        self.seen += [weight.grad.clone() for weight in task.parameters()]


def gradients(name, updates, accumulated):
    kind, args, tensors = TASKS[name]
    batches = [[tensor[rows] for tensor in tensors] for rows in updates]
    task, found = small(kind, *args, dropout=0), Gradients()
    task.lr = 1e-9  # so that both runs meet each update at the same weights
    fit(task, batches, found, accumulate_grad_batches=accumulated)
    return found.seen


@pytest.mark.parametrize("name", TASKS)
def test_unequal_batches_give_the_gradient_of_one_batch_also_in_a_short_last_update(name):
    cut = [slice(0, 1), slice(1, 4), slice(4, 6), slice(0, 2), slice(2, 3)]
    assert gap(gradients(name, cut, 3), gradients(name, [slice(0, 6), slice(0, 3)], 1)) < 1e-5


def test_a_batch_with_nothing_to_score_weighs_nothing():
    found = []
    for batches in ([IDS[1:4, 1:], IDS], [IDS]):
        task = small(of.LanguageModeling, 5, 7)
        fit(task, batches, seen := Gradients(), accumulate_grad_batches=len(batches))
        found.append(seen.seen)
    assert gap(*found) < 1e-6
