"""`odeformer sweep`."""

import statistics
import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from odeformer.cli.opening import open_run, save_plot
from odeformer.cli.output import report
from odeformer.diagnostics.drawings import rounds_figure
from odeformer.diagnostics.gradients import first_examples
from odeformer.diagnostics.plots import sweep_figure
from odeformer.diagnostics.sweep import Budget, Quality, Row, candidates, explicit, sweep
from odeformer.errors import UsageError
from odeformer.integrate.solver import Solver, label
from odeformer.models.saving import store_choice
from odeformer.runs.run import Run
from odeformer.training.round_task import RoundTask

_REPEATS = 3  # of the timed batch
_TIMED_EXAMPLES = 8  # where each takes many rounds


def run(arguments: Namespace) -> None:
    budget = Budget(arguments.max_nfe, arguments.max_drop)
    budgeted = budget != Budget(None, None)
    if arguments.store and not budgeted:
        raise UsageError("--store needs a budget to pick by. Add --max_nfe or --max_drop.")

    opened = open_run(arguments)
    task, stored = opened.task, explicit(opened.task.solver, opened.depth)
    chosen = (arguments.methods, arguments.steps, arguments.tolerances)
    solvers = candidates(stored, opened.depth, *chosen)
    own_rounds, batch = None, opened.batch("val")
    counts: list[int | None] = [None]
    if isinstance(task, RoundTask):  # its solver varies only on request
        own_rounds, batch = task.test_rounds, first_examples(batch, _TIMED_EXAMPLES)
        counts = [*sorted(set(arguments.rounds or _spread(own_rounds)))]
        solvers = solvers if any(chosen) else [stored]
    points = [(solver, rounds) for solver in solvers for rounds in counts]
    own = stored, own_rounds
    if own not in points and (budget.max_drop is not None or not (any(chosen) or own_rounds)):
        points.insert(0, own)
    rows = [_row(opened, batch, *point) for point in points]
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
        if own_rounds is None:
            figure = sweep_figure(rows, task.metric)
        else:
            curves: dict[str, Any] = {}
            for (solver, _), row in zip(points, rows, strict=True):
                curves.setdefault(label(solver, opened.depth), []).append(row)
            figure = rounds_figure(curves, task.metric)
        print("These figures are on validation data.")
        if plot := save_plot(arguments, figure, "sweep.png"):
            print(f"The plot is {plot}.")
    if budgeted:
        solver, rounds = points[[row["picked"] for row in rows].index(True)]
        if arguments.store:
            settings = {"test_rounds": rounds, "confidence": arguments.confidence}
            with opened.locked():  # or a fit that is under way would write over it
                given = {name: value for name, value in settings.items() if value is not None}
                store_choice(opened.path, solver, **given)
        fate = "It is now the run's solver." if arguments.store else "Add --store to keep it."
        print(f"The pick is {_named(opened, solver, rounds)}. {fate}")


def _spread(rounds: int) -> list[int]:
    """Powers of four, up to four times the run's own count."""
    return [rounds, *[4**n for n in range(rounds.bit_length() + 1) if 4**n <= 4 * rounds]]


def _named(opened: Run, solver: Solver, rounds: int | None) -> str:
    return label(solver, opened.depth) + (f", at most {rounds} round(s)" if rounds else "")


def _row(opened: Run, batch: object, solver: Solver, rounds: int | None) -> Row:
    print(f"Scoring {_named(opened, solver, rounds)}")
    if rounds is not None:
        opened.task.test_rounds = rounds
    (row,) = sweep(opened.task, partial(_score, opened, batch), [solver])
    if rounds is None:
        return row
    return {"rounds": rounds} | {("mean_rounds" if k == "rounds" else k): row[k] for k in row}


def _score(opened: Run, batch: object) -> dict[str, float]:
    figures = opened.score("val")
    with opened.placed(batch) as step, torch.no_grad():
        seconds = statistics.median(_timed(step) for _ in range(_REPEATS))
    return {"nfe": figures.pop("nfe"), **figures, "latency_ms": 1000 * seconds}


def _timed(step: Callable[[], torch.Tensor]) -> float:
    start = time.perf_counter()
    float(step())  # which waits for a GPU
    return time.perf_counter() - start
