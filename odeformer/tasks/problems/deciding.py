"""Many right answers: cells are fixed a few at a time, and the rest must agree with them.

`fixed` is (batch, cells): the symbol of each cell that is fixed, and otherwise -1.
"""

import torch
from torch import Tensor

STAGES = 8  # rounds in which training shows a whole target, on average
_ERRORS = 0.7  # shown in a target, on average, so that about half are shown without any
_PACE = 32  # rounds in which an answer is fixed, where no cell is certain
_CERTAIN = 0.95
_DOUBTED = 0.5
_SPREAD = 0.5  # of the noise on the logits when a cell's symbol is drawn


def shown_further(fixed: Tensor, targets: Tensor, classes: int) -> Tensor:
    """In training: some more of the target. A few errors teach the model to notice its own."""
    real = targets >= 0
    cells, chance = real.sum(1, keepdim=True), torch.rand(targets.shape, device=targets.device)
    count = 2 * cells / STAGES * torch.rand_like(chance[:, :1]) - torch.rand_like(chance[:, :1])
    others = (targets + torch.randint_like(targets, 1, max(2, classes))) % classes
    shown = torch.where(torch.rand_like(chance) < _ERRORS / cells, others, targets)
    return torch.where(_highest(chance, real & (fixed < 0), count), shown, fixed)


def fixed_further(
    fixed: Tensor, logits: Tensor, log_right: Tensor, real: Tensor, noise: Tensor
) -> Tensor:
    """In use: the surest free cells are fixed, and fixed ones that the model doubts are freed."""
    free, surest = real & (fixed < 0), logits.softmax(-1).amax(-1)
    count = real.sum(1, keepdim=True) / _PACE
    chosen = _highest(surest + 0.01 * noise[..., 0], free, count) | (free & (surest > _CERTAIN))
    drawn = (logits + _SPREAD * noise).argmax(-1)
    return torch.where(chosen, drawn, fixed.masked_fill(log_right.exp() < _DOUBTED, -1))


def _highest(scores: Tensor, among: Tensor, count: Tensor) -> Tensor:
    ranks = scores.masked_fill(~among, -1).argsort(descending=True).argsort()
    return among & (ranks < count)
