"""Attention over a few keys, as plain batched products.

On Zen 5, torch's fused kernel gains almost nothing from a second thread there.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from odeformer import internals
from odeformer.transformer import onednn
from odeformer.transformer.masks import causal_mask

_MOST_KEYS = 128
_FEWEST_SCORES = 2**15


def suits(q: Tensor, keys: int, mask: Tensor | None) -> bool:
    """For queries (batch, heads, tokens, width)."""
    return (
        onednn.ZEN_5
        and not internals.traced()
        and q.shape[2] > 1
        and keys <= _MOST_KEYS
        and type(q) is Tensor
        and q.shape[:3].numel() * keys >= _FEWEST_SCORES
        and internals.is_plain_float32(q)
        and not internals.intercepted()
        and torch.get_num_threads() > 1
        and torch.backends.cuda.flash_sdp_enabled()  # or the user has picked one of torch's kernels
        and not torch.is_autocast_enabled("cpu")
        and (mask is None or mask.dtype == torch.bool or _is_plain_bias(mask))
    )


def _is_plain_bias(bias: Tensor) -> bool:
    """It needs no gradient, and hides not all keys from any query. Our boolean masks never do."""
    return not bias.requires_grad and bool(bias.amax(-1).isfinite().all())


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    """As `scaled_dot_product_attention`."""
    if mask is None and causal:
        mask = causal_mask(q.shape[2], q.device)
    if mask is not None and mask.dtype == torch.bool:
        mask = q.new_zeros(()).where(mask, -torch.inf)
    return _Attention.apply(q, k, v, mask)


class _Attention(torch.autograd.Function):
    """It keeps the weights only if they take no more memory than the queries."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        weights = _weights(q, k, bias)
        ctx.save_for_backward(q, k, v, bias, weights if weights.numel() <= q.numel() else None)
        return weights @ v

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        (q, k, v, bias, weights), grad = ctx.saved_tensors, grad.contiguous()
        weights = _weights(q, k, bias) if weights is None else weights
        scores, scale = internals.softmax_backward(grad @ v.mT, weights), q.shape[-1] ** -0.5
        return _scaled(scores, k, scale), _scaled(scores.mT, q, scale), weights.mT @ grad, None


def _weights(q: Tensor, k: Tensor, bias: Tensor | None) -> Tensor:
    scores = _scaled(q, k.mT, q.shape[-1] ** -0.5)
    return (scores if bias is None else scores.add_(bias)).softmax(-1)


def _scaled(a: Tensor, b: Tensor, scale: float) -> Tensor:
    """scale · a @ b, in one pass."""
    result = torch.baddbmm(a.new_zeros(()), a.flatten(0, 1), b.flatten(0, 1), beta=0, alpha=scale)
    return result.unflatten(0, a.shape[:2])
