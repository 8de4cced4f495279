"""The blocks. Each returns the field L(X) − X of a discrete layer L.

By default only those that mirror ordinary layers have biases. A bias costs two passes over the
widest tensors, and the norm's shift already offsets what the matrices read.
"""

import torch
from torch import Tensor, nn

from odeformer.transformer.attention import CrossAttention, SelfAttention, ShapedAttention
from odeformer.transformer.config import TransformerConfig
from odeformer.transformer.layers import MLP, Linear, TimedNorm, gated
from odeformer.transformer.neighbours import with_neighbours
from odeformer.transformer.scope import Scope


class Block(nn.Module):
    """Called as `block(t, x, scope)`, with x of shape (batch, tokens, dim).

    `first` is true for the first layer of a model that has a weight set for each layer.

    Attributes:
        has_skip: False if no path through L leaves X as it is, so that the field holds a −X.
        returns_slope: True for a user's layer that gives dX/dt itself, and so knows no depth.
        dropout_sites: The masks that it takes from `scope.drop`, in the order of their drawing.
        cross: Its attention to a context, if any.
    """

    has_skip = True
    returns_slope = False
    dropout_sites: tuple[str, ...] = ("branches",)

    def __init__(self, config: TransformerConfig, first: bool = False) -> None:
        super().__init__()
        self.cross = CrossAttention(config) if config.cross_attention else None


class Parallel(Block):
    """dX/dt = F(x) + G(x, X), behind one norm."""

    def __init__(self, config: TransformerConfig, first: bool = False) -> None:
        super().__init__(config)
        self.norm = TimedNorm(config)
        self.mlp = MLP(config, bias=False)
        self.attention = SelfAttention(config, bias=False)

    def forward(self, t: Tensor, x: Tensor, scope: Scope) -> Tensor:
        h, gate = self.norm(t, x, scope)
        dx = self.mlp(h) + self.attention(h, scope)
        if self.cross is not None:
            dx = dx + self.cross(h, scope)
        return scope.drop(gated(dx, gate), "branches")


class Bounded(Parallel):
    """dX/dt = σ(pace)·(tanh(goal) − X), with both read off X + F(x) + G(x, X).

    A state that starts between −1 and 1 stays there, however long it runs.
    """

    has_skip = False

    def __init__(self, config: TransformerConfig, first: bool = False) -> None:
        super().__init__(config)
        self.gates = Linear(config.dim, 2 * config.dim)

    def forward(self, t: Tensor, x: Tensor, scope: Scope) -> Tensor:
        goal, pace = self.gates(x + super().forward(t, x, scope)).chunk(2, -1)
        return (pace - 1).sigmoid() * (goal.tanh() - x)


class Near(Block):
    """dX/dt = F(x + Σₖ Wₖ·(the sum over x's neighbours of kind k)), behind one norm."""

    def __init__(self, config: TransformerConfig, first: bool = False) -> None:
        super().__init__(config)
        self.norm = TimedNorm(config)
        self.neighbours = Linear(config.kinds_of_edge * config.dim, config.dim, bias=False)
        self.mlp = MLP(config)
        attends = config.block == "near-attention"
        self.attention = SelfAttention(config, bias=False) if attends else None

    def forward(self, t: Tensor, x: Tensor, scope: Scope) -> Tensor:
        assert scope.call.links is not None
        h, gate = self.norm(t, x, scope)
        dx = with_neighbours(
            lambda own, sums: self.mlp(own + self.neighbours(sums)), h, scope.call.links
        )
        if self.attention is not None:
            dx = dx + self.attention(h, scope)
        if self.cross is not None:
            dx = dx + self.cross(h, scope)
        return scope.drop(gated(dx, gate), "branches")


class Sequential(Block):
    """Pre-LN: attention, then the MLP, each with its norm and skip."""

    def __init__(self, config: TransformerConfig, first: bool = False) -> None:
        super().__init__(config)
        self.attention_norm = TimedNorm(config)
        self.attention = SelfAttention(config)
        self.cross_norm = TimedNorm(config) if config.cross_attention else None
        self.mlp_norm = TimedNorm(config)
        self.mlp = MLP(config)
        self.dropout_sites = ("attention", "mlp", "cross")[: 2 + config.cross_attention]

    def attend(self, t: Tensor, x: Tensor, scope: Scope) -> Tensor:
        h, gate = self.attention_norm(t, x, scope)
        dx = scope.drop(gated(self.attention(h, scope), gate), "attention")
        if self.cross is not None and self.cross_norm is not None:
            h, gate = self.cross_norm(t, x + dx, scope)
            dx = dx + scope.drop(gated(self.cross(h, scope), gate), "cross")
        return dx

    def forward(self, t: Tensor, x: Tensor, scope: Scope) -> Tensor:
        dx = self.attend(t, x, scope)
        h, gate = self.mlp_norm(t, x + dx, scope)
        return dx + scope.drop(gated(self.mlp(h), gate), "mlp")


class Macaron(Sequential):
    """Half an MLP, attention, then half of a second MLP."""

    def __init__(self, config: TransformerConfig, first: bool = False) -> None:
        super().__init__(config)
        self.first_norm = TimedNorm(config)
        self.first_mlp = MLP(config)
        self.dropout_sites = ("attention", "mlp", "first_mlp", *self.dropout_sites[2:])

    def forward(self, t: Tensor, x: Tensor, scope: Scope) -> Tensor:
        h, gate = self.first_norm(t, x, scope)
        dx = scope.drop(gated(self.first_mlp(h), gate), "first_mlp") / 2
        dx = dx + self.attend(t, x + dx, scope)
        h, gate = self.mlp_norm(t, x + dx, scope)
        return dx + scope.drop(gated(self.mlp(h), gate), "mlp") / 2


class PostNorm(Sequential):
    """As in BERT: X' = N₁(X + SA(X)), then L(X) = N₂(X' + MLP(X')). The norms cut the skips."""

    has_skip = False

    def forward(self, t: Tensor, x: Tensor, scope: Scope) -> Tensor:
        def joined(norm: TimedNorm, skip: Tensor, branch: Tensor, site: str) -> Tensor:
            *_, gate = norm.at(t, scope)
            return norm(t, skip + scope.drop(gated(branch, gate), site), scope)[0]

        layer = joined(self.attention_norm, x, self.attention(x, scope), "attention")
        if self.cross is not None and self.cross_norm is not None:
            layer = joined(self.cross_norm, layer, self.cross(layer, scope), "cross")
        return joined(self.mlp_norm, layer, self.mlp(layer), "mlp") - x


class SimplifiedParallel(Block):
    """SAS-P: L(X) = b_SA·SA(NX) + b_FF·MLP(NX).

    Shaped attention stands in for the skip, so dropout leaves it alone.
    """

    has_skip = False

    def __init__(self, config: TransformerConfig, first: bool = False) -> None:
        super().__init__(config)
        self.norm = TimedNorm(config)
        self.attention = ShapedAttention(config, first)
        self.mlp = MLP(config, bias=False)
        self.attention_gain = nn.Parameter(torch.ones(()))
        self.mlp_gain = nn.Parameter(torch.tensor(0.2 if config.dim < 256 else 0.1))

    def forward(self, t: Tensor, x: Tensor, scope: Scope) -> Tensor:
        h, gate = self.norm(t, x, scope)
        branch = self.mlp(h)
        if self.cross is not None:
            branch = branch + self.cross(h, scope)
        layer = self.attention(h, scope, gated(self.attention_gain, gate))
        return layer + gated(self.mlp_gain, gate) * scope.drop(branch, "branches") - x


class Simplified(SimplifiedParallel):
    """SAS: X' = b_SA·SA(N₁X), then L(X) = X' + b_FF·MLP(N₂X')."""

    def __init__(self, config: TransformerConfig, first: bool = False) -> None:
        super().__init__(config, first)
        self.cross_norm = TimedNorm(config) if config.cross_attention else None
        self.mlp_norm = TimedNorm(config)
        self.dropout_sites = ("mlp", "cross")[: 1 + config.cross_attention]

    def forward(self, t: Tensor, x: Tensor, scope: Scope) -> Tensor:
        h, gate = self.norm(t, x, scope)
        layer = self.attention(h, scope, gated(self.attention_gain, gate))
        if self.cross is not None and self.cross_norm is not None:
            h, gate = self.cross_norm(t, layer, scope)
            layer = layer + scope.drop(gated(self.cross(h, scope), gate), "cross")
        h, gate = self.mlp_norm(t, layer, scope)
        return layer + gated(self.mlp_gain, gate) * scope.drop(self.mlp(h), "mlp") - x


BLOCKS: dict[str, type[Block]] = {
    "parallel": Parallel,
    "sequential": Sequential,
    "macaron": Macaron,
    "post-norm": PostNorm,
    "sas": Simplified,
    "sas-p": SimplifiedParallel,
    "bounded": Bounded,
    "near": Near,
    "near-attention": Near,
}
