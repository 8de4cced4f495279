"""`odeformer sweep`."""

import statistics
import time
from argparse import Namespace
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure

from odeformer.cli.opening import open_run, save_plot
from odeformer.diagnostics.gradients import first_examples
from odeformer.diagnostics.plots import rounds_figure, sweep_figure
from odeformer.diagnostics.sweep import (
    Budget,
    Quality,
    Row,
    TightSolve,
    candidates,
    explicit,
    sweep,
)
from odeformer.errors import UsageError
from odeformer.files.output import report
from odeformer.integrate.solver import Solver, label
from odeformer.runs.run import Run
from odeformer.transformer.saving import store_choice

_REPEATS = 3  # of the timed batch
_FEW_EXAMPLES = 8  # for a tight solve, and to time where each takes many rounds
_MIXED = "as stored"
_SETTLES = (0.3, 0.1)


class Point(NamedTuple):
    """A way to run the weights."""

    solver: Solver
    rounds: int | None = None
    settle: float | None = None
    mixed: bool = False  # whether each transformer keeps its own solver, and those differ

    def in_use(self) -> dict[str, Any]:
        settings = {"rounds": self.rounds, "settle": self.settle}
        return {name: value for name, value in settings.items() if value is not None}

    def curve(self, depth: int) -> str:
        return label(self.solver, depth) + (", tokens settle" if self.settle else "")

    def name(self, depth: int) -> str:
        rounds = f", at most {self.rounds} round(s)" if self.rounds else ""
        settle = f", settle {self.settle:g}" if self.settle else ""
        return (_MIXED if self.mixed else label(self.solver, depth)) + rounds + settle


def run(arguments: Namespace) -> None:
    budget = Budget(arguments.max_nfe, arguments.max_drop)
    budgeted = budget != Budget(None, None)
    if arguments.store and not budgeted:
        raise UsageError("--store needs a budget to pick by. Add --max_nfe or --max_drop.")

    part = "test" if arguments.part == "test" else "val"
    if budgeted and part == "test":
        raise UsageError("A budget picks by validation data. Leave --part test out.")
    opened = open_run(arguments)
    task = opened.task
    in_use = task.inference_settings()
    own = Point(explicit(task.solver, opened.depth), in_use.get("rounds"), in_use.get("settle"))
    own = own._replace(mixed=len(set(task.solvers.values())) > 1)
    points = _points(arguments, own, opened.depth)
    if own not in points and (budget.max_drop is not None or own.mixed):
        points.insert(0, own)
    rows = list(map(_Scorer(opened, part, points).row, points))
    if all("error" in row for row in rows):
        report(arguments, rows)
        raise UsageError(f"Every solver failed. The first said: {rows[0]['error']}")
    quality = Quality(task.metric, task.higher_is_better)
    quality.mark_best(rows)

    try:
        if budgeted:
            reference = rows[points.index(own)] if own in points else None
            pick = budget.pick(rows, reference, quality)
            for row in rows:
                row["picked"] = row is pick
    finally:  # a budget that nothing meets should not cost the measurements
        report(arguments, rows)
        print(f"These metrics are on {arguments.part} data.")
        if plot := save_plot(arguments, _figure(opened, points, rows), "sweep.png"):
            print(f"The plot is {plot}.")
    if budgeted:
        _conclude(arguments, opened, points[[row["picked"] for row in rows].index(True)])


def _points(arguments: Namespace, own: Point, depth: int) -> list[Point]:
    chosen = arguments.methods, arguments.steps, arguments.tolerances
    solvers = candidates(own.solver, depth, *chosen)
    if own.rounds is None:
        solvers = solvers if any(chosen) or own.solver in solvers else [own.solver, *solvers]
        return [Point(solver) for solver in solvers]
    solvers = solvers if any(chosen) else [own.solver]  # with rounds, they vary only on request
    counts = sorted(set(arguments.rounds or _spread(own.rounds)))
    if arguments.settle:
        counts = counts if arguments.rounds else [own.rounds]
        pairs = [(count, settle) for settle in arguments.settle for count in counts]
    elif own.settle is None or arguments.rounds:
        pairs = [(count, own.settle) for count in counts]
    else:
        pairs = [(count, 0.0) for count in counts] + [(counts[-1], bound) for bound in _SETTLES]
    return [Point(solver, *pair) for solver in solvers for pair in pairs]


def _spread(rounds: int) -> list[int]:
    """Powers of four, up to four times the run's own count."""
    return [rounds, *[4**n for n in range(rounds.bit_length() + 1) if 4**n <= 4 * rounds]]


def _figure(opened: Run, points: list[Point], rows: list[Row]) -> Figure:
    if points[0].rounds is None:
        return sweep_figure(rows, opened.task.metric)
    curves: dict[str, Any] = {}
    looped = points[0].settle is not None  # so each token has its own count
    for point, row in zip(points, rows, strict=True):
        row = row | {"rounds": row.get("mean_rounds")} if looped else row
        curves.setdefault(point.curve(opened.depth), []).append(row)
    figure = rounds_figure(curves, "loss" if looped else opened.task.metric)
    if looped:
        figure.axes[0].set_xlabel("mean rounds for a token")
    return figure


def _conclude(arguments: Namespace, opened: Run, pick: Point) -> None:
    if arguments.store and not pick.mixed:
        sure = {} if arguments.confidence is None else {"confidence": arguments.confidence}
        given = opened.task.stored_inference(**pick.in_use(), **sure)
        with opened.locked():  # or a fit that is under way would write over it
            store_choice(opened.path, pick.solver, **given)
    fate = "It is now the run's solver." if arguments.store else "Add --store to keep it."
    print(f"The pick is {pick.name(opened.depth)}. {fate}")


class _Scorer:
    """Rows for one part of a run's data. Time and distance are measured on one batch."""

    def __init__(self, opened: Run, part: str, points: list[Point]) -> None:
        self.opened, self.part, self.tight = opened, part, None
        task, batch = opened.task, opened.batch("val")
        self.few = first_examples(batch, _FEW_EXAMPLES)
        self.timed = self.few if points[0].rounds else batch
        if points[0].rounds is None or len({point.solver for point in points}) > 1:
            if points[0].rounds:
                task.set_inference(rounds=1)
            with opened.placed(self.few) as step:
                self.tight = TightSolve(task, step, task.solver.per_sample)

    def row(self, point: Point) -> Row:
        task = self.opened.task
        print(f"Scoring {point.name(self.opened.depth)}")
        if point.rounds is not None:
            task.set_inference(**point.in_use())
        if point.mixed:
            row = {"method": _MIXED, "steps": None, "rtol": None} | self._metrics()
        else:
            (row,) = sweep(task, self._metrics, [point.solver])
        if point.rounds is None:
            return row
        return point.in_use() | {("mean_rounds" if k == "rounds" else k): row[k] for k in row}

    def _metrics(self) -> Row:
        metrics: Row = self.opened.score(self.part)
        if self.tight is not None:
            with self.opened.placed(self.few) as step:
                metrics["distance"] = self.tight.distance(step)
        with self.opened.placed(self.timed) as step, torch.no_grad():
            seconds = statistics.median(_timed(step) for _ in range(_REPEATS))
        return {"nfe": metrics.pop("nfe"), **metrics, "latency_ms": 1000 * seconds}


def _timed(step: Callable[[], torch.Tensor]) -> float:
    start = time.perf_counter()
    float(step())  # which waits for a GPU
    return time.perf_counter() - start
