"""A user's own layer as a block."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor, nn

from odeformer.errors import UsageError
from odeformer.transformer.blocks import Block
from odeformer.transformer.config import TransformerConfig
from odeformer.transformer.scope import Scope


class CustomBlock(Block):
    """Wraps a layer L."""

    def __init__(self, make: Callable[[int], nn.Module], config: TransformerConfig) -> None:
        super().__init__(replace(config, cross_attention=False))  # the layer has its own
        self.layer = make(config.dim)
        if not isinstance(self.layer, nn.Module):
            raise UsageError(
                f"block(dim) must return an nn.Module, not {type(self.layer).__name__}."
            )

    def forward(self, t: Tensor, x: Tensor, scope: Scope) -> Tensor:
        result = self.layer(
            x.clone(),  # which the layer may change in place
            t,
            attention_mask=scope.call.mask,
            causal=scope.call.causal,
            context=scope.call.context,
            context_mask=scope.call.context_mask,
            **scope.call.keywords,
        )
        if not isinstance(result, Tensor) or result.shape != x.shape:
            raise UsageError(
                f"The block {type(self.layer).__name__} must return one tensor of its input's "
                f"shape {tuple(x.shape)}."
            )
        return scope.drop(result - x, "branches")
