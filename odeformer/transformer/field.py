"""The transformer's field f(t, X): weight sets laid out along t."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from odeformer import internals
from odeformer.errors import UsageError
from odeformer.integrate.field import BoundField, Compiler, FieldModule, Precision, Problem
from odeformer.integrate.gradients.node import sources
from odeformer.integrate.noise import DropoutMasks
from odeformer.integrate.sharding import gathered_view
from odeformer.transformer.binding import Randomness, bind_blocks, inner_block, with_constants
from odeformer.transformer.blending import blended
from odeformer.transformer.call import Call
from odeformer.transformer.products import packed


class Piecewise(Problem):
    """One weight set after another, each for an equal share of the depth.

    Attributes:
        dtype: The weights'.
        drawn: By weight set, drawn when the solve comes to it.
        params: Further tensors that a user's code may read.
    """

    def __init__(
        self, blocks: Any, call: Call, x: Tensor, dropout: float, compiler: Compiler | None
    ) -> None:
        self.call = call.inputs(x)
        self.blocks, self.dropout = blocks, dropout
        self.compiler = compiler
        self.depth, self.real = call.config.depth, self.call.real
        self.latest = math.inf if inner_block(blocks[0]).returns_slope else self.depth
        self.breaks = tuple([self.depth * n / len(blocks) for n in range(1, len(blocks))])
        weights = list(internals.named_weights(blocks[0]).values())
        self.sharded = any([internals.is_sharded(block) for block in blocks])  # noqa: C419
        self.dtype = internals.gathered_dtype(blocks[0]) or (weights[0] if weights else x).dtype
        self.drawn: dict[int, Randomness] = {}
        self.params: Sequence[Tensor] = ()

    def modules_at(self, t: float) -> list[nn.Module]:
        return [self.blocks[self._index(t)]]

    def _index(self, t: float) -> int:
        return min(max(math.floor(t * len(self.blocks) / self.depth), 0), len(self.blocks) - 1)

    def bind(self, t: float, x: Tensor) -> BoundField:
        field = self._bind_at(t, x)
        field.compiler, field.inputs = self.compiler, [*field.inputs, *self.params]
        return field

    def _bind_at(self, t: float, x: Tensor) -> BoundField:
        field = self.bind_layer(self.blocks[self._index(t)], x, self._index(t))
        reused = 2 * len(self.blocks) <= self.depth and not self.sharded and self.compiler is None
        if reused and field.built_in and field.function is field.module:
            field.function = packed(field.function, x)
        return field

    def bind_layer(self, block: nn.Module, x: Tensor, key: int) -> BoundField:
        """`key` tells the layers apart."""
        field = self._bind_blocks([gathered_view(block)], x, key)
        # Kept for each of many layers, the context's keys would make memory grow with the depth.
        keeps_keys = len(self.blocks) < self.depth or not torch.is_grad_enabled()
        return with_constants(field, x, keeps_keys) if field.built_in else field

    def _bind_blocks(self, blocks: Sequence[nn.Module], x: Tensor, key: int) -> BoundField:
        if key not in self.drawn:
            sites = inner_block(blocks[0]).dropout_sites if self.dropout else ()
            masks = DropoutMasks(x, self.dtype, self.dropout, sites, releases=bool(self.breaks))
            self.drawn[key] = Randomness(masks)
        return bind_blocks(blocks, self.call, x, self.dtype, self.drawn[key])


class Smooth(Piecewise):
    """Weights that blend the sets, under a bell curve around the middle of each set's share."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.breaks = ()

    def modules_at(self, t: float) -> list[nn.Module]:
        return list(self.blocks)

    def _bind_at(self, t: float, x: Tensor) -> BoundField:
        blocks = [gathered_view(block) for block in self.blocks]
        return blended(self._bind_blocks(blocks, x, 0), blocks, self.depth)


BASES: dict[str, type[Piecewise]] = {"piecewise": Piecewise, "smooth": Smooth}


class Field(FieldModule):
    """f(t, X) as a module, for any solver. Its noise and its autocast state hold for its life."""

    def __init__(
        self, blocks: nn.ModuleList, call: Call, dropout: float, compiler: Compiler | None
    ) -> None:
        super().__init__()
        self.blocks, self.call, self.dropout, self.compiler = blocks, call, dropout, compiler
        weight = next(blocks.parameters(), None)
        self.precision = Precision(torch.device("cpu") if weight is None else weight.device)
        self.drawn: dict[int, Randomness] = {}

    def problem(self, x: Tensor, params: Sequence[Tensor] = ()) -> Piecewise:
        basis = BASES[self.call.config.basis]
        problem = basis(self.blocks, self.call, x, self.dropout, self.compiler)
        problem.drawn, problem.params = self.drawn, params
        return problem

    def forward(self, t: Tensor | float, x: Tensor) -> Tensor:
        problem = self.problem(x)
        t = torch.as_tensor(t, dtype=torch.promote_types(x.dtype, torch.float32), device=x.device)
        # The margin gives a boundary to the later set even after rounding to float32.
        inside = float(t.detach()) + 1e-6 * problem.depth if problem.breaks else 0.0
        with self.precision.restore():
            return problem.bind(inside, x)(t.clamp(max=problem.latest), x)

    def parameters(self, recurse: bool = True) -> Iterator[Any]:
        """With the call's tensors, which `odeint_adjoint` would leave without a gradient."""
        found: dict[int, Tensor] = {id(each): each for each in super().parameters(recurse)}
        found |= {id(each): each for each in self.call.tensors() if each.requires_grad}
        tensors = list(found.values())
        for tensor in tensors:
            others = [each for each in tensors if each is not tensor]
            if tensor.grad_fn is not None and sources(tensor, others)[0]:
                raise UsageError(
                    "A tensor of this field's call, such as its context, was computed from the "
                    "field's own weights or from another such tensor, so odeint_adjoint would "
                    "count that gradient twice. Use of.solve(field, ...) with gradient='adjoint'."
                )
        yield from tensors
