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
class Scope:
    waves: Tensor  # (WAVES, 1, 1): time conditioning sums cos(waves · rate · t)
    rate: float
    looks_back: bool = False  # whether the model is causal
    causal: bool = False  # whether attention must enforce that: a cache's newest token sees all
    mask: Tensor | None = None  # (batch, keys) or (batch, queries, keys), as given
    real: Tensor | None = None  # (batch, tokens, 1), false for padding
    # (batch, 1 or heads, queries, keys): true where a query may look, or what is added to the
    # logits. None if `causal` says it all.
    visible: Tensor | None = None
    rotation: Rotation | None = None
    grid: tuple[int, int] | None = None
    links: Links | None = None  # for a block that reads neighbours
    context: Tensor | None = None  # (batch, context tokens, dim)
    context_mask: Tensor | None = None
    context_visible: Tensor | None = None
    keywords: Mapping[str, Any] = field(default_factory=dict)  # for a user's own block
    cache: Slot | None = None  # in generation, what this evaluation keeps
    # The rest belongs to one weight set.
    context_keys: tuple[Tensor, Tensor] | None = None  # and values
    dropout: Mapping[str, Tensor] = field(default_factory=dict)

    def drop(self, branch: Tensor, site: str) -> Tensor:
        return branch * self.dropout[site] if self.dropout else branch

    def tensors(self) -> list[Tensor]:
        """Those that could need a gradient."""
        context = self.context_keys or self.context
        return tensors_in([self.visible, self.rotation, context, self.keywords])


def tensors_in(value: Any) -> list[Tensor]:
    """Through any lists, tuples and dicts."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in tensors_in(part)]
    return [value] if isinstance(value, Tensor) else []
