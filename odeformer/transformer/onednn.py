"""Matrix products through oneDNN, and the rule for when they are faster than torch's own.

torch sends float32 products to MKL. On AMD's processors that is slow on a few rows, and from Zen 5
on it runs at under half of oneDNN's rate on many rows too. The rule reads the processor and the
shapes, never a timing or the grad mode, so that a resume or a reversal repeats its bits.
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
MKL_ON_AMD = _HAS_BOTH and "AMD" in _CPU.get("cpu_name", "")
ZEN_5 = MKL_ON_AMD and _CPU.get("avx512_vp2intersect", False)  # no earlier Zen has that

_FEW_ROWS = 32
_LEAST_PIECE = 128  # rows, of any but the first
LEAST_WORK = 2**21  # multiplications, from which oneDNN wins on many rows
_FOR_FEW_ROWS = 2**18  # weights in a matrix, from which it wins on a few rows
_FOR_PIECES = 2**15  # and from which it wins even in several pieces


def pieces_for(x: Tensor, weight: Tensor, bias: Tensor | None) -> list[int]:
    """The rows of x in each product that oneDNN computes. Empty if torch's own should serve."""
    if not MKL_ON_AMD or type(x) is not Tensor or x.is_nested or torch.jit.is_tracing():
        return []
    pieces = row_pieces(x.shape, weight.numel())
    return pieces if pieces and may_take(x) and _fits(x, weight, bias) else []


def may_take(x: Tensor) -> bool:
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
    if bias is None:
        return True
    return (
        internals.is_plain_float32(bias) and bias.shape == weight.shape[:1] and bias.is_contiguous()
    )


def row_pieces(shape: torch.Size, weights: int) -> list[int]:
    """The rows of each product that oneDNN computes, for an input of that shape. MKL has the rest.

    oneDNN compiles and keeps 0.6 MB of code for each shape. So that batches of ever new lengths
    need only a few, a piece has a power of two of rows, or one and a half times that. The square
    grids of pictures and boards are few anyway, and stay whole.
    """
    rows = shape[:-1].numel()
    if rows <= _FEW_ROWS:
        return [rows] if rows and weights >= _FOR_FEW_ROWS else []
    if not ZEN_5 or rows * weights < LEAST_WORK:
        return []
    if len(shape) == 3 and shape[0] % 8 == 0 and math.isqrt(shape[1]) ** 2 == shape[1]:
        return [rows]
    pieces: list[int] = []
    while not pieces or (rows >= _LEAST_PIECE and rows * weights >= LEAST_WORK):
        lower_bits = rows.bit_length() - 2
        pieces.append(rows >> lower_bits << lower_bits)
        rows -= pieces[-1]
    is_whole = len(pieces) == 1 and not rows
    return pieces if is_whole or weights >= _FOR_PIECES else []


def product(x: Tensor, weight: Tensor, bias: Tensor | None, pieces: Sequence[int]) -> Tensor:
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
        return transposed(_summed_over_rows(b, a, pieces))
    if pieces[0] == a.shape[0]:
        return internals.onednn_linear(transposed(a), b.T, None)
    sizes = [*pieces, a.shape[0] - sum(pieces)]
    *large, (a_rest, b_rest) = zip(
        a.split_with_sizes(sizes), b.split_with_sizes(sizes), strict=True
    )
    parts = (internals.onednn_linear(transposed(x), y.T, None) for x, y in large)
    total = reduce(Tensor.add_, parts)
    return total.addmm_(a_rest.T, b_rest) if sizes[-1] else total


def transposed(matrix: Tensor) -> Tensor:
    return matrix[None].mT.contiguous()[0]  # with only two axes, one thread would do all the work


class Product(torch.autograd.Function):
    """oneDNN reads `same_weight`, which may be stored in another order than `weight`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, same_weight: Tensor, pieces: Any
    ) -> Tensor:
        for_x, for_weight, *_ = ctx.needs_input_grad
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
        ctx.pieces = pieces
        # A view could not be changed in place afterwards.
        return product(x, same_weight, bias, pieces).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), grad = ctx.saved_tensors, grad.contiguous()
        rows = grad.reshape(-1, grad.shape[-1])
        fast = rows.shape[0] > _FEW_ROWS and not torch.is_grad_enabled() and may_take(grad)
        grad_x = grad_weight = None
        if weight is not None:
            grad_x = product(grad, weight.T, None, ctx.pieces) if fast else grad @ weight
        if x is not None:
            x = x.contiguous().view(rows.shape[0], -1)
            grad_weight = _summed_over_rows(rows, x, ctx.pieces) if fast else rows.T @ x
        return grad_x, grad_weight, rows.sum(0) if ctx.needs_input_grad[2] else None, None, None


def worth_a_call_out(x: Tensor, weight: Tensor) -> bool:
    """From a compiled graph, which would use MKL. It asks nothing of sizes that may vary."""
    if not ZEN_5 or not internals.only_compiling() or torch.is_autocast_enabled("cpu"):
        return False
    if type(x) is not Tensor or type(weight) not in (Tensor, nn.Parameter):
        return False
    is_large = x.ndim > 1 and x.shape[-2] > 1 and weight.numel() >= _FOR_PIECES
    return is_large and x.is_cpu and x.dtype == weight.dtype == torch.float32


@torch.library.custom_op("odeformer::linear", mutates_args=())
def called_out(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    pieces = pieces_for(x, weight, bias)
    return product(x, weight, bias, pieces) if pieces else F.linear(x, weight, bias)


called_out.register_fake(lambda x, weight, bias: x.new_empty(*x.shape[:-1], weight.shape[0]))


def _keep_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight), rows = ctx.saved_tensors, grad.flatten(0, -2)
    grad_bias = rows.sum(0) if ctx.needs_input_grad[2:] == (True,) else None
    return called_out(grad, weight.T, None), _weight_gradient(grad, x), grad_bias


@torch.library.custom_op("odeformer::weight_gradient", mutates_args=())
def _weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    pieces = row_pieces(x.shape, grad.shape[-1] * x.shape[-1]) if may_take(x) else []
    grad, x = grad.contiguous().flatten(0, -2), x.contiguous().flatten(0, -2)
    return _summed_over_rows(grad, x, pieces) if pieces else grad.T @ x


_weight_gradient.register_fake(lambda grad, x: x.new_empty(grad.shape[-1], x.shape[-1]))
called_out.register_autograd(_gradients, setup_context=_keep_inputs)
