"""x·Wᵀ + b for the whole package, through the faster of the two kernels that torch ships."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from odeformer import internals
from odeformer.transformer import onednn

_ROWS_TO_PACK, _WEIGHTS_TO_PACK = 256, 2**14  # from which packing a matrix pays


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`."""
    return _linear(x, weight, bias, weight)


class Linear(nn.Linear):
    """torch's layer, through `linear`."""

    _packed: Tensor | None = None  # only in a copy that `packed` made

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        return _linear(x, weight, self.bias, weight if self._packed is None else self._packed)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, same_weight: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        calls_out = onednn.worth_a_call_out(x, weight)
        return (onednn.called_out if calls_out else F.linear)(x, weight, bias)
    if not (pieces := onednn.pieces_for(x, weight, bias)):
        return F.linear(x, weight, bias)
    if torch.is_grad_enabled():
        return onednn.Product.apply(x, weight, bias, same_weight.detach(), pieces)
    return onednn.product(x, same_weight, bias, pieces)


def packed(module: nn.Module, x: Tensor) -> nn.Module:
    """The module, for several calls on inputs like x, during which its weights stay as they are.

    In each call, oneDNN would first store a weight column by column. This does that once.
    """
    if not onednn.ZEN_5 or not onednn.may_take(x) or x.shape[:-1].numel() < _ROWS_TO_PACK:
        return module
    names = [
        name
        for name, layer in module.named_modules()
        if isinstance(layer, Linear)
        and layer.weight.numel() >= _WEIGHTS_TO_PACK
        and onednn.row_pieces(x.shape, layer.weight.numel())
    ]
    if not names:
        return module
    copy = internals.copy_with_weights(module, internals.named_weights(module))
    for name in names:
        layer: Any = copy.get_submodule(name)
        layer._packed = onednn.transposed(layer.weight.detach()).T
    return copy


def batched_product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b without a gradient, for stacks of matrices whose shapes recur."""
    if not onednn.ZEN_5 or not onednn.may_take(a) or a[0].numel() * b.shape[2] < onednn.LEAST_WORK:
        return a @ b
    pairs = zip(a, b, strict=True)
    return torch.stack([onednn.product(x, y.T, None, [len(x)]) for x, y in pairs])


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
        return linear(grad, ctx.saved_tensors[0].to(grad.dtype).T), None
