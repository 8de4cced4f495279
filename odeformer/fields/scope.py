"""What a block sees besides t and X: masks, context and cache, bound for one solve."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from odeformer.errors import UsageError

KeysAndValues = tuple[Tensor, Tensor]  # each (batch, heads, tokens, dim // heads)


@dataclass
class Cache:
    """Keys and values of earlier tokens, with a slot for each evaluation of the field.

    A fixed grid evaluates the field in the same order for every token, so the n-th call of
    `extend` in one pass continues the n-th call of the pass before.
    """

    slots: list[KeysAndValues] = field(default_factory=list)
    contexts: dict[int, KeysAndValues] = field(default_factory=dict)  # by weight set
    norms: dict[tuple[object, int], tuple[Tensor | None, ...]] = field(default_factory=dict)
    cursor: int = 0

    @property
    def length(self) -> int:
        return self.slots[0][0].shape[2] if self.slots else 0

    def extend(self, keys: Tensor, values: Tensor) -> KeysAndValues:
        if self.cursor == len(self.slots):
            self.slots.append((keys, values))
        else:
            old_keys, old_values = self.slots[self.cursor]
            self.slots[self.cursor] = (
                torch.cat([old_keys, keys], 2),
                torch.cat([old_values, values], 2),
            )
        self.cursor += 1
        return self.slots[self.cursor - 1]

    def once(self, norm: Any, t: Tensor) -> tuple[Tensor | None, ...]:
        """`norm.at(t)`, which is the same for every token."""
        key = norm, self.cursor
        if key not in self.norms:
            self.norms[key] = norm.at(t)
        return self.norms[key]

    def reorder(self, rows: Tensor) -> None:
        """Follow a beam search, whose rows move only among those that share a context."""
        self.slots = [(keys[rows], values[rows]) for keys, values in self.slots]


@dataclass(frozen=True, kw_only=True)
class Scope:
    causal: bool = False
    keep: Tensor | None = None  # (batch, keys), true for a real token
    visible: Tensor | None = None  # (batch, 1, queries, keys); None if `causal` says it all
    context: Tensor | None = None  # (batch, context tokens, dim)
    context_keep: Tensor | None = None
    context_visible: Tensor | None = None
    cache: Cache | None = None
    # The rest belongs to one weight set.
    context_keys: KeysAndValues | None = None
    dropout: tuple[Tensor, ...] = ()
    seed: int | None = None

    def drop(self, branch: Tensor, site: int) -> Tensor:
        return branch * self.dropout[site] if self.dropout else branch


def bind(
    causal: bool,
    attention_mask: Tensor | None,
    context: Tensor | None,
    context_mask: Tensor | None,
    cache: Cache | None = None,
) -> Scope:
    """With a cache that holds tokens, the mask covers them too, and one token is new."""
    keep = as_mask("attention_mask", attention_mask)
    context_keep = as_mask("context_mask", context_mask)
    if cache is not None:
        cache.cursor = 0
        causal = causal and not cache.length  # the newest token sees every other
    if context is not None and context_keep is not None:
        if context_keep.shape != context.shape[:2]:
            raise UsageError(
                f"context_mask has shape {tuple(context_keep.shape)}, but the context needs "
                f"(batch, tokens) = {tuple(context.shape[:2])}."
            )
        context = torch.where(context_keep[..., None], context, 0)
    elif context is not None:
        context = context.view_as(context)  # a node of our own, where backward passes can stop
    return Scope(
        causal=causal,
        keep=keep,
        visible=_visible(keep, causal),
        context=context,
        context_keep=context_keep,
        context_visible=_visible(context_keep, False),
        cache=cache,
    )


def as_mask(name: str, mask: Tensor | None) -> Tensor | None:
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        got = f"shape {tuple(mask.shape)}" if isinstance(mask, Tensor) else type(mask).__name__
        raise UsageError(
            f"{name} must be a tensor of shape (batch, tokens), true for a real token, not {got}. "
            "For a causal mask, build the transformer with causal=True."
        )
    checkable = mask.dtype != torch.bool and not torch.compiler.is_compiling()
    if checkable and ((mask != 0) & (mask != 1)).any():
        raise UsageError(
            f"{name} must hold only 1 for a real token and 0 for padding. "
            "For an additive mask, pass `mask == 0`."
        )
    return mask.bool()


def _visible(keep: Tensor | None, causal: bool) -> Tensor | None:
    """Softmax over no key is undefined, so a query with none (it is padding) is given some."""
    if keep is None:
        return None
    visible = keep[:, None, None, :]
    if not causal:
        return visible | ~visible.any(-1, keepdim=True)
    position = torch.arange(keep.shape[1], device=keep.device)
    visible = visible & (position[:, None] >= position)
    return visible | (~visible.any(-1, keepdim=True) & (position[:, None] == position))
