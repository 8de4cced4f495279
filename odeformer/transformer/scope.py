"""What a block sees besides t and X, bound for one solve."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from odeformer import internals
from odeformer.integrate.rows import Take
from odeformer.transformer.cache import Slot
from odeformer.transformer.neighbours import Links, links_of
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
    condition: Tensor | None = None  # (batch, width) or (batch, tokens, width)
    keywords: Mapping[str, Any] = field(default_factory=dict)  # for a user's own block
    # The rest is for the built-in blocks. `attn_mask` and `is_causal` are the arguments of
    # `scaled_dot_product_attention`.
    attn_mask: Tensor | None = None
    is_causal: bool = False
    context_attn_mask: Tensor | None = None
    rotation: Rotation | None = None
    grid: tuple[int, int] | None = None
    links: Links | None = None  # for a block that reads neighbours
    attention_weights: list[Tensor] | None = None  # if given, self-attention adds its own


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
        return tensors_in([call.attn_mask, call.rotation, context, call.condition, call.keywords])

    def for_rows(self, take: Take) -> "Scope":
        """For some of the samples. `take` gives their rows of a tensor."""
        call = self.call
        changes = {name: _taken(getattr(call, name), take) for name in _BATCHED}
        if call.links is not None:
            edges, real = call.links.edges, call.links.real
            changes["links"] = links_of(take(edges), take(real), call.links.kinds)
        masks, keys = _taken(self.dropout, take), _taken(self.context_keys, take)
        return Scope(replace(call, **changes), masks, keys)


_BATCHED = ["mask", "real", "context", "context_mask", "condition", "keywords"]
_BATCHED += ["attn_mask", "context_attn_mask", "rotation"]


def _taken(value: Any, take: Take) -> Any:
    if isinstance(value, Tensor):
        return take(value)
    return value and internals.map_tensors(take, value)


def select_rows(args: tuple[Any, ...], take: Take) -> tuple[Any, ...]:
    """Of a bound block's arguments, which begin with its scope."""
    return args[0].for_rows(take), *args[1:]


def tensors_in(value: Any) -> list[Tensor]:
    """Through any lists, tuples and dicts."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in tensors_in(part)]
    return [value] if isinstance(value, Tensor) else []
