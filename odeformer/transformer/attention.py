"""G(x, X): attention to the sequence itself and to a context.

Heads are (batch, tokens, heads, width) at first, and (batch, heads, tokens, width) once prepared.
"""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from odeformer import internals
from odeformer.errors import UsageError
from odeformer.transformer import short_attention
from odeformer.transformer.config import TransformerConfig
from odeformer.transformer.layers import Linear, matrix, output_matrix
from odeformer.transformer.masks import causal_mask
from odeformer.transformer.rotary import rotate
from odeformer.transformer.scope import CallInputs, Scope


class HeadNorm(nn.Module):
    """Brings each head to a root mean square of 1, and weighs its numbers."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(config.head_width)), config.norm_eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], self.weight.to(x.dtype), self.eps).to(x.dtype)


class Heads(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.heads, self.key_heads, self.width = config.heads, config.key_heads, config.head_width
        self.q_norm = HeadNorm(config) if config.qk_norm else None
        self.k_norm = HeadNorm(config) if config.qk_norm else None

    def split(self, x: Tensor, *heads: int) -> tuple[Tensor, ...]:
        return x.unflatten(-1, (-1, self.width)).split_with_sizes(heads, 2)

    def prepared(self, q: Tensor, k: Tensor, v: Tensor, scope: Scope) -> tuple[Tensor, ...]:
        """Normalised, rotated, and with the earlier tokens' keys and values."""
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        short = short_attention.suits(q.transpose(1, 2), k.shape[1], scope.call.attn_mask)
        q, k = rotate(q, scope.call.rotation, short), rotate(k, scope.call.rotation, short)
        if scope.call.rotation is not None and v.requires_grad and not short:
            v = v.contiguous()  # a view would keep the queries and keys from before their turn
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if scope.call.attention_weights is not None:
            scope.call.attention_weights.append(_weights(q, k, scope.call))
        return (q, k, v) if scope.cache is None else (q, *scope.cache.keys(k, v))


class SelfAttention(Heads):
    def __init__(self, config: TransformerConfig, bias: bool = True) -> None:
        super().__init__(config)
        outputs = (self.heads + 2 * self.key_heads) * self.width
        self.qkv = matrix(config, config.dim, outputs, bias, qkv=True)
        self.out = output_matrix(config, self.heads * self.width, bias)

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        q, k, v = self.split(self.qkv(x), self.heads, self.key_heads, self.key_heads)
        q, k, v = self.prepared(q, k, v, scope)
        return self.out(_attend(q, k, v, scope.call.attn_mask, scope.call.is_causal))


class CrossAttention(Heads):
    """It has no positions: those of two sequences do not compare."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        self.q = matrix(config, config.dim, self.heads * self.width, True, qkv=True)
        self.kv = matrix(config, config.dim, 2 * self.key_heads * self.width, True, qkv=True)
        self.out = output_matrix(config, self.heads * self.width, True)

    def keys(self, context: Tensor | None) -> tuple[Tensor, Tensor]:
        k, v = self.split(self.kv(context), self.key_heads, self.key_heads)
        return (k if self.k_norm is None else self.k_norm(k)).transpose(1, 2), v.transpose(1, 2)

    def forward(self, x: Tensor, scope: Scope) -> Tensor:
        q = self.q(x).unflatten(-1, (-1, self.width))
        q = (q if self.q_norm is None else self.q_norm(q)).transpose(1, 2)
        k, v = scope.context_keys or self.keys(scope.call.context)
        mask = scope.call.context_attn_mask
        return self.out(_attend(q, k.to(q.dtype), v.to(q.dtype), mask, False))


class ShapedAttention(Heads):
    """(αI + βA − γC)·X for each head, with no value or output matrix (He and Hofmann, 2024).

    C is A at zero queries. The queries start at zero, so this starts as the identity.
    """

    def __init__(self, config: TransformerConfig, first: bool) -> None:
        super().__init__(config)
        if config.dim % config.heads:
            raise UsageError(
                f"The values of sas and sas-p are the tokens themselves, so heads={config.heads} "
                f"must divide dim={config.dim}. Change one of them."
            )
        outputs = (self.heads + self.key_heads) * self.width
        self.qk = matrix(config, config.dim, outputs, False, qkv=True)
        nn.init.zeros_(self.qk.weight[: self.heads * self.width])
        self.alpha = nn.Parameter(torch.ones(config.heads))
        self.beta = nn.Parameter(torch.ones(config.heads))
        self.gamma = nn.Parameter(torch.ones(config.heads))
        self.value = NearIdentity(config.dim) if first else nn.Identity()

    def forward(self, x: Tensor, scope: Scope, gain: Tensor) -> Tensor:
        """The result times `gain`, which is folded into α, β and γ to save a pass."""
        q, k = self.split(self.qk(x), self.heads, self.key_heads)
        values = self.value(x)
        q, k, v = self.prepared(q, k, values.unflatten(-1, (self.heads, -1)), scope)
        call = scope.call
        attended = _attend(q, k, v, call.attn_mask, call.is_causal)
        biased = call.attn_mask is not None and call.attn_mask.is_floating_point()
        if biased or (call.mask is not None and call.mask.ndim == 3):
            centre = _attend(torch.zeros_like(q), k, v, call.attn_mask, call.is_causal)
        else:
            centre = _masked_mean(values if scope.cache is None else _merge(v), call)
        gains = torch.stack([self.alpha, self.beta, self.gamma])
        gain = gain[..., None, :] if gain.ndim else gain
        alpha, beta, gamma = (gain * gains.repeat_interleave(v.shape[-1], 1)).unbind(-2)
        return (beta * attended + alpha * values).add_(-gamma * centre)


class NearIdentity(nn.Module):
    """The first layer's value matrix, aI + b·ΔW."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.a = nn.Parameter(torch.ones(()))
        self.b = nn.Parameter(torch.ones(()))
        self.delta = Linear(dim, dim, bias=False)
        nn.init.zeros_(self.delta.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.a * x + self.b * self.delta(x)


def _masked_mean(v: Tensor, call: CallInputs) -> Tensor:
    """C·X without the matrix: the mean of the values (batch, keys, dim) that each query sees."""
    if call.mask is None:
        if not call.is_causal:
            return v.sum(1, keepdim=True) / v.shape[1]  # mean's gradient would take a pass
        return v.cumsum(1) / torch.arange(1, v.shape[1] + 1, device=v.device)[:, None]
    keep = call.mask[..., None]
    if call.is_causal:
        total, count, alone = (v * keep).cumsum(1), keep.cumsum(1), v
    else:
        total, count = (v * keep).sum(1, keepdim=True), keep.sum(1, keepdim=True)
        alone = v.mean(1, keepdim=True)
    return torch.where(count > 0, total / count.clamp(min=1), alone)


def _weights(q: Tensor, k: Tensor, call: CallInputs) -> Tensor:
    """(batch, heads, queries, keys): what `_attend` weighs the values by."""
    k, mask = k.repeat_interleave(q.shape[1] // k.shape[1], 1), call.attn_mask
    logits = (q @ k.mT).to(torch.promote_types(q.dtype, torch.float32)) * q.shape[-1] ** -0.5
    if mask is None and call.is_causal:
        mask = causal_mask(q.shape[2], q.device)
    if mask is not None:
        logits = logits + mask if mask.is_floating_point() else logits.where(mask, -torch.inf)
    return logits.softmax(-1)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    """From (batch, heads, tokens, width) to (batch, tokens, heads·width).

    There is no dropout in the kernel: it could not repeat its mask at each evaluation.
    """
    heads, dtype = q.shape[1], q.dtype
    alike = not causal and (mask is None or mask.shape[1] == 1) and k.shape[1] == v.shape[1]
    if alike and k.shape[1] < heads and not internals.exporting() and q.shape[2] == 1:
        # A group's heads pass as the queries of one, so that a cache is not copied for each.
        q = q.unflatten(1, (k.shape[1], -1))[:, :, :, 0]
        grouped = _attend(q, k, v, mask, False).unflatten(2, (k.shape[1], -1))
        return grouped.transpose(1, 2).flatten(1)[:, None]
    k, v = [
        p if p.shape[1] == heads else p.repeat_interleave(heads // p.shape[1], 1) for p in (k, v)
    ]
    if short_attention.suits(q, k.shape[2], mask):
        return _merge(short_attention.attend(q, k, v, mask, causal))
    widened = q.is_cpu and dtype in (torch.bfloat16, torch.float16)  # where half is far slower
    if widened:
        q, k, v = q.float(), k.float(), v.float()
    if mask is not None and mask.is_floating_point():
        mask = mask.to(q.dtype)
    with (
        torch.autocast("cpu", enabled=False) if widened else nullcontext(),
        sdpa_kernel(SDPBackend.MATH) if internals.transforming() else nullcontext(),
    ):
        result = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal and mask is None)
    return _merge(result.to(dtype) if widened else result)


def _merge(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)
