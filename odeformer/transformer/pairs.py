"""A block for things that act on each other: dX/dt = F(x) + Σ g(x, x') over the other tokens."""

import warnings
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from odeformer import checks
from odeformer.errors import UsageError

# Distances are softened by this. A learned one shrinks until no step can follow an encounter.
_CORE = 0.025


class OwnLaw(nn.Module):
    """F alone, for tokens that do not act on each other. `PairSum` explains the arguments.

    Inside, the batch is the last axis, since a sum over a short last axis is slow.
    """

    returns_slope = True

    def __init__(
        self,
        dim: int,
        condition_dim: int = 0,
        width: int = 48,
        vectors: Sequence[Sequence[int]] = (),
    ) -> None:
        super().__init__()
        checks.whole("width", width)
        places = [place for vector in vectors for place in vector]
        distinct = {*places} & {*range(dim)}
        if len({len(vector) for vector in vectors}) > 1 or len(distinct) < len(places):
            raise UsageError(
                f"vectors must be equally long, and name each of {dim} places once at most."
            )
        self.count, self.axes = len(vectors), len(vectors[0]) if vectors else 0
        self.order = [*places, *[place for place in range(dim) if place not in places]]
        self.scalars, self.moving = dim - len(places), max(0, self.count - 1)
        self.features = self.scalars + self.moving + condition_dim
        self.own = _MLP(self.features, width, self.scalars + self.count * self.moving)

    def forward(
        self,
        x: Tensor,
        t: Tensor,
        attention_mask: Tensor | None = None,
        condition: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        in_order = self.order == sorted(self.order)
        x = (x if in_order else x[..., self.order]).permute(2, 1, 0).contiguous()
        if condition is None:
            condition = x[:0]
        else:
            condition = condition[:, None] if condition.ndim == 2 else condition
            condition = condition.permute(2, 1, 0).expand(-1, x.shape[1], -1)
        vectors, scalars = x.split([self.count * self.axes, self.scalars])
        vectors = vectors.unflatten(0, (self.count, self.axes))
        moving = vectors[1:]  # (vectors but the position, axes, tokens, batch)
        own = torch.cat([scalars, (moving * moving).sum(1).log1p(), condition])
        between = self._between(vectors if self.count else x, own, condition, attention_mask)
        slope = (self._along(self.own(own), moving) + between).permute(2, 1, 0)
        places = sorted(range(len(self.order)), key=self.order.__getitem__)
        return slope if in_order else slope[..., places]

    def _between(
        self, x: Tensor, own: Tensor, condition: Tensor, real: Tensor | None
    ) -> Tensor | float:
        return 0.0

    def _along(self, outputs: Tensor, axes: Tensor) -> Tensor:
        """A vector's slope is a mix of the `axes`, which turn with space."""
        if not self.count:
            return outputs
        mixes, scalars = outputs.split([self.count * axes.shape[0], self.scalars])
        vectors = (mixes.unflatten(0, (self.count, axes.shape[0], 1)) * axes).sum(1)
        return torch.cat([vectors.flatten(0, 1), scalars])


class PairSum(OwnLaw):
    """Give it to `ODETransformer` as `block`. Its law holds for any number of tokens.

    Attention averages over the other tokens, while forces add up. Each pair's term is a small MLP
    times a learned function of their distance, which starts as a power.

    Args:
        dim: The numbers in a token's state.
        condition_dim: Those in its `condition`, such as a mass or a charge.
        width: Of the MLPs.
        vectors: Groups of places in the state that turn with space. The first is a position. The
            law then holds however the system is turned or moved.
    """

    def __init__(
        self,
        dim: int,
        condition_dim: int = 0,
        width: int = 48,
        vectors: Sequence[Sequence[int]] = (),
    ) -> None:
        super().__init__(dim, condition_dim, width, vectors)
        inputs = 1 + 2 * self.features + condition_dim + (2 * self.moving if vectors else dim)
        self.pair = _MLP(inputs, width, width, self.scalars + self.count**2)
        self.radial, self.power = _MLP(1, 16, 1), nn.Parameter(torch.zeros(1))

    def _between(self, x: Tensor, own: Tensor, condition: Tensor, real: Tensor | None) -> Tensor:
        """The last three axes are a token, the token that acts on it, and the batch."""
        gaps = x.unsqueeze(-3) - x.unsqueeze(-2)
        offset, others = (gaps[0], gaps[1:]) if self.count else (gaps, gaps[:0])
        log_distance = ((offset * offset).sum(0, keepdim=True) + _CORE**2).log() / 2
        direction = offset * (-log_distance).exp()
        # Near by, all pairs share one profile, since those that repel are seldom seen there.
        profile = self.radial(log_distance + 1) - (1 + 4 * self.power) * log_distance
        far = 0.3 * F.softplus(log_distance)
        # All else grows only slowly with the state, so that no close encounter can overflow.
        own, squares = own.asinh(), 1 + (others * others).sum(1, keepdim=True)
        others = others * squares.rsqrt()
        mine, theirs = torch.broadcast_tensors(own[:, :, None], own[:, None])
        seen = [far, mine, theirs, condition[:, :, None] * condition[:, None]]
        seen += [(others * direction).sum(1), squares[:, 0].log()] if self.count else [direction]
        acts = 1 - torch.eye(own.shape[1], device=own.device, dtype=own.dtype)[..., None]
        acts = acts if real is None else acts * real.T
        terms = self.pair(torch.cat(seen)) * (acts * profile.exp())
        axes = torch.cat([direction[None], others]) if self.count else others
        return self._along(terms, axes).sum(2)


class _MLP(nn.Module):
    """Over the first axis. It starts with no effect."""

    def __init__(self, *widths: int) -> None:
        super().__init__()
        with warnings.catch_warnings(action="ignore"):  # that a matrix is empty
            layers = [nn.Linear(inputs, outputs) for inputs, outputs in pairwise(widths)]
        for weight in layers[-1].parameters():
            nn.init.zeros_(weight)
        self.layers: Any = nn.ModuleList(layers)

    def forward(self, x: Tensor) -> Tensor:
        h = x.flatten(1)
        for n, layer in enumerate(self.layers):
            h = torch.addmm(layer.bias[:, None], layer.weight, F.silu(h) if n else h)
        return h.unflatten(1, x.shape[1:])
