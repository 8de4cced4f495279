"""Cutting the interval into segments, on each of which the field is smooth."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from odeformer.errors import UsageError
from odeformer.integrate.field import Problem
from odeformer.integrate.methods import METHODS
from odeformer.integrate.solution import SolveError
from odeformer.integrate.solver import Solver, step_count

# Times closer than this share of the interval are the same: a user's may come from float32.
_CLOSE = 2e-7


@dataclass(frozen=True)
class Segment:
    """One stretch that the method runs without starting afresh.

    Attributes:
        grid: The evenly spaced nodes of a fixed method, or the times that an adaptive one lands on.
        stops: The nodes, by index, whose states are needed. The last is always among them.
        middle: A time that tells which bound field holds here.
        bounds: The earliest and the latest time that the field may see.
        detour: Whether it only leads from a node to a time that was asked for. Such a short step
            keeps the method's order, and leaves its grid alone.
    """

    grid: tuple[float, ...]
    stops: tuple[int, ...]
    middle: float
    bounds: tuple[float, float]
    detour: bool = False

    @property
    def steps(self) -> int:
        return len(self.grid) - 1

    @property
    def spacing(self) -> float:
        return (self.grid[-1] - self.grid[0]) / self.steps

    def times(self, n: int, stages: Sequence[float], like: Tensor) -> list[Tensor]:
        """Those at which the n-th step evaluates the field."""
        low, high = self.bounds
        times = [min(max(self.grid[n] + c * self.spacing, low), high) for c in stages]
        return [torch.full((), t, dtype=like.dtype, device=like.device) for t in times]


def make_plan(
    problem: Problem,
    interval: tuple[float, float],
    span: float,
    solver: Solver,
    times: Sequence[float],
    jumps: Sequence[float],
    eps: float,
) -> tuple[list[Segment], list[float]]:
    """The segments in order, and for each of `times` the time on a grid that stands for it.

    `solver.steps` divide `span`. `jumps` are breaks within one function, so at each of them the
    field's time is kept on the segment's side, by a few `eps`.
    """
    t0, t1 = interval
    close, sign = _CLOSE * abs(t1 - t0), 1 if t0 < t1 else -1
    low, high = min(t0, t1), max(t0, t1)
    for time in times:
        if not low - close <= time <= high + close:
            raise UsageError(f"times must lie between {t0:g} and {t1:g}, but one is {time:g}.")
    if t0 == t1:
        return [], [t0 for _ in times]

    def segment(
        grid: Sequence[float], stops: Sequence[int], middle: float, detour: bool
    ) -> Segment:
        first, last = min(grid[0], grid[-1]), max(grid[0], grid[-1])
        margin = 2 * eps * max(abs(first), abs(last))
        for time in jumps:
            if abs(time - first) <= margin:
                first = time + margin
            elif abs(time - last) <= margin:
                last = time - margin
        bounds = min(first, problem.latest), min(last, problem.latest)
        return Segment(tuple(grid), tuple(stops), middle, bounds, detour)

    breaks = [*jumps, *problem.breaks]
    if solver.adaptive:
        nodes, short = [t0], False
        inner = [time for time in (*breaks, *times) if low + close < time < high - close]
        for time in sorted(inner, reverse=t1 < t0):
            if abs(time - nodes[-1]) > close:
                nodes.append(time)
            elif time in breaks:
                nodes[-1] = time
        middles = [(a + b) / 2 for a, b in pairwise([*nodes, t1])]
    else:
        steps = step_count(solver, span)
        exact = (t1 - t0) / span * steps
        count = math.ceil(exact * (1 - _CLOSE))
        short = count > exact * (1 + _CLOSE)
        _check_length(solver, count, t0)
        nodes = [t0 + span * n / steps for n in range(count)]
        # A step belongs to the field that holds its midpoint: the later one, on a boundary.
        middles = [node + span / steps / 2 + 1e-3 * close for node in nodes]
    nodes.append(t1)

    outputs, detours = [], []
    for time in times:
        n = sum([(time - node) * sign >= -close for node in nodes[1:]])
        on_node = abs(time - nodes[n]) <= close
        outputs.append(nodes[n] if on_node else time)
        if not on_node:
            detours.append((n, time))

    needed = [*outputs, *[nodes[n] for n, _ in detours]]
    pieces = [sum([time <= middle for time in breaks]) for middle in middles]
    if short:  # a last step of another size
        pieces[-1] = -1
    cuts = [0, *[n for n in range(1, len(pieces)) if pieces[n] != pieces[n - 1]], len(pieces)]
    segments = []
    for first, last in pairwise(cuts):
        stops = [
            n - first
            for n in range(first + 1, last + 1)
            if n == last or solver.adaptive or nodes[n] in needed
        ]
        segments.append(segment(nodes[first : last + 1], stops, middles[first], False))
        for n, time in detours:
            if first <= n < last:
                segments.append(segment((nodes[n], time), (1,), middles[first], True))
    return segments, outputs


def _check_length(solver: Solver, steps: int, t0: float) -> None:
    needed = steps * METHODS[solver.method].stages
    if needed > solver.max_nfe:
        raise SolveError(
            f"{steps} steps of {solver.method} from t={t0:g} need {needed} evaluations, over the "
            f"limit of max_nfe={solver.max_nfe}. Lower steps, or raise max_nfe."
        )
