"""The loss of CTC (Graves et al., 2006) on any device, and for long rows in little memory."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_MOST_AT_ONCE = 2**22  # cells times symbols, of which torch's own loss keeps four tables
_NEVER = -1e30  # a logarithm; minus infinity would make gradients NaN


def ctc_losses(chances: Tensor, targets: Tensor, cells: Tensor, lengths: Tensor) -> Tensor:
    """Of each row, from the logarithms of its `chances`. The symbol 0 is the blank."""
    targets = targets[:, : max(1, int(lengths.max()))]
    if targets.numel() * chances.shape[1] > _MOST_AT_ONCE:
        return _cell_by_cell(chances, targets, cells, lengths)
    parts = chances.transpose(0, 1), targets, cells, lengths
    if not chances.is_cuda:  # torch before 2.14 has no kernel for Apple's GPUs
        parts = tuple(part.cpu() for part in parts)  # type: ignore[assignment]
    return F.ctc_loss(*parts, reduction="none").to(chances.device)


def _cell_by_cell(chances: Tensor, targets: Tensor, cells: Tensor, lengths: Tensor) -> Tensor:
    """The forward algorithm. It keeps a few steps, and takes the rest again for a gradient."""
    states = F.pad(torch.stack([0 * targets, targets], 2).flatten(1), (0, 1))  # blanks between
    may_skip = torch.where(states != F.pad(states, (2, -2)), 0, _NEVER).to(chances.dtype)

    def steps(ways: Tensor, first: int, piece: Tensor) -> Tensor:
        for n, own in enumerate(piece.unbind(1), first):
            before = F.pad(ways, (2, 0), value=_NEVER)
            new = ways.logaddexp(before[:, 1:-1]).logaddexp(before[:, :-2] + may_skip)
            ways = torch.where(n < cells[:, None], new + own.gather(1, states), ways)
        return ways

    ways = F.pad(chances.new_zeros(len(states), 1), (0, states.shape[1] - 1), value=_NEVER)
    size = math.isqrt(chances.shape[1])
    for n, piece in enumerate(chances.split(size, 1)):
        ways = checkpoint(steps, ways, n * size, piece, use_reentrant=False)
    ends = torch.stack([2 * lengths, (2 * lengths - 1).clamp(min=0)], 1)
    return -ways.gather(1, ends).logsumexp(1)
