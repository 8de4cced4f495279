"""The MLP's activations, by name."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from odeformer import internals


def relu2(x: Tensor, overwrite: bool = False) -> Tensor:
    """With `overwrite` it may use x's memory, which nothing else may then read."""
    if internals.traced():
        return F.relu(x).square()
    return _SquaredReLU.apply(x, overwrite and not internals.intercepted())


class _SquaredReLU(torch.autograd.Function):
    """On the block's widest tensors: it keeps only its result, as the next matrix does anyway."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, overwrite: bool) -> Tensor:
        result = F.relu(x.detach(), inplace=overwrite).square_()
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (result,) = ctx.saved_tensors
        if torch.is_grad_enabled():  # for a second derivative, which the root lacks at 0
            return 2 * grad * torch.where(result > 0, result, 1).sqrt() * (result > 0), None
        inverse = result.rsqrt()  # on a CPU, sqrt is several times slower at 0
        out = inverse if internals.is_plain_float32(grad) and not internals.traced() else None
        return torch.addcdiv(grad.new_zeros(()), grad, inverse, value=2, out=out), None


def _swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value


GATED = ("swiglu",)  # these read twice as many numbers as they give
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "relu": F.relu,
    "relu2": relu2,
    "swiglu": _swiglu,
}
