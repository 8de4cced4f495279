"""A depthwise convolution over neighbouring tokens. A sequence is a grid of one row."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from odeformer.fields.scope import Scope


class Convolution(nn.Module):
    """Its window is centred on the token, or ends at it on each axis when causal."""

    def __init__(self, dim: int, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(dim, size, size).uniform_(-1 / size, 1 / size))

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        size, tokens = self.weight.shape[-1], x.shape[1]
        before = size - 1 if scope.looks_back else (size - 1) // 2
        margin = (before, size - 1 - before)
        if scope.real is not None:
            x = torch.where(scope.real, x, 0)
        if scope.cache is not None:
            x = scope.cache.recent(x, size)
        if scope.grid is None:
            shape, padding = (1, x.shape[1]), (*margin, 0, 0)
            weight = self.weight[:, before : before + 1]
        else:
            shape, padding, weight = scope.grid, (*margin, *margin), self.weight
        with torch.autocast(x.device.type, enabled=False):
            if scope.mask is not None and scope.mask.ndim == 3:
                return _masked(x, weight.to(x.dtype), shape, padding, scope.mask)
            picture = F.pad(x.unflatten(1, shape), (0, 0, *padding)).permute(0, 3, 1, 2)
            result = F.conv2d(picture, weight[:, None].to(x.dtype), groups=len(weight))
        result = result.permute(0, 2, 3, 1).flatten(1, 2)
        return result if scope.cache is None else result[:, -tokens:]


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
