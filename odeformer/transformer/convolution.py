"""A depthwise convolution over neighbouring tokens. A sequence is a grid of one row."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from odeformer import internals
from odeformer.transformer.scope import CallInputs, Scope


class Convolution(nn.Module):
    """x plus its convolution, whose window is centred, or ends at the token when causal.

    One size gives a row of weights, which on a grid runs along both axes. [rows, columns] gives a
    weight for each cell of the window.
    """

    def __init__(self, dim: int, size: int | Sequence[int]) -> None:
        super().__init__()
        window = [size] if isinstance(size, int) else size
        bound = 1 / window[-1]
        self.weight = nn.Parameter(torch.empty(dim, *window).uniform_(-bound, bound))

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        call = scope.call
        weight = self._window(call).to(x.dtype)
        seen = x if call.real is None else torch.where(call.real, x, 0)
        if scope.cache is not None:
            seen = scope.cache.recent(seen, weight.shape[2])
            if not scope.cache.ring.filling:  # one token, which is last in its window
                return x + (seen * weight[:, 0, -seen.shape[1] :].T).sum(1, keepdim=True)
        top, bottom = _margins(weight.shape[1], call)
        left, right = _margins(weight.shape[2], call)
        shape, padding = call.grid or (1, x.shape[1]), (left, right, top, bottom)
        with torch.autocast(x.device.type, enabled=False):
            if call.mask is not None and call.mask.ndim == 3:
                return x + _masked(seen, weight, shape, padding, call.mask)
            if seen is not x:
                return x + _convolved(seen, weight, shape, padding)
            # Adding x is one more unit of weight on the token itself, which saves a pass each way.
            return _convolved(x, weight + F.pad(weight.new_ones(1, 1), padding), shape, padding)

    def _window(self, call: CallInputs) -> Tensor:
        """(dim, rows, columns)."""
        weight = self.weight
        if weight.ndim == 2:
            return weight[:, None] if call.grid is None else weight[:, :, None] * weight[:, None]
        own_row, _ = _margins(weight.shape[1], call)
        return weight[:, own_row : own_row + 1] if call.grid is None else weight

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """One size also takes a stored square. A user's class has no settings to migrate."""
        dim, *window = self.weight.shape
        if getattr(state.get(prefix + "weight"), "shape", None) == (dim, *window, *window):
            self.weight.data = self.weight.new_empty(dim, *window, *window)
        super()._load_from_state_dict(state, prefix, *args)


def _margins(size: int, call: CallInputs) -> tuple[int, int]:
    """How far a window reaches before the token and after it."""
    before = size - 1 if call.causal else (size - 1) // 2
    return before, size - 1 - before


def _convolved(
    x: Tensor, weight: Tensor, shape: tuple[int, int], padding: tuple[int, ...]
) -> Tensor:
    left, right, top, bottom = padding
    if weight.shape[1] == shape[0] == 1 and not internals.traced():
        return _AlongSequence.apply(x, weight[:, 0].T.contiguous(), left)
    picture, own = x.unflatten(1, shape), (top, left)
    if (left, top) != (right, bottom):  # or the kernel pads by itself, without a copy
        picture, own = F.pad(picture, (0, 0, *padding)), (0, 0)
    result = F.conv2d(picture.permute(0, 3, 1, 2), weight[:, None], None, 1, own, 1, len(weight))
    return result.permute(0, 2, 3, 1).flatten(1, 2)


class _AlongSequence(torch.autograd.Function):
    """A sum of shifted tokens, in a third of `conv2d`'s time. `taps[own]` is the token's own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, own: int) -> Tensor:
        ctx.save_for_backward(x, taps)
        ctx.own = own
        return _shifted_sum(x, taps, own)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        (x, taps), own = ctx.saved_tensors, ctx.own
        grad_x = _shifted_sum(grad, taps.flip(0), len(taps) - 1 - own)
        pairs = [_overlap(grad, x, n - own) for n in range(len(taps))]
        # Summed for each sample first, so that a thread reads only what it wrote itself.
        grad_taps = [(here * there).sum(1) for here, there in pairs]
        return grad_x, torch.stack(grad_taps).sum(1), None


def _shifted_sum(x: Tensor, taps: Tensor, own: int) -> Tensor:
    result = x * taps[own]
    for n, tap in enumerate(taps):
        if n != own:
            here, there = _overlap(result, x, n - own)
            here.addcmul_(there, tap)
    return result


def _overlap(tokens: Tensor, neighbours: Tensor, shift: int) -> tuple[Tensor, Tensor]:
    """The tokens that have a neighbour so far ahead, and those neighbours."""
    count = max(0, tokens.shape[1] - abs(shift))
    late = tokens.shape[1] - count
    here, there = (0, late) if shift >= 0 else (late, 0)
    return tokens.narrow(1, here, count), neighbours.narrow(1, there, count)


def _masked(
    x: Tensor, weight: Tensor, shape: tuple[int, int], padding: tuple[int, ...], mask: Tensor
) -> Tensor:
    """Tap by tap, since each token has its own set of neighbours to read."""
    rows, columns = shape
    own = torch.arange(x.shape[1], device=x.device)
    index = F.pad(own.view(rows, columns), padding, value=-1)
    picture = F.pad(x.unflatten(1, shape), (0, 0, *padding))
    result = torch.zeros_like(x)
    for i in range(weight.shape[1]):
        for j in range(weight.shape[2]):
            other = index[i : i + rows, j : j + columns].flatten().clamp(min=0)
            values = picture[:, i : i + rows, j : j + columns].flatten(1, 2)
            result = result + torch.where(mask[:, own, other, None], values, 0) * weight[:, i, j]
    return result
