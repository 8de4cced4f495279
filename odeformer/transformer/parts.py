"""One call of a transformer in its three parts, for a caller that may repeat the middle."""

from typing import Any

import torch
from torch import Tensor, nn

from odeformer.errors import UsageError
from odeformer.integrate.field import Compiler
from odeformer.integrate.sharding import Gathering
from odeformer.integrate.solve import evaluate_once, integrate
from odeformer.integrate.solver import Solver
from odeformer.transformer.call import Call
from odeformer.transformer.field import BASES

_PADDING_LIMIT = 256  # larger padding, or NaN, is zeroed so that it cannot fail a solve
_COMPILER = Compiler({})  # for a solve that has to run outside the graph of `torch.compile`


class Parts:
    """The layers before the solve, the solve, and the layers after it, for tokens like `x`.

    `transformer` is an `ODETransformer`, whose own call is made of these parts.
    """

    takes_rows = False  # whether `solve` can leave some rows of the batch out

    def __init__(self, transformer: Any, x: Tensor, call: Call, solver: Solver | None) -> None:
        self.transformer, config = transformer, transformer.config
        self.solver = transformer.checked(solver)
        if transformer.training and torch.is_grad_enabled():
            transformer.check_trainable(self.solver)
        compiler = _COMPILER if torch.compiler.is_compiling() else transformer.compiler
        dropout = config.dropout if transformer.training else 0.0
        self.problem = BASES[config.basis](transformer.blocks, call, x, dropout, compiler)
        if x.dtype != self.problem.dtype and torch.float64 in (x.dtype, self.problem.dtype):
            raise UsageError(
                f"x is {x.dtype} but the weights are {self.problem.dtype}. Convert one of them."
            )

    def before(self, x: Tensor) -> Tensor:
        if self.problem.real is not None:
            x = torch.where(self.problem.real | (x.abs() < _PADDING_LIMIT), x, 0)
        x = x.to(self.problem.dtype)
        for n, layer in enumerate(self.transformer.before):
            x = self._layer(layer, -1 - n, 0, x)
        return x

    def solve(self, x: Tensor, rows: Tensor | None = None) -> Tensor:
        solution = integrate(self.problem, x, 0.0, self.transformer.depth, self.solver)
        self.transformer.stats = solution.stats
        return solution.state.to(self.problem.dtype)

    def after(self, x: Tensor) -> Tensor:
        transformer, x = self.transformer, x.to(self.problem.dtype)
        for n, layer in enumerate(transformer.after):
            x = self._layer(layer, len(transformer.blocks) + n, transformer.depth, x)
        return transformer.final_norm(x)

    def _layer(self, layer: nn.Module, key: int, t: float, x: Tensor) -> Tensor:
        with Gathering() as gathering:
            (x,) = gathering.take([layer], (x,))
            x = x + evaluate_once(self.problem.bind_layer(layer, x, key), t, x, self.solver)
            gathering.note(x)
        return x
