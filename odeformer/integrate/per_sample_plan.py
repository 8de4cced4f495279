"""The plan of a solve whose samples have intervals, wanted times or step sizes of their own."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeformer.errors import UsageError
from odeformer.integrate.field import Problem
from odeformer.integrate.gradients.backprop import Result
from odeformer.integrate.grid import CLOSE, Piece, Segment, Step, segments
from odeformer.integrate.methods import Adaptive, Method
from odeformer.integrate.methods.per_sample import PerSample, RowByRow
from odeformer.integrate.monitor import Monitor
from odeformer.integrate.plan import FAR, Plan, Time, Times, as_array, check_length, many_times
from odeformer.integrate.rows import Batch, Found, RowStep, Wanted
from odeformer.integrate.solver import Solver, method_of, step_count


def has_rows(time: Any, x: Tensor) -> bool:
    """Whether it is more than one number that serves the whole batch."""
    shape = (len(time),) if isinstance(time, list | tuple) else getattr(time, "shape", ())
    return math.prod(shape) != 1 or (len(shape) == 1 and x.shape[:1] == (1,))


def times_have_rows(times: Any) -> bool:
    if isinstance(times, list | tuple):
        return any([isinstance(t, list | tuple) or getattr(t, "ndim", 0) > 0 for t in times[:1]])  # noqa: C419
    return getattr(times, "ndim", 1) > 1


class PerSamplePlan(Plan):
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
        if not x.ndim:
            raise UsageError("For times or steps of its own, each sample needs a row of x0.")
        self.solver, self.method = solver, method_of(solver, real=problem.real)
        self.t0, self.t1 = ends("t0", interval[0], x), ends("t1", interval[1], x)
        self.signs, longest = np.where(self.t1 < self.t0, -1.0, 1.0), np.abs(self.t1 - self.t0)
        self.close = CLOSE * longest
        table = self._table(times)
        self.columns, self.wanted = table.shape[1], Wanted(table, self.signs, self.close)
        self.origin = 0.0 if np.abs(self.t0).max(initial=0) > FAR * longest.max(initial=0) else None
        self.jumps = many_times("breaks", breaks)
        self.edges = np.unique([-math.inf, *problem.breaks, *self.jumps, math.inf])
        eps = torch.finfo(x.dtype if self.origin is None else torch.float64).eps
        self.margin = 2 * eps * np.abs([self.t0, self.t1]).max(initial=0)
        shared = not any(has_rows(time, x) for time in interval)
        if not x.numel():
            self.grid = []
        elif solver.adaptive:
            self.grid = self._adaptive_grid()
        else:
            self.grid = self._fixed_grid(self._sizes(span, shared), len(self.method.start(x)) > 1)

    def start(self, problem: Problem, x: Tensor) -> Monitor:
        monitor = super().start(problem, x)
        problem.batch = Batch(x, self.t0, leaves=self.solver.per_sample)
        monitor.counts = np.zeros(len(x), np.int64) if self.solver.per_sample else None
        return monitor

    def wrapped(self, method: Method) -> Method:
        if not isinstance(method, Adaptive):
            return RowByRow(inner=method, real=method.real)
        method = replace(method, scales_atol=self.solver.atol is None)
        return PerSample(method=method, wanted=self.wanted, real=method.real)

    def path(self, result: Result, start: Tensor) -> Tensor:
        wanted, device = self.wanted, start.device
        first = np.abs(wanted.times - self.t0[wanted.rows]) <= self.close[wanted.rows]
        states: list[Any] = [(first.nonzero()[0], start)]
        states += [(step.reached.numbers, x) for step, x in result.ends if step.reached]
        parts = [(n, x[torch.from_numpy(wanted.rows[n]).to(device)]) for n, x in states]
        parts += [(step.inside.numbers, values) for step, values in result.insides]
        # Each entry is looked up: in what was found, or for padding in the end state before that.
        places = np.tile(np.arange(len(start)), self.columns)
        numbers = np.concatenate([numbers for numbers, _ in parts])
        places[wanted.slots[numbers]] = len(start) + np.arange(len(numbers))
        known = torch.cat([result.end, *[values for _, values in parts]])
        path = known.index_select(0, torch.from_numpy(places).to(device))
        return path.view(self.columns, *start.shape)

    def _table(self, times: Any) -> np.ndarray:
        """(batch, n), checked."""
        batch = len(self.t0)
        if not times_have_rows(times):
            table = np.tile(many_times("times", times), (batch, 1))
        elif (table := as_array("times", times)).ndim != 2 or len(table) != batch:
            raise UsageError(
                f"times must have shape (n,) or (batch, n) = ({batch}, n), not {table.shape}."
            )
        else:
            ahead = table * self.signs[:, None]
            if len(rows := (ahead < np.fmax.accumulate(ahead, 1)).any(1).nonzero()[0]):
                raise UsageError(
                    f"Each row of times, of shape (batch, n) = {table.shape}, must run in order "
                    f"from the start to the end, but row {rows[0]} does not. Pad with NaN."
                )
        low = (np.minimum(self.t0, self.t1) - self.close)[:, None]
        high = (np.maximum(self.t0, self.t1) + self.close)[:, None]
        for row, column in np.argwhere((table < low) | (table > high))[:1]:
            raise UsageError(
                f"times of row {row} must lie between {self.t0[row]:.12g} and "
                f"{self.t1[row]:.12g}, not {table[row, column]:.12g}."
            )
        return table

    def _visits(self) -> list[tuple[int, np.ndarray]]:
        """Each stretch between two breaks in turn, with the samples that pass it then."""
        last, forward = len(self.edges) - 2, self.signs > 0
        up = [(n, forward) for n in range(last)]
        return [*up, (last, forward | ~forward), *[(n, ~forward) for n, _ in reversed(up)]]

    def _adaptive_grid(self) -> list[Piece]:
        grid = []
        for stretch, passing in self._visits():
            t, end = np.clip([self.t0, self.t1], *self.edges[stretch : stretch + 2])
            if len(rows := (passing & (t != end)).nonzero()[0]):
                t, end = t[rows], end[rows]
                step = RowStep(t, end, rows=rows, inside=self.wanted.within(rows, t, end))
                low, high = self.edges[stretch : stretch + 2].tolist()
                low = low + self.margin if low in self.jumps else -math.inf
                high = high - self.margin if high in self.jumps else math.inf
                grid.append(Piece((Segment((step,)),), float(t[0] + end[0]) / 2, (low, high)))
        return grid

    def _sizes(self, span: float | None, shared: bool) -> np.ndarray:
        """Of each sample's full steps."""
        length, steps = self.t1 - self.t0, self.solver.steps
        if span is not None and (shared or steps is None):
            return np.full_like(length, span / step_count(self.solver, span))
        counts = steps or np.maximum(1, np.ceil(np.abs(length) - 1e-9))
        return np.where(length == 0, 1, length / counts)

    def _fixed_grid(self, sizes: np.ndarray, multistep: bool) -> list[Piece]:
        counts = np.ceil((self.t1 - self.t0) / sizes * (1 - CLOSE))
        check_length(self.solver, int(counts.max()), [int(counts.argmax())])
        numbers = np.arange(int(counts.max()) + 1)
        nodes = self.t0[:, None] + sizes[:, None] * numbers
        # A step belongs to the field that holds its midpoint: the later one, on a boundary.
        middles = nodes + (sizes / 2 + 1e-3 * self.close)[:, None]
        taken = numbers < counts[:, None]
        stretches = np.where(taken, self.edges.searchsorted(middles, "right") - 1, -1)
        nodes = np.where(taken, nodes, self.t1[:, None])
        short = np.abs(counts * sizes - (self.t1 - self.t0)) > self.close
        short = multistep & short[:, None] & (numbers == counts[:, None] - 1)
        grid = []
        for stretch, passing in self._visits():
            if (own := (stretches == stretch) & passing[:, None]).any():
                steps = _steps(nodes, own & ~short, multistep) + _steps(nodes, own & short, False)
                grid.append(Piece(tuple(self._segments(steps)), float(middles[own][0])))
        return grid

    def _segments(self, steps: list[RowStep]) -> list[Segment]:
        """With the wanted times."""
        stops, side_steps = {len(steps) - 1}, {}
        for n, step in enumerate(steps):
            if not (found := self.wanted.within(step.rows, step.t, step.end)):
                continue
            if self.method.interpolates:
                steps[n] = replace(step, inside=found)
                continue
            rows = step.rows[found.samples]
            gaps = np.abs(self.wanted.times[found.numbers] - step.end[found.samples])
            if reached := found.where(gaps <= self.close[rows]):
                steps[n] = replace(step, reached=reached)
                stops.add(n)
            if between := found.where(gaps > self.close[rows]):
                side_steps[n] = self._side_steps(step, between)
        return segments([self._off_jumps(step) for step in steps], stops, side_steps)

    def _off_jumps(self, step: RowStep) -> RowStep:
        """So that the field does not see the far side of a jump at either end."""
        if not self.jumps:
            return step
        inwards = self.signs[step.rows] * self.margin
        near = np.abs(np.subtract.outer([step.t, step.end], self.jumps)).min(2) <= self.margin
        return replace(step, t=step.t + near[0] * inwards, end=step.end - near[1] * inwards)

    def _side_steps(self, step: RowStep, found: Found) -> tuple[Step, ...]:
        """One to each sample's first wanted time, one to its second, and so on."""
        ranks = np.arange(len(found.samples)) - found.samples.searchsorted(found.samples)
        parts: list[Any] = [found.where(ranks == rank) for rank in range(ranks.max() + 1)]
        steps = []
        for part in parts:
            t, end = step.t[part.samples], self.wanted.times[part.numbers]
            steps.append(RowStep(t, end, rows=step.rows[part.samples], reached=part))
        return tuple(map(self._off_jumps, steps))


def ends(name: str, time: Any, x: Tensor) -> np.ndarray:
    """A start or an end for each sample."""
    array = as_array(name, time)
    if array.size != 1 and array.shape != (len(x),):
        raise UsageError(
            f"{name} must be one number or have shape (batch,) = ({len(x)},), not {array.shape}."
        )
    if not np.isfinite(array).all():
        raise UsageError(f"{name} must be finite, but is not in row {np.isfinite(array).argmin()}.")
    return np.broadcast_to(array.ravel(), len(x)).copy()


def _steps(nodes: np.ndarray, own: np.ndarray, multistep: bool) -> list[RowStep]:
    """Each sample's first step among those that `own` marks, then its second, and so on."""
    firsts, counts, steps = own.argmax(1), own.sum(1), []
    for n in range(counts.max()):
        # A multistep method must know of each sample whether the step is its last.
        groups = [counts == n + 1, counts > n + 1] if multistep else [counts > n]
        for rows in (group.nonzero()[0] for group in groups if group.any()):
            t, end = nodes[rows, firsts[rows] + n], nodes[rows, firsts[rows] + n + 1]
            steps.append(RowStep(t, end, n == 0, bool((counts[rows] == n + 1).all()), rows=rows))
    return steps
