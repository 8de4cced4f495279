"""Binding one block for a solve: its noise, its context's keys and its weights in low precision."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from odeformer import internals
from odeformer.errors import UsageError
from odeformer.integrate.field import BoundField, Precision
from odeformer.integrate.noise import DropoutMasks, Noise
from odeformer.transformer.blocks import Block
from odeformer.transformer.custom import CustomBlock
from odeformer.transformer.layers import Linear
from odeformer.transformer.scope import CallInputs, Scope, select_rows


def inner_block(module: nn.Module) -> Block:
    """The block itself, which a user may have wrapped."""
    if isinstance(module, Block):
        return module
    for part in module.modules():
        if isinstance(part, Block):
            return part
    raise UsageError(
        f"A {type(module).__name__} has replaced a block. Wrap the block in it, or pass it to "
        "ODETransformer as block=."
    )


class Randomness:
    """What one weight set draws. It holds for a whole solve."""

    def __init__(self, dropout: DropoutMasks) -> None:
        self.dropout = dropout
        self.noise: Noise | None = None  # for code of the user's


def bind_blocks(
    blocks: Sequence[nn.Module], call: CallInputs, x: Tensor, dtype: torch.dtype, drawn: Randomness
) -> BoundField:
    """The field of the first block. It is built in if none of them holds code of the user's."""
    block = blocks[0]
    built_in = all([_built_in(part) for each in blocks for part in each.modules()])  # noqa: C419
    scope = Scope(call, drawn.dropout.masks)
    inputs = [*internals.named_weights(block).values(), *scope.tensors()]
    if not built_in:
        inputs += block.buffers()
        drawn.noise = drawn.noise or _noise_of(block, x.device)
    return BoundField(
        function=block,
        args=(scope,),
        select=select_rows,
        inputs=inputs,
        module=block,
        dtype=dtype,
        precision=Precision(x.device),
        built_in=built_in,
        dropout=drawn.dropout,
        noise=drawn.noise,
    )


def _built_in(module: nn.Module) -> bool:
    kind = type(module)
    known = kind is nn.Identity or kind.__module__.startswith("odeformer.transformer.")
    return known and kind is not CustomBlock and not internals.has_hooks(module)


def _noise_of(block: nn.Module, device: torch.device) -> Noise | None:
    training = [part for part in block.modules() if part.training]
    if torch.compiler.is_compiling():  # reading a generator breaks the graph, so only if need be
        training = [part for part in training if isinstance(part, nn.Dropout) and part.p]
    return Noise(device) if training and device.type != "meta" else None


def with_constants(field: BoundField, x: Tensor, keeps_keys: bool) -> BoundField:
    """A built-in block's field, which does once what is the same in every evaluation.

    `keeps_keys` says whether that includes projecting the context.
    """
    block, (scope,) = field.module, field.args
    assert isinstance(block, Block)
    weights = internals.named_weights(block)
    if keeps_keys and block.cross is not None:
        k, v = block.cross.keys(scope.call.context)  # their gradients are summed in x's type
        scope = replace(scope, context_keys=(k.to(x.dtype), v.to(x.dtype)))
        spent = ("cross.kv.", "cross.k_norm.")
        weights = {name: weight for name, weight in weights.items() if not name.startswith(spent)}
        field.args, field.inputs = (scope,), [*weights.values(), *scope.tensors()]
    # A whole compiled graph shares its casts anyway.
    eager = not torch.compiler.is_compiling() and not internals.transforming()
    if field.precision.enabled and field.dtype == torch.float32 and eager:
        field.function = _lowered
        field.args = scope, block, _cast(block, weights, field.precision.dtype)
    return field


def call_with(block: nn.Module, weights: dict[str, Tensor], *args: Any) -> Tensor:
    """A built-in block on other weights. `functional_call` would disturb other threads."""
    if torch.compiler.is_compiling():
        return torch.func.functional_call(block, weights, args, tie_weights=False)
    return internals.copy_with_weights(block, weights)(*args)


def _cast(block: nn.Module, weights: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Any]:
    """Each of our matrices with its copy in low precision."""
    names = [f"{name}.weight" for name, part in block.named_modules() if type(part) is Linear]
    return {n: (weights[n], weights[n].detach().to(dtype)) for n in names if n in weights}


def _lowered(t: Tensor, x: Tensor, scope: Scope, block: nn.Module, casts: dict[str, Any]) -> Tensor:
    weights = {name: _Lowered.apply(*pair) for name, pair in casts.items()}
    return call_with(block, weights, t, x, scope)


class _Lowered(torch.autograd.Function):
    """A cast that is already done. Each use has its own, so gradients are summed in float32."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, low: Tensor) -> Tensor:
        return low.view_as(low)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.float(), None
