"""The parts of a block that treat each token alone."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from odeformer.fields.config import ACTIVATIONS, BlockConfig
from odeformer.fields.products import linear
from odeformer.fields.scope import Scope

_WAVES = 4  # few and slow, so that the field stays smooth in t between the times it trains at


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class MLP(nn.Module):
    """F(x)."""

    def __init__(self, config: BlockConfig, bias: bool = True) -> None:
        super().__init__()
        hidden = max(1, round(config.dim * config.mlp_ratio))
        self.up = Linear(config.dim, hidden, bias)
        self.activation = ACTIVATIONS[config.activation]
        self.down = Linear(hidden, config.dim, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(x)))


class TimedNorm(nn.Module):
    """The norm before a branch, scaled and shifted by t, with the gate for the branch's output.

    Scale, shift and gate are sums of cos(kπt / depth) with coefficients that start at zero. The
    first two are folded into the norm's own weights, so they cost no pass over the tokens.
    """

    waves: Tensor

    def __init__(self, config: BlockConfig) -> None:
        super().__init__()
        self.kind, self.eps, dim = config.norm, config.norm_eps, config.dim
        self.weight = nn.Parameter(torch.ones(dim)) if self.kind != "none" else None
        self.bias = nn.Parameter(torch.zeros(dim)) if self.kind == "layer" else None
        timed = config.time_conditioning
        self.time = nn.Parameter(torch.zeros(_WAVES, 3, dim)) if timed else None
        self.rate = math.pi / config.depth
        self.register_buffer("waves", torch.arange(1, _WAVES + 1)[:, None, None], persistent=False)

    def at(self, t: Tensor) -> tuple[Tensor | None, ...]:
        """The weight, the bias and the gate."""
        weight, bias, time = self.weight, self.bias, self.time
        if time is None:
            return weight, bias, None
        waves = torch.cos(self.waves * (t * self.rate)).to(time.dtype)
        scale, shift, gate = (time * waves).sum(0).unbind()
        scale = 1 + scale if weight is None else weight + scale
        return scale, shift if bias is None else bias + shift, 1 + gate

    def forward(self, t: Tensor, x: Tensor, scope: Scope) -> tuple[Tensor, Tensor | None]:
        weight, bias, gate = self.at(t) if scope.cache is None else scope.cache.once(self, t)
        if self.kind == "layer":
            return F.layer_norm(x, x.shape[-1:], weight, bias, self.eps), gate
        if self.kind == "rms":
            x = F.rms_norm(x, x.shape[-1:], weight, self.eps)
        elif weight is not None:
            x = x * weight
        return x if bias is None else x + bias, gate


def gated(branch: Tensor, gate: Tensor | None) -> Tensor:
    return branch if gate is None else branch * gate
