"""Binding one block for a solve: its noise, its context's keys and its weights in low precision."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from odeformer import internals
from odeformer.errors import UsageError
from odeformer.integrate.field import BoundField, Precision
from odeformer.integrate.noise import Noise, seeded_state
from odeformer.transformer.blocks import Block
from odeformer.transformer.custom import CustomBlock
from odeformer.transformer.layers import Linear
from odeformer.transformer.scope import Scope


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
    known = kind is nn.Identity or kind.__module__.startswith("odeformer.transformer.")
    return known and kind is not CustomBlock and not internals.has_hooks(module)


def built_in(block: nn.Module) -> bool:
    """Whether it holds no hook, adapter or other code of the user's."""
    return all([_ours(part) for part in block.modules()])  # noqa: C419, for torch.compile


def draw_noise(
    block: nn.Module, x: Tensor, dtype: torch.dtype, dropout: float, plain: bool, releases: bool
) -> Noise | None:
    """None if the block draws nothing. `plain` says that it is built in."""
    inner, shape, device = inner_block(block), x.shape, x.device
    active = [] if plain else [part for part in block.modules() if part.training]
    if torch.compiler.is_compiling():  # reading a generator breaks the graph, so only if need be
        active = [part for part in active if isinstance(part, nn.Dropout) and part.p]
        releases = False
    if not dropout and not active:
        return None

    def draw_masks() -> dict[str, Tensor]:
        sites = inner.dropout_sites if dropout else ()
        return {
            site: F.dropout(torch.ones(shape, dtype=dtype, device=device), dropout)
            for site in sites
        }

    noise = Noise(device, draw_masks, releases and dropout > 0)
    noise.draws = bool(active)
    if active and isinstance(inner, CustomBlock) and not internals.transforming():
        noise.state = seeded_state(int(torch.randint(2**62, ())), device)
    return noise


def bind_block(
    block: nn.Module,
    scope: Scope,
    x: Tensor,
    dtype: torch.dtype,
    noise: Noise | None,
    plain: bool,
    keeps_keys: bool,
) -> BoundField:
    """`keeps_keys`: whether to project the context once for all evaluations, and keep that."""
    weights, precision = internals.named_weights(block), Precision(x.device)
    scope, cross = replace(scope, dropout=noise.masks if noise else {}), inner_block(block).cross
    if plain and keeps_keys and cross is not None:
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
        noise=noise,
    )
    # A whole compiled graph shares its casts anyway, and a user's code casts for itself.
    casts_once = plain and not torch.compiler.is_compiling() and not internals.transforming()
    if precision.enabled and dtype == torch.float32 and casts_once:
        field.function = _lowered
        field.args = scope, block, _cast(block, weights, precision.dtype)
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
