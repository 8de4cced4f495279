"""Answers that take guessing: a round rules symbols out, and where it stalls, one is tried.

After Lattice Deduction Transformers. `out` is (batch, cells, symbols), true for what is ruled out.
The logits are those of `among`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_UNLIKELY = 0.002  # a symbol is ruled out when it has less than this of its cell's best chance
_STALLED = 0.1  # symbols ruled out in a round, for each cell
_GUESSED_RIGHT = 0.6  # the share of training's guesses that are taken from the target
_SLIPS, _SLIPS_AT_END = 0.03, 0.6  # the chance that training spoils a cell before a round
DOOMED = 0.2  # candidates are given up when they hold the answer with a lower chance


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
    """Training's next `out`: as in use, but with luckier guesses and a few slips to notice."""
    out, real, noise = narrowed(logits), targets >= 0, torch.randn_like(logits[..., 0])
    drawn = torch.distributions.Categorical(logits=logits.masked_fill(out, -torch.inf)).sample()
    helped = holds(out, targets) & (torch.rand_like(noise[:, 0]) < _GUESSED_RIGHT)
    out, _ = guessed(before, out, logits, torch.where(helped[:, None], targets, drawn), real, noise)

    slips = torch.rand_like(noise[:, 0]) < torch.where(decided(out, real), _SLIPS_AT_END, _SLIPS)
    cell = torch.where(real, (~out).sum(-1) + torch.rand_like(noise), torch.inf).argmin(1)
    spoiled = F.one_hot(cell, real.shape[1]).bool() & slips[:, None]
    symbols = torch.randint_like(targets, out.shape[-1])
    return torch.where(spoiled[..., None], ~_marked(symbols, out), out)


def _marked(symbols: Tensor, like: Tensor) -> Tensor:
    return symbols[..., None] == torch.arange(like.shape[-1], device=like.device)
