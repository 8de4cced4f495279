"""From the masks that users give to those that attention takes."""

import torch
from torch import Tensor

from odeformer import internals
from odeformer.errors import UsageError


def as_mask(name: str, mask: Tensor | None, queries: bool = False) -> Tensor | None:
    """As booleans. `queries` says whether it may have a row for each query."""
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.ndim not in (2, 2 + queries):
        got = f"shape {tuple(mask.shape)}" if isinstance(mask, Tensor) else type(mask).__name__
        other = " or (batch, queries, keys), true where a query may look," if queries else ""
        raise UsageError(
            f"{name} must be a tensor of shape (batch, tokens), true for a real token,{other} "
            f"not {got}. For a causal mask, build the transformer with causal=True."
        )
    readable = not torch.compiler.is_compiling() and not mask.is_meta and mask.numel()
    if mask.dtype != torch.bool and readable and internals.largest_value(mask != mask.bool()):
        raise UsageError(
            f"{name} must hold only 1 for a real token and 0 for padding. "
            "For an additive mask of padding, pass `mask == 0`; for a causal one, build the "
            "transformer with causal=True."
        )
    return mask.bool()


def real_tokens(mask: Tensor) -> Tensor:
    """(batch, tokens). Under a mask for each query, padding neither sees nor is seen."""
    return mask if mask.ndim == 2 else mask.any(1) | mask.any(2)


def causal_mask(tokens: int, device: torch.device) -> Tensor:
    """(1, queries, keys): the causal mask."""
    position = torch.arange(tokens, device=device)
    return (position[:, None] >= position)[None]


def sliding(tokens: int, window: int, keep: Tensor | None, device: torch.device) -> Tensor:
    """(batch or 1, queries, keys): a real token sees itself and the `window - 1` before it."""
    position = torch.arange(tokens, device=device)
    band = causal_mask(tokens, device) & (position[:, None] - position < window)
    return band if keep is None else band & keep[:, None] & keep[..., None]


def attention_mask(mask: Tensor | None, causal: bool) -> Tensor | None:
    """(batch, 1, queries or 1, keys). Softmax over no key is undefined, so such a query gets some.

    Where the queries have rows of their own, it sees itself.
    """
    if mask is None:
        return None
    if mask.ndim == 2 and not causal:
        return (mask | ~mask.any(-1, keepdim=True))[:, None, None]
    visible = mask if mask.ndim == 3 else mask[:, None]
    if causal:
        visible = visible & causal_mask(mask.shape[-1], mask.device)
    position = torch.arange(mask.shape[-1], device=mask.device)
    return (visible | (~visible.any(-1, keepdim=True) & (position[:, None] == position)))[:, None]
