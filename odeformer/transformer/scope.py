"""What a block sees besides t and X, bound for one solve."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from odeformer.transformer.cache import Slot
from odeformer.transformer.neighbours import Links
from odeformer.transformer.rotary import Rotation

WAVES = 4  # few and slow, so that the field stays smooth in t between the times it trains at


@dataclass(frozen=True, kw_only=True)
class CallInputs:
    """What one call gives every block besides the tokens."""

    frequencies: Tensor  # (WAVES, 1, 1): time conditioning sums cos(frequencies · rate · t)
    rate: float
    causal: bool = False
    mask: Tensor | None = None  # (batch, keys) or (batch, queries, keys), as given
    real: Tensor | None = None  # (batch, tokens, 1), false for padding
    context: Tensor | None = None  # (batch, context tokens, dim)
    context_mask: Tensor | None = None
    keywords: Mapping[str, Any] = field(default_factory=dict)  # for a user's own block
    # The rest is for the built-in blocks. `attn_mask` and `is_causal` are the arguments of
    # `scaled_dot_product_attention`.
    attn_mask: Tensor | None = None
    is_causal: bool = False
    context_attn_mask: Tensor | None = None
    rotation: Rotation | None = None
    grid: tuple[int, int] | None = None
    links: Links | None = None  # for a block that reads neighbours


@dataclass(frozen=True)
class Scope:
    """The call's inputs, with what belongs to one weight set and to one evaluation."""

    call: CallInputs
    dropout: Mapping[str, Tensor] = field(default_factory=dict)  # the set's masks
    context_keys: tuple[Tensor, Tensor] | None = None  # the set's keys and values
    cache: Slot | None = None  # in generation, what this evaluation keeps

    def drop(self, branch: Tensor, site: str) -> Tensor:
        return branch * self.dropout[site] if self.dropout else branch

    def tensors(self) -> list[Tensor]:
        """Those that could need a gradient."""
        call = self.call
        context = self.context_keys or call.context
        return tensors_in([call.attn_mask, call.rotation, context, call.keywords])


def tensors_in(value: Any) -> list[Tensor]:
    """Through any lists, tuples and dicts."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in tensors_in(part)]
    return [value] if isinstance(value, Tensor) else []
