"""Cutting the interval of a solve into steps.

A grid is a list of pieces, on each of which one bound field holds. A piece is cut into segments at
the times whose states are wanted, and a segment is a run of steps.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from odeformer.errors import UsageError

# Times closer than this share of the interval are the same: a user's may come from float32.
_CLOSE = 2e-7


@dataclass(frozen=True)
class Step:
    """From `t` to `end`. An adaptive method takes as many steps of its own for it as it needs.

    Attributes:
        first: Whether the field or the step size has just changed, or the solve begins.
        last: Whether one of them is about to change, or the solve ends.
    """

    t: float
    end: float
    first: bool = True
    last: bool = True

    @property
    def size(self) -> float:
        return self.end - self.t


@dataclass(frozen=True)
class Segment:
    """Steps that follow one another with no state wanted in between.

    Attributes:
        stop: Whether the state at its end is wanted.
        side_steps: Wanted times inside its first step. A short step of its own leads to each,
            which keeps the method's order and leaves the grid alone.
    """

    steps: tuple[Step, ...]
    stop: bool = True
    side_steps: tuple[float, ...] = ()


@dataclass(frozen=True)
class Piece:
    """The segments that one bound field serves.

    Attributes:
        middle: A time that tells which field that is.
        bounds: The earliest and the latest time that the field may see.
    """

    segments: tuple[Segment, ...]
    middle: float
    bounds: tuple[float, float]

    @property
    def steps(self) -> list[Step]:
        return [step for segment in self.segments for step in segment.steps]


Grid = Sequence[Piece]


def even_nodes(t0: float, t1: float, span: float, steps: int) -> list[float]:
    """With `steps` steps for each `span`. The last step may be short."""
    count = math.ceil((t1 - t0) / span * steps * (1 - _CLOSE))
    return [*[t0 + span * n / steps for n in range(count)], t1]


def landing_nodes(
    t0: float, t1: float, breaks: Sequence[float], times: Sequence[float]
) -> list[float]:
    """The times that an adaptive method must land on. Of two close ones, a break stays."""
    close, nodes = _CLOSE * abs(t1 - t0), [t0]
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
    close, found = _CLOSE * abs(t1 - t0), []
    for time in times:
        if not min(t0, t1) - close <= time <= max(t0, t1) + close:
            raise UsageError(f"times must lie between {t0:.12g} and {t1:.12g}, not {time:.12g}.")
        near = [node for node in nodes if abs(time - node) <= close]
        found.append(near[-1] if near else time)
    return found


def make_grid(
    nodes: Sequence[float],
    size: float | None,
    times: Sequence[float],
    breaks: Sequence[float],
    jumps: Sequence[float],
    eps: float,
    origin: float = 0.0,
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
    """
    close = _CLOSE * abs(nodes[-1] - nodes[0])
    # A step belongs to the field that holds its midpoint: the later one, on a boundary.
    middles = [t + (size or end - t) / 2 + 1e-3 * close for t, end in pairwise(nodes)]
    fields = [sum([time <= middle for time in (*breaks, *jumps)]) for middle in middles]
    changes = [n for n in range(1, len(fields)) if fields[n] != fields[n - 1]]
    side_starts = [t for t, end in pairwise(nodes) if _between(times, t, end)]
    wanted, pieces = [t - origin for t in (*times, *side_starts, nodes[-1])], []
    for first, last in pairwise([0, *changes, len(fields)]):
        own = nodes[first : last + 1]
        ends_short = size is not None and abs(own[-1] - own[-2] - size) > close
        segments = _segments(_steps([t - origin for t in own], ends_short), wanted)
        pieces.append(Piece(tuple(segments), middles[first], _bounds(own, jumps, eps)))
    return pieces


def steps_between(nodes: Sequence[float]) -> list[Step]:
    pairs = enumerate(pairwise(nodes))
    return [Step(t, end, first=n == 0, last=n == len(nodes) - 2) for n, (t, end) in pairs]


def _steps(nodes: Sequence[float], ends_short: bool) -> list[Step]:
    if ends_short:
        return [*steps_between(nodes[:-1]), Step(nodes[-2], nodes[-1])]
    return steps_between(nodes)


def _segments(steps: list[Step], wanted: Sequence[float]) -> list[Segment]:
    cuts = [n for n, step in enumerate(steps) if step.first or step.t in wanted]
    segments = []
    for first, last in pairwise([*cuts, len(steps)]):
        side_steps = _between(wanted, steps[first].t, steps[first].end)
        segments.append(
            Segment(tuple(steps[first:last]), steps[last - 1].end in wanted, side_steps)
        )
    return segments


def _between(times: Sequence[float], a: float, b: float) -> tuple[float, ...]:
    return tuple([t for t in times if min(a, b) < t < max(a, b)])


def _bounds(nodes: Sequence[float], jumps: Sequence[float], eps: float) -> tuple[float, float]:
    low, high = min(nodes[0], nodes[-1]), max(nodes[0], nodes[-1])
    margin = 2 * eps * max(abs(low), abs(high))
    for time in jumps:
        if abs(time - low) <= margin:
            low = time + margin
        elif abs(time - high) <= margin:
            high = time - margin
    return low, high
