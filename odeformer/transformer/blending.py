"""Running one block on a blend of all the sets' weights, under a bell curve round each set."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from odeformer import internals
from odeformer.errors import UsageError
from odeformer.integrate.field import BoundField
from odeformer.transformer.binding import call_with
from odeformer.transformer.scope import Scope

_SWAPPING = threading.RLock()  # a user's block has its weights swapped in place for a call


def blended(field: BoundField, blocks: Sequence[nn.Module], depth: float) -> BoundField:
    """The first block's field, on the blend."""
    with nullcontext() if field.built_in or torch.compiler.is_compiling() else _SWAPPING:
        if not field.built_in:
            _check_alike(blocks)
        weights = [internals.named_weights(block) for block in blocks]
    sets = torch.stack([torch.cat([w.flatten() for w in each.values()]) for each in weights])
    shapes = {name: weight.shape for name, weight in weights[0].items()}
    (scope,) = field.args
    args = scope, blocks[0], sets, shapes, depth, field.built_in
    return replace(field, function=_blended, args=args, inputs=[sets, *scope.tensors()])


def _blended(
    t: Tensor,
    x: Tensor,
    scope: Scope,
    block: nn.Module,
    sets: Tensor,  # (sets, weights)
    shapes: dict[str, torch.Size],
    depth: float,
    built_in: bool,
) -> Tensor:
    if t.numel() > 1:  # each sample has its own blend
        rest = block, sets, shapes, depth, built_in
        rows = [partial(_row, n) for n in range(len(t))]
        return torch.cat([_blended(row(t), row(x), scope.for_rows(row), *rest) for row in rows])
    middles = torch.arange(len(sets), device=t.device, dtype=t.dtype) + 0.5
    shares = (
        (-2 * (t.clamp(max=depth) * (len(sets) / depth) - middles).square())
        .softmax(0)
        .to(sets.dtype)
    )
    blend = (shares[:, None] * sets).sum(0).split([shape.numel() for shape in shapes.values()])
    weights = {name: part.view(shapes[name]) for name, part in zip(shapes, blend, strict=True)}
    if built_in or torch.compiler.is_compiling():
        return call_with(block, weights, t, x, scope)
    with _SWAPPING, _refusing_recomputation(block):
        return torch.func.functional_call(block, weights, (t, x, scope))


def _row(n: int, tensor: Tensor) -> Tensor:
    return tensor if tensor.shape[:1] in ((), (1,)) else tensor[n : n + 1]


@contextmanager
def _refusing_recomputation(block: nn.Module) -> Iterator[None]:
    """A part that runs again in the backward pass would find the first set's own weights."""
    outside = internals.recomputation_marks()

    def check(*_: object) -> None:
        if internals.recomputation_marks() != outside:
            raise UsageError(
                "Under basis='smooth' a block cannot use torch's checkpoint, which would recompute "
                "it without the blended weights. Use Solver(gradient='checkpoint') instead."
            )

    with ExitStack() as hooks:
        for part in block.modules() if torch.is_grad_enabled() else ():
            hooks.enter_context(part.register_forward_pre_hook(check))
        yield


def _check_alike(blocks: Sequence[nn.Module]) -> None:
    """Only the first set's code runs, on the blended weights."""

    def parts(block: nn.Module) -> list[object]:
        return [(name, type(part).__name__) for name, part in block.named_modules()]

    def weights(block: nn.Module) -> list[object]:
        return [(name, weight.shape) for name, weight in internals.named_weights(block).items()]

    for block in blocks[1:]:
        alike = parts(block) == parts(blocks[0]) and weights(block) == weights(blocks[0])
        pairs = zip(blocks[0].modules(), block.modules(), strict=False)
        if not alike or any(internals.has_hooks(b) > internals.has_hooks(a) for a, b in pairs):
            raise UsageError(
                "basis='smooth' runs the first block on a blend of all the sets' weights, so a "
                "hook, wrapper or adapter on only some sets would be lost. Put it on every set, "
                "or use basis='piecewise'."
            )
