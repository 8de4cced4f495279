"""x·Wᵀ + b, through the faster of torch's two CPU libraries.

torch multiplies float32 matrices with MKL, which leaves AVX-512 unused on AMD processors. oneDNN,
which torch also ships, uses it. `torch.backends.mkldnn.enabled = False` turns this off.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from odeformer import internals

_FEWEST_PRODUCTS = 2**22  # below this, the call costs more than it saves
_FEWEST_WEIGHTS = 2**18  # from here on it also wins for the few rows of generation


def _mkl_is_slow() -> bool:
    cpu: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    amd = "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_f", False)
    return amd and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


_PREFER_ONEDNN = _mkl_is_slow()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _PREFER_ONEDNN and not torch.compiler.is_compiling() and _suits_onednn(x, weight):
        if torch.is_inference_mode_enabled():
            return internals.onednn_linear(x, weight.contiguous(), bias)
        return _OneDNN.apply(x, weight, bias)
    return F.linear(x, weight, bias)


def frozen_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For a weight without a gradient, which may be narrower than x."""
    if weight.dtype == x.dtype or torch.is_autocast_enabled(x.device.type):
        return linear(x, weight, bias)
    if internals.intercepted():
        return F.linear(x, weight.to(x.dtype), bias)
    result = _Widened.apply(x, weight)
    return result if bias is None else result + bias


class _Widened(torch.autograd.Function):
    """Autograd would keep the wide copy of the weight, and one for each evaluation."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return linear(x, weight.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        wide = ctx.saved_tensors[0].to(grad.dtype).T
        fast = _PREFER_ONEDNN and _suits_onednn(grad, wide)
        return _product(grad.contiguous(), wide) if fast else F.linear(grad, wide), None


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    large = weight.numel() >= _FEWEST_WEIGHTS and torch.is_inference_mode_enabled()
    return (
        (x.numel() * weight.shape[0] >= _FEWEST_PRODUCTS or (large and x.numel() > 0))
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
        and not internals.intercepted()
    )


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if torch.is_grad_enabled():  # for a second derivative
        return F.linear(x, weight, bias)
    return internals.onednn_linear(x, weight, bias)


class _OneDNN(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight.contiguous(), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows, inputs = grad.flatten(0, -2).contiguous(), x.flatten(0, -2).contiguous()
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_x = _product(rows, weight.contiguous().T).view(x.shape)
        if ctx.needs_input_grad[1]:  # the first factor is copied, so it should be the narrower
            narrow = rows.shape[1] <= inputs.shape[1]
            grad_weight = _product(rows.T, inputs.T) if narrow else _product(inputs.T, rows.T).T
        return grad_x, grad_weight, rows.sum(0) if ctx.needs_input_grad[2] else None
