"""x·Wᵀ + b, where torch's own `linear` is slow or keeps too much."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from odeformer import internals

# On AMD's processors MKL is slow on the few rows of generation, and gains little from threads.
# oneDNN, which torch also ships, takes a half to three quarters of its time there.
_CPU: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
_MKL_ON_AMD = torch.backends.mkl.is_available() and "AMD" in _CPU.get("cpu_name", "")
_FEWEST_WEIGHTS = 2**18
_MOST_ROWS = 32


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _MKL_ON_AMD and not torch.compiler.is_compiling() and _suits_onednn(x, weight):
        return internals.onednn_linear(x, weight.contiguous(), bias)
    return F.linear(x, weight, bias)


class Linear(nn.Linear):
    """torch's layer, through `linear`."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        torch.is_inference_mode_enabled()
        and weight.numel() >= _FEWEST_WEIGHTS
        and 0 < x.numel() <= _MOST_ROWS * weight.shape[1]
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
        and not internals.intercepted()
    )


def frozen_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For a weight that may be narrower than x, as a frozen one often is."""
    if weight.dtype == x.dtype or torch.is_autocast_enabled(x.device.type):
        return linear(x, weight, bias)
    if internals.intercepted() or weight.requires_grad:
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
        return grad @ ctx.saved_tensors[0].to(grad.dtype), None
