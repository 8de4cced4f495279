"""Binding one block for a solve: its noise, its context's keys and its weights in low precision."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from odeformer import internals
from odeformer.errors import UsageError
from odeformer.fields.blocks import Block
from odeformer.fields.custom import CustomBlock
from odeformer.fields.layers import Linear
from odeformer.fields.scope import Scope
from odeformer.integrate.field import BoundField, Precision, SameDraws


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


def _ours(module: nn.Module) -> bool:
    kind = type(module)
    known = kind is nn.Identity or kind.__module__.startswith("odeformer.fields.")
    return known and kind is not CustomBlock and not internals.has_hooks(module)


def built_in(block: nn.Module) -> bool:
    """Whether it holds no hook, adapter or other code of the user's."""
    return all([_ours(part) for part in block.modules()])  # noqa: C419, for torch.compile


@dataclass(frozen=True)
class Noise:
    """What a block draws at random. It holds for a whole solve, so that f is a function."""

    masks: dict[str, Tensor]
    draws: SameDraws | None


def draw_noise(block: nn.Module, x: Tensor, dropout: float, plain: bool) -> Noise:
    inner, masks = inner_block(block), {}
    if dropout:
        ones = torch.ones_like(x, memory_format=torch.contiguous_format)
        masks = {site: F.dropout(ones, dropout) for site in inner.dropout_sites}
    active = [] if plain else [part for part in block.modules() if part.training]
    if torch.compiler.is_compiling():  # seeding breaks the graph, so only where it must be
        active = [part for part in active if isinstance(part, nn.Dropout) and part.p]
    if not active:
        return Noise(masks, None)
    seeded = isinstance(inner, CustomBlock) and not internals.transforming()
    return Noise(masks, SameDraws(x.device, int(torch.randint(2**62, ())) if seeded else None))


def bind_block(
    block: nn.Module,
    scope: Scope,
    x: Tensor,
    dtype: torch.dtype,
    noise: Noise,
    plain: bool,
) -> BoundField:
    weights, precision = internals.named_weights(block), Precision(x.device)
    scope, cross = replace(scope, dropout=noise.masks), inner_block(block).cross
    if plain and cross is not None:  # the context's keys do not depend on t: project them once
        k, v = cross.keys(scope.context)  # whose gradients are summed in the state's type
        scope = replace(scope, context_keys=(k.to(x.dtype), v.to(x.dtype)))
        spent = ("cross.kv.", "cross.k_norm.")
        weights = {name: weight for name, weight in weights.items() if not name.startswith(spent)}
    field = BoundField(
        function=block,
        args=(scope,),
        inputs=[*weights.values(), *scope.tensors(), *([] if plain else block.buffers())],
        module=block,
        dtype=dtype,
        precision=precision,
        built_in=plain,
        draws=noise.draws,
    )
    if precision.enabled and dtype == torch.float32 and not internals.transforming():
        field.function, field.args = (
            _lowered,
            (scope, block, _cast(block, weights, precision.dtype)),
        )
    return field


def _cast(block: nn.Module, weights: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Any]:
    """Each of our matrices with its copy in low precision. A user's code casts for itself."""
    if torch.compiler.is_compiling() or getattr(block, "_is_replica", False):
        return {}  # a whole graph shares its casts anyway
    names = [
        f"{prefix}.{name}.weight"
        for prefix, parent in block.named_modules()
        if type(parent).__module__.startswith("odeformer.fields.")
        for name, part in parent.named_children()
        if type(part) is Linear
    ]
    return {n: (weights[n], weights[n].detach().to(dtype)) for n in names if n in weights}


def _lowered(t: Tensor, x: Tensor, scope: Scope, block: nn.Module, casts: dict[str, Any]) -> Tensor:
    if not casts:
        return block(t, x, scope)
    weights = {name: _Lowered.apply(*pair) for name, pair in casts.items()}
    return torch.func.functional_call(block, weights, (t, x, scope), tie_weights=False)


class _Lowered(torch.autograd.Function):
    """A cast that is already done. Each use has its own, so gradients are summed in float32."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, low: Tensor) -> Tensor:
        return low.view_as(low)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.float(), None
