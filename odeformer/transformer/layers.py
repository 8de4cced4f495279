"""Matrices, the MLP, and the norm before each branch."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from odeformer.internals import has_hooks
from odeformer.transformer import products
from odeformer.transformer.activations import ACTIVATIONS, GATED, relu2
from odeformer.transformer.config import TransformerConfig
from odeformer.transformer.convolution import Convolution
from odeformer.transformer.scope import WAVES, Scope


class Linear(products.Linear):
    """A block's matrix, whose bias starts at zero."""

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.bias is not None:
            nn.init.zeros_(self.bias)


def matrix(
    config: TransformerConfig, inputs: int, outputs: int, bias: bool, qkv: bool = False
) -> Linear:
    """`bias` is the block's habit, which the config overrides."""
    if config.bias is not None:
        bias = qkv if config.bias == "qkv" else bool(config.bias)
    return Linear(inputs, outputs, bias)


def output_matrix(config: TransformerConfig, inputs: int, bias: bool) -> Linear:
    output = matrix(config, inputs, config.dim, bias)
    if config.zero_init:
        nn.init.zeros_(output.weight)
    return output


class MLP(nn.Module):
    """F(x)."""

    def __init__(self, config: TransformerConfig, bias: bool = True) -> None:
        super().__init__()
        hidden = max(1, round(config.dim * config.mlp_ratio))
        self.up = matrix(config, config.dim, hidden * (1 + (config.activation in GATED)), bias)
        self.activation = ACTIVATIONS[config.activation]
        self.down = output_matrix(config, hidden, bias)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.up(x)
        if self.activation is relu2 and type(self.up) is Linear and not has_hooks(self.up):
            return self.down(relu2(hidden, overwrite=True))  # nobody else has seen it
        return self.down(self.activation(hidden))


class TimedNorm(nn.Module):
    """The norm before a branch, scaled and shifted by t, with the gate for the branch's output.

    Scale, shift and gate are sums of cos(kπt / depth) with coefficients that start at zero. The
    first two are folded into the norm's own weights, so they cost no pass over the tokens. A
    condition adds to all three through a matrix, which starts at zero too.
    """

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.kind, self.eps, dim = config.norm, config.norm_eps, config.dim
        self.weight = nn.Parameter(torch.ones(dim)) if self.kind != "none" else None
        self.bias = nn.Parameter(torch.zeros(dim)) if self.kind == "layer" else None
        timed = config.time_conditioning
        self.time = nn.Parameter(torch.zeros(WAVES, 3, dim)) if timed else None
        self.gain = nn.Parameter(torch.ones(dim)) if config.layer_scale else None
        self.convolution = Convolution(dim, config.convolution) if config.convolution else None
        width = config.condition_dim
        self.condition = nn.Parameter(torch.zeros(3 * dim, width)) if width else None

    def at(self, t: Tensor, scope: Scope) -> tuple[Tensor | None, ...]:
        """The weight, the bias and the gate: each (dim,), or (batch, 1 or tokens, dim)."""
        weight, bias, time, call = self.weight, self.bias, self.time, scope.call
        terms = None
        if time is not None:
            t = t.view(-1, 1, 1, 1, 1) if t.ndim else t
            terms = (time * torch.cos(call.frequencies * (t * call.rate)).to(time.dtype)).sum(-3)
        if self.condition is not None and call.condition is not None:
            given = call.condition if call.condition.ndim == 3 else call.condition[:, None]
            added = products.linear(given.to(self.condition.dtype), self.condition).unflatten(
                -1, (3, -1)
            )
            terms = added.to(self.condition.dtype) if terms is None else terms + added
        if terms is None:
            return weight, bias, self.gain
        scale, shift, gate = terms.unbind(-2)
        scale = 1 + scale if weight is None else weight + scale
        return scale, shift if bias is None else bias + shift, gated(1 + gate, self.gain)

    def forward(self, t: Tensor, x: Tensor, scope: Scope) -> tuple[Tensor, Tensor | None]:
        slot = scope.cache
        weight, bias, gate = slot.once(self.at, t, scope) if slot else self.at(t, scope)
        if weight is None or bias is None or weight.ndim == 1:
            x = self._normalised(x, weight, bias)
        else:  # a norm's kernel takes only weights that all tokens share
            x = torch.addcmul(bias, self._normalised(x, None, None), weight)
        return x if self.convolution is None else self.convolution(x, scope), gate

    def _normalised(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        if self.kind == "layer":
            return F.layer_norm(x, x.shape[-1:], weight, bias, self.eps)
        if self.kind == "rms":
            x = F.rms_norm(x, x.shape[-1:], weight, self.eps)
        elif weight is not None:
            x = x * weight
        return x if bias is None else x + bias


def gated(branch: Tensor, gate: Tensor | None) -> Tensor:
    return branch if gate is None else branch * gate
