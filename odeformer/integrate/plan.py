"""From the times that a user gives to a grid, and from a solve's states back to a path."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeformer import internals
from odeformer.errors import UsageError
from odeformer.integrate.field import Problem
from odeformer.integrate.gradients.backprop import Result
from odeformer.integrate.grid import Grid, even_nodes, landing_nodes, make_grid, snapped
from odeformer.integrate.methods import METHODS, Method
from odeformer.integrate.monitor import Monitor
from odeformer.integrate.solution import SolveError
from odeformer.integrate.solver import Solver, method_of, step_count

Time = float | Tensor
Times = Sequence[float] | Tensor
FAR = 1024  # intervals from zero, beyond which float32 cannot tell a solve's times apart


class Plan:
    """A solve whose samples share their times.

    Args:
        span: What `solver.steps` divide, if not the interval.
        interpolates: Whether the gradient mode lets the method interpolate.

    Attributes:
        origin: Where times are far from zero, the grid counts them from this one.
        t0: The start, as the grid counts it.
    """

    def __init__(
        self,
        problem: Problem,
        x: Tensor,
        interval: tuple[Time, Time],
        solver: Solver,
        times: Times | None = None,
        breaks: Times | None = None,
        span: float | None = None,
        interpolates: bool = False,
    ) -> None:
        t0, t1 = one_time("t0", interval[0]), one_time("t1", interval[1])
        wanted, jumps = many_times("times", times), many_times("breaks", breaks)
        self.solver, self.method = solver, method_of(solver, real=problem.real)
        interpolates = interpolates and self.method.interpolates
        if solver.adaptive or t0 == t1:
            stops = [] if interpolates else wanted
            nodes, size = landing_nodes(t0, t1, [*jumps, *problem.breaks], stops), None
        else:
            span = span or t1 - t0
            steps = step_count(solver, span)
            check_length(solver, math.ceil((t1 - t0) / span * steps - 1e-6))
            nodes, size = even_nodes(t0, t1, span, steps), span / steps
        if solver.adaptive and solver.atol is None and x.numel():
            self.method = self.method.scaled_to(x)

        self.origin = t0 if abs(t0) > FAR * abs(t1 - t0) else None
        wanted, origin = snapped(wanted, nodes), self.origin or 0.0
        self.t0: Any = t0 - origin
        self.times = [time - origin for time in wanted]
        self.grid: Grid = []
        if t0 != t1 and x.numel():
            eps = torch.finfo(x.dtype if self.origin is None else torch.float64).eps
            self.grid = make_grid(
                nodes, size, wanted, problem.breaks, jumps, eps, origin, interpolates
            )

    def start(self, problem: Problem, x: Tensor) -> Monitor:
        """It also tells the problem how its fields get their times."""
        solver, problem.origin = self.solver, self.origin
        monitor = Monitor(solver.method, x, self.t0, solver.max_nfe if solver.adaptive else None)
        monitor.origin = self.origin or 0.0
        return monitor

    def wrapped(self, method: Method) -> Method:
        """What takes this grid's steps."""
        return method

    def path(self, result: Result, start: Tensor) -> Tensor:
        states = {self.t0: start} | {step.end: x for step, x in result.ends}
        for step, values in result.insides:
            states |= dict(zip(step.inside, values.unbind(), strict=True))
        found = [states.get(time, start) for time in self.times]
        return torch.stack(found) if found else start.new_empty((0, *start.shape))


def check_length(solver: Solver, steps: int, rows: Sequence[int] = ()) -> None:
    needed = steps * METHODS[solver.method].stages
    if needed > solver.max_nfe:
        raise SolveError(
            f"{steps} steps of {solver.method} need {needed} evaluations, over the limit of "
            f"max_nfe={solver.max_nfe}. Lower steps, or raise max_nfe.",
            rows,
        )


def as_array(name: str, value: Any) -> np.ndarray:
    """In float64, on the host."""
    if isinstance(value, Tensor):
        if value.requires_grad:
            raise UsageError(
                f"{name} cannot get a gradient. Detach it, or scale the field instead."
            )
        if internals.batched(value):
            raise UsageError(f"vmap cannot batch {name}. Give it a row for each sample instead.")
        value = value.tolist() or np.empty(value.shape)
    elif isinstance(value, list | tuple) and any(isinstance(each, Tensor) for each in value):
        value = [as_array(name, each) for each in value]
    try:
        return np.array(value, dtype=np.float64)
    except (TypeError, ValueError):
        raise UsageError(f"{name} must be numbers, in rows of one length. Pad with NaN.") from None


def one_time(name: str, value: Any) -> float:
    if not isinstance(value, int | float):
        array = as_array(name, value)
        if array.size != 1:
            raise UsageError(f"{name} must be one number, not of shape {array.shape}.")
        value = array.item()
    if not math.isfinite(value):
        raise UsageError(f"{name} must be finite, not {value}.")
    return float(value)


def many_times(name: str, values: Any) -> list[float]:
    if isinstance(values, int | float) or getattr(values, "ndim", 1) != 1:
        raise UsageError(f"{name} must be a flat list of numbers, such as [0.5, 1.0].")
    if isinstance(values, Tensor):
        values = as_array(name, values).tolist()
    return [one_time(f"Each of {name}", value) for value in (() if values is None else values)]
