"""Answers that take guessing: a round rules symbols out, and where it stalls, one is tried.

After Lattice Deduction Transformers. `out` is (batch, cells, symbols), true for what is ruled out.
The logits are those of `among`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_UNLIKELY = 0.02  # a symbol is ruled out when it has less than this of its cell's best chance
_STALLED = 0.05  # symbols ruled out in a round, for each cell
_GUESSED_RIGHT = 0.6  # the share of training's guesses that are taken from the target
DOOMED = (
    0.1  # a chance that the answer is still among the candidates, below which they are given up
)


def as_feedback(out: Tensor, dtype: torch.dtype) -> Tensor:
    left = (~out).to(dtype)
    return 3 * left * left.sum(-1, keepdim=True).clamp(min=1).rsqrt()


def among(logits: Tensor, out: Tensor) -> Tensor:
    """Logarithms of chances, with next to none for what is ruled out."""
    return logits.float().masked_fill(out, -1e4).log_softmax(-1).clamp(min=-20)


def narrowed(logits: Tensor) -> Tensor:
    return (logits - logits.amax(-1, keepdim=True)).exp() < _UNLIKELY


def decided(out: Tensor, real: Tensor) -> Tensor:
    """Whether each input has one symbol left in every cell."""
    return (((~out).sum(-1) == 1) | ~real).all(1)


def holds(out: Tensor, targets: Tensor) -> Tensor:
    """Whether each target is still among the candidates."""
    return ~(out & _marked(targets, out)).flatten(1).any(1)


def guessed(
    before: Tensor, out: Tensor, logits: Tensor, symbols: Tensor, real: Tensor, noise: Tensor
) -> tuple[Tensor, Tensor]:
    """`out` with one cell set to its entry of `symbols`, and with that symbol ruled out there.

    Of the cells with the fewest candidates it takes the least clear, whose every branch tells
    something. An input that made progress since `before` stays as it is in both.
    """
    left, entropy = (~out).sum(-1), -(logits.exp() * logits).sum(-1)
    is_open = real & (left > 1)
    cell = torch.where(is_open, left - entropy + 0.02 * noise, torch.inf).argmin(1)
    stalled = ((out & ~before).sum(-1) * real).sum(1) <= _STALLED * real.sum(1)
    chosen = (F.one_hot(cell, real.shape[1]).bool() & is_open & stalled[:, None])[..., None]
    tried = _marked(symbols, out)
    return out | (chosen & ~tried), out | (chosen & tried)


def practised(logits: Tensor, before: Tensor, targets: Tensor) -> Tensor:
    """Training's next `out`. Only a guess rules a target out, and then the model must notice."""
    possible = holds(before, targets)[:, None]
    out = narrowed(logits) & ~(_marked(targets, before) & possible[..., None])
    drawn = torch.distributions.Categorical(logits=logits.masked_fill(out, -torch.inf)).sample()
    helped = possible & (torch.rand_like(logits[:, :1, 0]) < _GUESSED_RIGHT)
    symbols, noise = torch.where(helped, targets, drawn), torch.randn_like(logits[..., 0])
    return guessed(before, out, logits, symbols, targets >= 0, noise)[0]


def _marked(symbols: Tensor, like: Tensor) -> Tensor:
    return symbols[..., None] == torch.arange(like.shape[-1], device=like.device)
