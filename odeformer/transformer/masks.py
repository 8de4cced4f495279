"""From the masks that users give to those that attention takes."""

from functools import reduce

import torch
from torch import Tensor

from odeformer import internals
from odeformer.errors import UsageError

_HIDDEN = -1e4  # a float mask hides a token from here down, from a convolution too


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
            "For an additive mask of padding, pass `mask == 0`; give torch's causal mask as "
            "mask=."
        )
    return mask.bool()


def with_torchs(
    allowed: Tensor | None,
    keep: Tensor | None,
    bias: Tensor | None,
    x: Tensor,
    heads: int,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Our mask, real tokens and bias, joined with the arguments of `nn.TransformerEncoder`."""
    batch, tokens, _ = x.shape
    pairs, biases = [causal_mask(tokens, x.device)] if is_causal else [], [bias]
    if src_key_padding_mask is not None:
        real, added = _from_torch(
            "src_key_padding_mask", src_key_padding_mask, x, [(batch, tokens)]
        )
        keep = real if keep is None else keep & real
        if allowed is None or allowed.ndim == 2:
            allowed = keep
        else:
            pairs.append(real[:, None])
        biases.append(None if added is None else added[:, None, None])
    if mask is not None:
        seen, added = _from_torch(
            "mask", mask, x, [(tokens, tokens), (batch * heads, tokens, tokens)]
        )
        shape = (1, 1, tokens, tokens) if mask.ndim == 2 else (batch, heads, tokens, tokens)
        pairs.append(seen.reshape(shape).any(1))
        biases.append(None if added is None else added.reshape(shape))
        if mask.ndim == 3:  # what only some heads may see
            hidden = ~seen.reshape(shape) & pairs[-1][:, None]
            biases.append(x.new_zeros(shape).masked_fill(hidden, -torch.inf))
    if pairs and allowed is not None:
        pairs.append(allowed if allowed.ndim == 3 else allowed[:, None])
    terms = [each for each in biases if each is not None]
    bias = reduce(torch.add, terms).expand(-1, -1, tokens, tokens) if terms else None
    return reduce(torch.logical_and, pairs) if pairs else allowed, keep, bias


def _from_torch(
    name: str, mask: Tensor, x: Tensor, shapes: list[tuple[int, ...]]
) -> tuple[Tensor, Tensor | None]:
    """Where it lets a query look, and what else it adds to the logits."""
    usable = isinstance(mask, Tensor) and (mask.dtype == torch.bool or mask.is_floating_point())
    if not usable or not any([mask.shape == shape for shape in shapes]):  # noqa: C419
        got = f"{mask.dtype} of shape {tuple(mask.shape)}" if isinstance(mask, Tensor) else mask
        raise UsageError(
            f"{name} must have shape {' or '.join(map(str, shapes))}, with the batch first in x, "
            f"and hold floats to add or booleans that are true where hidden; not {got}."
        )
    if mask.dtype == torch.bool:
        return ~mask, None
    seen = mask > _HIDDEN
    added = mask.where(seen, 0).to(x.dtype)
    readable = not internals.traced() and not mask.is_meta and not mask.requires_grad
    return seen, None if readable and not added.any() else added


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
