"""x·Wᵀ + b for the whole package, through the faster of the two kernels that torch ships.

torch sends float32 products to MKL. On AMD's processors that is slow on a few rows, and from Zen 5
on it runs at under half of oneDNN's rate on many rows too. The kernel follows from the processor
and the shapes, never from a timing or the grad mode, so that a resume or a reversal repeats its
bits.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from odeformer import internals

_CPU: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
_HAS_BOTH = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
_MKL_ON_AMD = _HAS_BOTH and "AMD" in _CPU.get("cpu_name", "")
ZEN_5 = _MKL_ON_AMD and _CPU.get("avx512_vp2intersect", False)  # no earlier Zen has that

_FEW_ROWS = 32
_LEAST_WORK = 2**21  # multiplications, from which oneDNN wins on many rows
# The weights in a matrix from which it wins on a few rows, wins in pieces, and gains from packing.
_FOR_FEW_ROWS, _FOR_PIECES, _FOR_PACKING = 2**18, 2**15, 2**14
_ROWS_FOR_PACKING = 256
_LEAST_PIECE = 128  # rows, of any but the first


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`."""
    return _linear(x, weight, bias, weight)


class Linear(nn.Linear):
    """torch's layer, through `linear`."""

    _packed: Tensor | None = None  # only in a copy that `packed` made

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        return _linear(x, weight, self.bias, weight if self._packed is None else self._packed)


def packed(module: nn.Module, x: Tensor) -> nn.Module:
    """The module, for several calls on inputs like x, during which its weights stay as they are.

    In each call, oneDNN would first store a weight column by column. This does that once.
    """
    if not ZEN_5 or not _may_use_onednn(x) or x.shape[:-1].numel() < _ROWS_FOR_PACKING:
        return module
    if all(weight.numel() < _FOR_PACKING for weight in module.parameters()):
        return module
    copy = internals.copy_with_weights(module, internals.named_weights(module))
    for layer in copy.modules():
        if isinstance(layer, Linear) and layer.weight.numel() >= _FOR_PACKING:
            layer._packed = _transposed(layer.weight.detach()).T
    return copy


def batched_product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b without a gradient, for stacks of matrices whose shapes recur."""
    if not ZEN_5 or not _may_use_onednn(a) or a[0].numel() * b.shape[2] < _LEAST_WORK:
        return a @ b
    return torch.stack([_product(x, y.T, None, [len(x)]) for x, y in zip(a, b, strict=True)])


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, same_weight: Tensor) -> Tensor:
    """`same_weight` is the one that oneDNN reads, which may be stored otherwise."""
    if not _MKL_ON_AMD or type(x) is not Tensor:
        return F.linear(x, weight, bias)
    if torch.compiler.is_compiling():
        return (_called_out if _worth_a_call_out(x, weight) else F.linear)(x, weight, bias)
    pieces = [] if torch.jit.is_tracing() or x.is_nested else _pieces(x.shape, weight.numel())
    if not pieces or not _may_use_onednn(x) or not _fits(x, weight, bias):
        return F.linear(x, weight, bias)
    if torch.is_grad_enabled():
        return _Linear.apply(x, weight, bias, same_weight.detach(), pieces)
    return _product(x, same_weight, bias, pieces)


def _may_use_onednn(x: Tensor) -> bool:
    """Its operator is private, and so unknown to torch's transforms, tracers and autocast."""
    return (
        not internals.intercepted()
        and internals.is_plain_float32(x)
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
    )


def _fits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whatever is unusual or wrong is left to torch."""
    if not internals.is_plain_float32(weight) or x.ndim < 2 or weight.shape[1:] != x.shape[-1:]:
        return False
    return bias is None or (internals.is_plain_float32(bias) and bias.shape == weight.shape[:1])


def _pieces(shape: torch.Size, weights: int) -> list[int]:
    """The rows of each product that oneDNN computes, for an input of that shape. MKL has the rest.

    oneDNN compiles and keeps 0.6 MB of code for each shape. So that batches of ever new lengths
    need only a few, a piece has a power of two of rows, or one and a half times that. The square
    grids of pictures and boards are few anyway, and stay whole.
    """
    rows = shape[:-1].numel()
    if rows <= _FEW_ROWS:
        return [rows] if rows and weights >= _FOR_FEW_ROWS else []
    if not ZEN_5 or rows * weights < _LEAST_WORK:
        return []
    if len(shape) == 3 and shape[0] % 8 == 0 and math.isqrt(shape[1]) ** 2 == shape[1]:
        return [rows]
    pieces: list[int] = []
    while not pieces or (rows >= _LEAST_PIECE and rows * weights >= _LEAST_WORK):
        lower_bits = rows.bit_length() - 2
        pieces.append(rows >> lower_bits << lower_bits)
        rows -= pieces[-1]
    is_whole = len(pieces) == 1 and not rows
    return pieces if is_whole or weights >= _FOR_PIECES else []


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, pieces: Sequence[int]) -> Tensor:
    if not weight.is_contiguous() and not weight.T.is_contiguous():
        weight = weight.contiguous()  # oneDNN would take its slowest kernel
    rows = x.shape[:-1].numel()
    if pieces[0] == rows:
        return internals.onednn_linear(x, weight, bias)
    *large, rest = x.reshape(rows, -1).split_with_sizes([*pieces, rows - sum(pieces)])
    parts = [internals.onednn_linear(part, weight, bias) for part in large]
    return torch.cat([*parts, F.linear(rest, weight, bias)]).view(*x.shape[:-1], -1)


def _summed_over_rows(a: Tensor, b: Tensor, pieces: Sequence[int]) -> Tensor:
    """aᵀ·b."""
    if a.shape[1] > b.shape[1]:  # the first is copied
        return _summed_over_rows(b, a, pieces).T
    if pieces[0] == a.shape[0]:
        return internals.onednn_linear(_transposed(a), b.T, None)
    sizes = [*pieces, a.shape[0] - sum(pieces)]
    *large, (a_rest, b_rest) = zip(
        a.split_with_sizes(sizes), b.split_with_sizes(sizes), strict=True
    )
    parts = (internals.onednn_linear(_transposed(x), y.T, None) for x, y in large)
    total = reduce(Tensor.add_, parts)
    return total.addmm_(a_rest.T, b_rest) if sizes[-1] else total


def _transposed(matrix: Tensor) -> Tensor:
    return matrix[None].mT.contiguous()[0]  # with only two axes, one thread would do all the work


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, same_weight: Tensor, pieces: Any
    ) -> Tensor:
        for_x, for_weight, *_ = ctx.needs_input_grad
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
        ctx.pieces = pieces
        # A view could not be changed in place afterwards.
        return _product(x, same_weight, bias, pieces).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), grad = ctx.saved_tensors, grad.contiguous()
        rows = grad.reshape(-1, grad.shape[-1])
        fast = rows.shape[0] > _FEW_ROWS and not torch.is_grad_enabled() and _may_use_onednn(grad)
        grad_x = grad_weight = None
        if weight is not None:
            grad_x = _product(grad, weight.T, None, ctx.pieces) if fast else grad @ weight
        if x is not None:
            x = x.contiguous().view(rows.shape[0], -1)
            grad_weight = _summed_over_rows(rows, x, ctx.pieces) if fast else rows.T @ x
        return grad_x, grad_weight, rows.sum(0) if ctx.needs_input_grad[2] else None, None, None


def _worth_a_call_out(x: Tensor, weight: Tensor) -> bool:
    """From a compiled graph, which would use MKL. It asks nothing of sizes that may vary."""
    if not ZEN_5 or not internals.only_compiling() or torch.is_autocast_enabled("cpu"):
        return False
    if type(weight) not in (Tensor, nn.Parameter):
        return False
    is_large = x.ndim > 1 and x.shape[-2] > 1 and weight.numel() >= _FOR_PIECES
    return is_large and x.is_cpu and x.dtype == weight.dtype == torch.float32


@torch.library.custom_op("odeformer::linear", mutates_args=())
def _called_out(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return linear(x, weight, bias)


_called_out.register_fake(lambda x, weight, bias: x.new_empty(*x.shape[:-1], weight.shape[0]))


def _keep_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight), rows = ctx.saved_tensors, grad.flatten(0, -2)
    grad_bias = rows.sum(0) if ctx.needs_input_grad[2:] == (True,) else None
    return _called_out(grad, weight.T, None), _weight_gradient(grad, x), grad_bias


@torch.library.custom_op("odeformer::weight_gradient", mutates_args=())
def _weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    pieces = _pieces(x.shape, grad.shape[-1] * x.shape[-1]) if _may_use_onednn(x) else []
    grad, x = grad.contiguous().flatten(0, -2), x.contiguous().flatten(0, -2)
    return _summed_over_rows(grad, x, pieces).contiguous() if pieces else grad.T @ x


_weight_gradient.register_fake(lambda grad, x: x.new_empty(grad.shape[-1], x.shape[-1]))
_called_out.register_autograd(_gradients, setup_context=_keep_inputs)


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
