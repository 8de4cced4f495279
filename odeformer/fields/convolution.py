"""A depthwise convolution over neighbouring tokens. A sequence is a grid of one row."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from odeformer.fields.scope import Scope


class Convolution(nn.Module):
    """Its window is centred on the token, or ends at it on each axis when causal.

    One size gives a row of weights, which on a grid runs along both axes. [rows, columns] gives a
    weight for each cell of the window.
    """

    def __init__(self, dim: int, size: int | Sequence[int]) -> None:
        super().__init__()
        window = [size] if isinstance(size, int) else size
        bound = 1 / window[-1]
        self.weight = nn.Parameter(torch.empty(dim, *window).uniform_(-bound, bound))

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        tokens, weight = x.shape[1], self._window(scope).to(x.dtype)
        top, bottom = _margins(weight.shape[1], scope)
        padding = (*_margins(weight.shape[2], scope), top, bottom)
        if scope.real is not None:
            x = torch.where(scope.real, x, 0)
        if scope.cache is not None:
            x = scope.cache.recent(x, weight.shape[2])
        shape = (1, x.shape[1]) if scope.grid is None else scope.grid
        with torch.autocast(x.device.type, enabled=False):
            if scope.mask is not None and scope.mask.ndim == 3:
                return _masked(x, weight, shape, padding, scope.mask)
            picture = F.pad(x.unflatten(1, shape), (0, 0, *padding)).permute(0, 3, 1, 2)
            result = F.conv2d(picture, weight[:, None], groups=len(weight))
        result = result.permute(0, 2, 3, 1).flatten(1, 2)
        return result if scope.cache is None else result[:, -tokens:]

    def _window(self, scope: Scope) -> Tensor:
        """(dim, rows, columns)."""
        weight = self.weight
        if weight.ndim == 2:
            return weight[:, None] if scope.grid is None else weight[:, :, None] * weight[:, None]
        own_row, _ = _margins(weight.shape[1], scope)
        return weight[:, own_row : own_row + 1] if scope.grid is None else weight

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """One size also takes a stored square. A user's class has no settings to migrate."""
        dim, *window = self.weight.shape
        if getattr(state.get(prefix + "weight"), "shape", None) == (dim, *window, *window):
            self.weight.data = self.weight.new_empty(dim, *window, *window)
        super()._load_from_state_dict(state, prefix, *args)


def _margins(size: int, scope: Scope) -> tuple[int, int]:
    """How far a window reaches before the token and after it."""
    before = size - 1 if scope.looks_back else (size - 1) // 2
    return before, size - 1 - before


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
