"""Cutting the interval into legs, on each of which the field is smooth."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from odeformer.errors import UsageError
from odeformer.integrate.solver import Solver, step_count

# Times closer than this share of the interval are the same: a user's may come from float32.
_CLOSE = 2e-7


@dataclass(frozen=True)
class Leg:
    """One stretch that the method runs without starting afresh.

    Attributes:
        grid: The nodes of a fixed method, or the times that an adaptive one must land on.
        stops: The nodes, by index, whose states are needed. The last is always among them.
        inside: A time that tells which piece of the field holds here.
    """

    grid: tuple[float, ...]
    stops: tuple[int, ...]
    inside: float


@dataclass(frozen=True)
class Plan:
    """The legs from start to end, and how to reach each time that was asked for.

    Attributes:
        legs: In order.
        outputs: For each time, a node; and if the time lies between nodes, a short step aside
            from that node. That keeps the method's order and leaves its grid alone.
    """

    legs: list[Leg]
    outputs: list[tuple[float, Leg | None]]


def make_plan(
    t0: float, t1: float, solver: Solver, times: Sequence[float], breaks: Sequence[float]
) -> Plan:
    close = _CLOSE * abs(t1 - t0)
    low, high = min(t0, t1), max(t0, t1)
    for time in times:
        if not low - close <= time <= high + close:
            raise UsageError(f"times must lie between {t0:g} and {t1:g}, but one is {time:g}.")
    if t0 == t1:
        return Plan([], [(t0, None) for _ in times])

    if solver.adaptive:
        nodes = [t0]
        inner = [time for time in (*breaks, *times) if low + close < time < high - close]
        for time in sorted(inner, reverse=t1 < t0):
            if abs(time - nodes[-1]) > close:
                nodes.append(time)
            elif time in breaks:
                nodes[-1] = time
    else:
        steps = step_count(solver, t1 - t0)
        nodes = [t0 + (t1 - t0) * n / steps for n in range(steps)]
    nodes.append(t1)
    # A step belongs to the piece that holds its midpoint: the later one, on a boundary.
    middles = [(a + b) / 2 + 1e-3 * close for a, b in pairwise(nodes)]

    outputs: list[tuple[float, Leg | None]] = []
    for time in times:
        n = sum([(time - node) * (1 if t0 < t1 else -1) >= -close for node in nodes[1:]])
        on_node = abs(time - nodes[n]) <= close
        outputs.append((nodes[n], None if on_node else Leg((nodes[n], time), (1,), middles[n])))

    needed = {node for node, _ in outputs}
    pieces = [sum([time <= middle for time in breaks]) for middle in middles]
    cuts = [0, *[n for n in range(1, len(pieces)) if pieces[n] != pieces[n - 1]], len(pieces)]
    legs = []
    for first, last in pairwise(cuts):
        stops = [
            n - first
            for n in range(first + 1, last + 1)
            if n == last or solver.adaptive or nodes[n] in needed
        ]
        legs.append(Leg(tuple(nodes[first : last + 1]), tuple(stops), middles[first]))
    return Plan(legs, outputs)
