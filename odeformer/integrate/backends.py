"""The back ends. Each carries a state from the first time of a grid to the last."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
import torchdiffeq
from torch import Tensor

from odeformer.integrate.field import Function
from odeformer.integrate.methods import METHODS
from odeformer.integrate.solver import Solver, tolerances

Norm = Callable[[Any], Tensor]


class Stalled(Exception):
    """An adaptive step became too short to advance the time."""


def backend_name(solver: Solver, device: torch.device) -> str:
    offered = METHODS[solver.method].backends
    if torch.compiler.is_compiling():
        return "native"  # the only one that can be traced
    if solver.backend != "auto":
        return solver.backend
    # torchdiffeq would wait for a GPU at each step.
    return "native" if device.type != "cpu" and "native" in offered else offered[0]


def integrate(f: Function, x: Tensor, grid: Sequence[float], solver: Solver, norm: Norm) -> Tensor:
    return _BACKENDS[backend_name(solver, x.device)](f, x, grid, solver, norm)


def _native(f: Function, x: Tensor, grid: Sequence[float], solver: Solver, norm: Norm) -> Tensor:
    tableau = METHODS[solver.method].tableau
    assert tableau is not None
    for t, t_next in pairwise(grid):
        h = t_next - t
        slopes: list[Tensor] = []
        for c, a in zip(tableau.c, tableau.a, strict=True):
            slopes.append(f(x.new_full((), t + c * h), _advance(x, h, a, slopes)))
        x = _advance(x, h, tableau.b, slopes)
    return x


def _advance(x: Tensor, h: float, weights: Sequence[float], slopes: list[Tensor]) -> Tensor:
    for weight, slope in zip(weights, slopes, strict=True):
        if weight:
            x = x.add(slope, alpha=h * weight)
    return x


def _torchdiffeq(
    f: Function, x: Tensor, grid: Sequence[float], solver: Solver, norm: Norm
) -> Tensor:
    arguments = odeint_arguments(x, grid, solver, norm)
    return torchdiffeq.odeint(StallGuard(f, solver), x, **arguments)[-1]


class StallGuard:
    """A field with the callbacks by which torchdiffeq shows each step before it asserts on it."""

    def __init__(self, f: Function, solver: Solver) -> None:
        self.f = f
        if solver.adaptive:
            self.callback_step = self.callback_step_adjoint = _require_progress

    def __call__(self, t: Tensor, x: Tensor) -> Tensor:
        return self.f(t, x)


def _require_progress(t: Tensor, x: object, dt: Tensor) -> None:
    if not t.abs() + dt.abs() > t.abs():
        raise Stalled


def _per_step(solver: Solver) -> dict[str, float]:
    return {name: v / METHODS[solver.method].margin for name, v in tolerances(solver).items()}


def odeint_arguments(
    x: Tensor, grid: Sequence[float], solver: Solver, norm: Norm
) -> dict[str, Any]:
    """What `odeint` and `odeint_adjoint` need besides the field and the state."""
    dtype = torch.float32 if x.device.type == "mps" else torch.float64  # MPS has no float64
    nodes = torch.tensor(grid, dtype=dtype, device=x.device)
    ends = torch.stack([nodes[0], nodes[-1]])
    arguments: dict[str, Any] = {"t": ends, "method": solver.method}
    if solver.adaptive:
        # Without step_t it would step past the end and interpolate back, far less accurately.
        options = {"norm": norm, "step_t": ends, "dtype": dtype}
        return arguments | _per_step(solver) | {"options": options}
    if len(grid) == 2:
        return arguments | {"options": {}}

    def nodes_in_order(_f: object, _x: object, t: Tensor) -> Tensor:
        return torch.where(t[0] == nodes[0], nodes, nodes.flip(0))  # the adjoint runs backwards

    return arguments | {"options": {"grid_constructor": nodes_in_order}}


def _torchdyn(f: Function, x: Tensor, grid: Sequence[float], solver: Solver, norm: Norm) -> Tensor:
    try:
        from torchdyn.numerics import odeint
        from torchdyn.numerics.solvers.ode import str_to_solver
    except ImportError as error:
        raise ImportError(
            f"{solver.method} on the torchdyn back end needs the torchdyn extra. In a checkout of "
            "odeformer-torch, run: pip install '.[torchdyn]'"
        ) from error

    start, span = grid[0], grid[-1] - grid[0]
    tolerance = _per_step(solver)
    method = str_to_solver(solver.method, x.dtype)
    plain_step = method.step

    def step(g: Function, y: Tensor, s: Tensor, ds: Tensor, **rest: Any) -> tuple[Any, ...]:
        _require_progress(s, y, ds)
        slope, y_next, error, stages = plain_step(g, y, s.detach(), ds.detach(), **rest)
        # torchdyn's norm is fixed: the root mean square. Hand it an error that has our norm.
        scale = tolerance["atol"] + tolerance["rtol"] * torch.maximum(y.abs(), y_next.abs())
        return slope, y_next, (norm(error / scale) * scale).detach(), stages

    def rescaled(s: Tensor, y: Tensor) -> Tensor:
        return span * f(start + span * s.detach().reshape(()), y.view_as(x)).view_as(y)

    # It finds the end by comparing floats, which is exact only on the interval from 0 to 1.
    method.step = step
    _, states = odeint(rescaled, torch.atleast_1d(x), x.new_tensor([0, 1]), method, **tolerance)
    return states[-1].view_as(x)


_BACKENDS = {"native": _native, "torchdiffeq": _torchdiffeq, "torchdyn": _torchdyn}
