"""A user's own layer as a block."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor, nn

from odeformer.errors import UsageError
from odeformer.transformer.blocks import Block
from odeformer.transformer.config import TransformerConfig
from odeformer.transformer.scope import Scope


class CustomBlock(Block):
    """Wraps a layer that gives L(X), or with a true `returns_slope` gives dX/dt."""

    def __init__(self, make: Callable[[int], nn.Module], config: TransformerConfig) -> None:
        super().__init__(replace(config, cross_attention=False))  # the layer has its own
        self.layer = make(config.dim)
        if not isinstance(self.layer, nn.Module):
            raise UsageError(
                f"block(dim) must return an nn.Module, not {type(self.layer).__name__}."
            )
        self.returns_slope = bool(getattr(self.layer, "returns_slope", False))

    def forward(self, t: Tensor, x: Tensor, scope: Scope) -> Tensor:
        call = scope.call
        result = self.layer(
            x if self.returns_slope else x.clone(),  # which the layer may change in place
            t,
            attention_mask=call.mask,
            causal=call.causal,
            context=call.context,
            context_mask=call.context_mask,
            **({} if call.condition is None else {"condition": call.condition}),
            **call.keywords,
        )
        if not isinstance(result, Tensor) or result.shape != x.shape:
            raise UsageError(
                f"The block {type(self.layer).__name__} must return one tensor of its input's "
                f"shape {tuple(x.shape)}."
            )
        return scope.drop(result if self.returns_slope else result - x, "branches")
