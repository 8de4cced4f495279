"""Cutting the interval of a solve into steps.

A grid is a list of pieces, on each of which one bound field holds. A piece is cut into segments at
the times whose states are wanted, and a segment is a run of steps.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from odeformer.errors import UsageError

# Times closer than this share of the interval are the same: a user's may come from float32.
CLOSE = 2e-7


@dataclass(frozen=True)
class Step:
    """From `t` to `end`. An adaptive method takes as many steps of its own for it as it needs.

    Attributes:
        first: Whether the field or the step size has just changed, or the solve begins.
        last: Whether one of them is about to change, or the solve ends.
        inside: Wanted times that the method interpolates. It appends their states, stacked, to
            the state that it returns.
        samples: For each of those, the one row that wants it, if not all do.
    """

    t: float
    end: float
    first: bool = True
    last: bool = True
    inside: tuple[float, ...] = ()
    samples: Any = None

    @property
    def size(self) -> float:
        return self.end - self.t


@dataclass(frozen=True)
class Segment:
    """Steps that follow one another with no state wanted in between.

    Attributes:
        stop: Whether the state at its end is wanted.
        side_steps: Short steps from its start, each to a wanted time inside its first step. They
            keep the method's order and leave the grid alone.
    """

    steps: tuple[Step, ...]
    stop: bool = True
    side_steps: tuple[Step, ...] = ()


@dataclass(frozen=True)
class Piece:
    """The segments that one bound field serves.

    Attributes:
        middle: A time that tells which field that is.
        bounds: The earliest and the latest time that the field may see.
    """

    segments: tuple[Segment, ...]
    middle: float
    bounds: tuple[float, float] = (-math.inf, math.inf)

    @property
    def steps(self) -> list[Step]:
        return [step for segment in self.segments for step in segment.steps]


Grid = Sequence[Piece]


def even_nodes(t0: float, t1: float, span: float, steps: int) -> list[float]:
    """With `steps` steps for each `span`. The last step may be short."""
    count = math.ceil((t1 - t0) / span * steps * (1 - CLOSE))
    return [*[t0 + span * n / steps for n in range(count)], t1]


def landing_nodes(
    t0: float, t1: float, breaks: Sequence[float], times: Sequence[float]
) -> list[float]:
    """The times that an adaptive method must land on. Of two close ones, a break stays."""
    close, nodes = CLOSE * abs(t1 - t0), [t0]
    inner = [t for t in (*breaks, *times) if min(t0, t1) + close < t < max(t0, t1) - close]
    for time in sorted(inner, reverse=t1 < t0):
        if abs(time - nodes[-1]) > close:
            nodes.append(time)
        elif time in breaks:
            nodes[-1] = time
    return [*nodes, t1]


def snapped(times: Sequence[float], nodes: Sequence[float]) -> list[float]:
    """Each time, or the node that it is close to."""
    t0, t1 = nodes[0], nodes[-1]
    close = CLOSE * abs(t1 - t0)
    for time in times:
        if not min(t0, t1) - close <= time <= max(t0, t1) + close:
            raise UsageError(f"times must lie between {t0:.12g} and {t1:.12g}, not {time:.12g}.")
    before = _nodes_before(times, nodes, close)
    return [nodes[before[t]] if abs(t - nodes[before[t]]) <= close else t for t in times]


def _nodes_before(times: Sequence[float], nodes: Sequence[float], close: float) -> dict[float, int]:
    """For each time, in the solve's order, the last node that is no more than `close` past it."""
    sign, n, found = -1 if nodes[-1] < nodes[0] else 1, 0, {}
    for time in sorted(times, reverse=sign < 0):
        while n + 1 < len(nodes) and sign * (nodes[n + 1] - time) <= close:
            n += 1
        found[time] = n
    return found


def make_grid(
    nodes: Sequence[float],
    size: float | None,
    times: Sequence[float],
    breaks: Sequence[float],
    jumps: Sequence[float],
    eps: float,
    origin: float,
    interpolates: bool,
) -> list[Piece]:
    """The steps between the nodes, sorted into pieces and segments.

    Args:
        nodes: The times from step to step.
        size: That of a full step, if the nodes are even.
        times: Those whose states are wanted.
        breaks: Where one bound field gives way to the next.
        jumps: Breaks within one function. It sees no time on the far side of one.
        eps: The precision of the time that the field sees.
        origin: The steps count time from it.
        interpolates: Whether the method gives the states between nodes. If not, side steps do.
    """
    close = CLOSE * abs(nodes[-1] - nodes[0])
    # A step belongs to the field that holds its midpoint: the later one, on a boundary.
    middles = [t + (size or end - t) / 2 + 1e-3 * close for t, end in pairwise(nodes)]
    fields = [sum([time <= middle for time in (*breaks, *jumps)]) for middle in middles]
    changes = [n for n in range(1, len(fields)) if fields[n] != fields[n - 1]]
    reached = {len(nodes) - 1}
    between: list[list[float]] = [[] for _ in nodes]
    for time, n in _nodes_before(times, nodes, 0.0).items():
        if time == nodes[n]:
            reached.add(n)
        else:
            between[n].append(time - origin)
    pieces = []
    for first, last in pairwise([0, *changes, len(fields)]):
        own = nodes[first : last + 1]
        ends_short = size is not None and abs(own[-1] - own[-2] - size) > close
        steps, side_steps = _steps([t - origin for t in own], ends_short), {}
        for n, inside in enumerate(between[first:last]):
            if inside and interpolates:
                steps[n] = replace(steps[n], inside=tuple(inside))
            elif inside:
                side_steps[n] = tuple([Step(steps[n].t, time) for time in inside])
        stops = {n for n in range(len(steps)) if first + n + 1 in reached}
        if between[last]:  # a side step may start from there
            stops.add(len(steps) - 1)
        parts = segments(steps, stops, side_steps)
        pieces.append(Piece(tuple(parts), middles[first], _bounds(own, jumps, eps)))
    return pieces


def segments(
    steps: Sequence[Step], stops: Collection[int], side_steps: Mapping[int, tuple[Step, ...]]
) -> list[Segment]:
    """`stops` number the steps whose ends are wanted, and `side_steps` start beside others."""
    found, first = [], 0
    for n, step in enumerate(steps):
        stop = n in stops or n + 1 in side_steps
        if stop or step.inside or n + 1 == len(steps) or steps[n + 1].first:
            found.append(Segment(tuple(steps[first : n + 1]), stop, side_steps.get(first, ())))
            first = n + 1
    return found


def steps_through(nodes: Sequence[float], inside: Sequence[float]) -> list[Step]:
    """From node to node, where each interpolates those of `inside` that it covers."""
    steps = steps_between(nodes)
    covered: dict[int, list[float]] = {}
    for time, n in _nodes_before(inside, nodes, 0.0).items():
        covered.setdefault(n, []).append(time)
    return [replace(step, inside=tuple(covered.get(n, ()))) for n, step in enumerate(steps)]


def steps_between(nodes: Sequence[float]) -> list[Step]:
    pairs = enumerate(pairwise(nodes))
    return [Step(t, end, first=n == 0, last=n == len(nodes) - 2) for n, (t, end) in pairs]


def _steps(nodes: Sequence[float], ends_short: bool) -> list[Step]:
    if ends_short:
        return [*steps_between(nodes[:-1]), Step(nodes[-2], nodes[-1])]
    return steps_between(nodes)


def _bounds(nodes: Sequence[float], jumps: Sequence[float], eps: float) -> tuple[float, float]:
    low, high = min(nodes[0], nodes[-1]), max(nodes[0], nodes[-1])
    margin = 2 * eps * max(abs(low), abs(high))
    for time in jumps:
        if abs(time - low) <= margin:
            low = time + margin
        elif abs(time - high) <= margin:
            high = time - margin
    return low, high
