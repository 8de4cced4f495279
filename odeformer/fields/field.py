"""The transformer's field f(t, X): weight sets laid out along t, bound for one solve."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from odeformer.fields.blocks import Block
from odeformer.fields.compiling import Evaluate, compiled, evaluate
from odeformer.fields.custom import CustomBlock
from odeformer.fields.scope import Scope
from odeformer.integrate.field import Function, PiecewiseField, Precision


def with_noise(scope: Scope, block: Block, x: Tensor, dropout: float) -> Scope:
    """Draw the block's dropout masks. They hold for a whole solve, so that f is a function."""
    if dropout:
        ones = torch.ones_like(x, memory_format=torch.contiguous_format)
        masks = tuple([F.dropout(ones, dropout) for _ in range(block.dropout_sites)])
        scope = replace(scope, dropout=masks)
    return replace(scope, seed=block.draw_seed()) if isinstance(block, CustomBlock) else scope


class Field(PiecewiseField):
    """One weight set after another, each for an equal share of the depth.

    Attributes:
        compiling: The options with which to compile the block, or None to leave it eager.
    """

    compiling: Mapping[str, Any] | None = None

    def __init__(self, blocks: nn.ModuleList, depth: int, scope: Scope, dropout: float) -> None:
        super().__init__()
        self.blocks: Any = blocks
        self.depth = depth
        self.scope = scope
        self.dropout = dropout
        weight = next(blocks.parameters(), None)
        self.dtype = None if weight is None else weight.dtype
        self.precision = Precision(torch.device("cpu") if weight is None else weight.device)
        self.breaks = tuple([depth * n / len(blocks) for n in range(1, len(blocks))])
        if scope.keep is not None:
            newest = scope.cache is not None and scope.cache.length
            self.real = scope.keep[:, -1:, None] if newest else scope.keep[..., None]
        self._scopes: dict[int, Scope] = {}

    def forward(self, t: Tensor | float, x: Tensor) -> Tensor:
        t = torch.as_tensor(t, dtype=torch.promote_types(x.dtype, torch.float32), device=x.device)
        # The margin gives a boundary to the later set even after rounding to float32.
        inside = float(t.detach()) + 1e-6 * self.depth if self.breaks else 0.0
        with self.precision.restore():
            return self.piece(inside, x)[0](t, x).to(x.dtype)

    def parameters(self, recurse: bool = True) -> Iterator[Any]:
        """With the context, which `odeint_adjoint` would otherwise leave without a gradient."""
        yield from super().parameters(recurse)
        if self.scope.context is not None and self.scope.context.requires_grad:
            yield self.scope.context

    def piece(self, t: float, x: Tensor) -> tuple[Function, Sequence[Tensor]]:
        index = min(max(math.floor(t * len(self.blocks) / self.depth), 0), len(self.blocks) - 1)
        block, scope = self.blocks[index], self._scope(index, x)
        tensors: list[Tensor] = list(block.parameters())
        if block.cross is not None:  # the context's keys do not depend on t: project them once
            known = {} if scope.cache is None else scope.cache.contexts
            if index not in known:
                with self.precision.restore():
                    keys = block.cross.keys(scope.context)
                # Widened, so that their gradients are summed in the state's precision.
                known[index] = keys[0].to(x.dtype), keys[1].to(x.dtype)
            scope = replace(scope, context_keys=known[index])
            tensors = [p for name, p in block.named_parameters() if "cross.kv." not in name]
            tensors.extend(known[index])
        elif scope.context is not None:
            tensors.append(scope.context)
        call = self._caller()
        return lambda t, x: call(block, None, t, x.to(self.dtype), scope), tensors

    def _caller(self) -> Evaluate:
        # A growing cache would need a new graph for each slot.
        if self.compiling is None or self.scope.cache is not None or torch.compiler.is_compiling():
            return evaluate
        return compiled(self.compiling)

    def _scope(self, index: int, x: Tensor) -> Scope:
        if index not in self._scopes:
            x = x.detach().to(self.dtype)
            self._scopes[index] = with_noise(self.scope, self.blocks[index], x, self.dropout)
        return self._scopes[index]


class SmoothField(Field):
    """Weights that blend the sets, under a bell curve around the middle of each set's share."""

    def __init__(self, blocks: nn.ModuleList, depth: int, scope: Scope, dropout: float) -> None:
        super().__init__(blocks, depth, scope, dropout)
        self.breaks = ()

    def piece(self, t: float, x: Tensor) -> tuple[Function, Sequence[Tensor]]:
        template, scope = self.blocks[0], self._scope(0, x)
        shapes = {name: weight.shape for name, weight in template.named_parameters()}
        sets = torch.stack(  # (sets, weights)
            [torch.cat([p.flatten() for p in block.parameters()]) for block in self.blocks]
        )
        middles = torch.arange(len(sets), device=x.device) + 0.5
        call = self._caller()

        def blended(t: Tensor, x: Tensor) -> Tensor:
            distance = t * (len(sets) / self.depth) - middles.to(t.dtype)
            shares = (-2 * distance.square()).softmax(0).to(sets.dtype)
            blend = (shares[:, None] * sets).sum(0).split([s.numel() for s in shapes.values()])
            weights = {name: w.view(shapes[name]) for name, w in zip(shapes, blend, strict=True)}
            return call(template, weights, t, x.to(self.dtype), scope)

        return blended, [sets] if scope.context is None else [sets, scope.context]


BASES: dict[str, type[Field]] = {"piecewise": Field, "smooth": SmoothField}
