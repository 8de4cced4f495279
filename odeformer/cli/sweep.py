"""`odeformer sweep`."""

import statistics
import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial

import torch

from odeformer.cli.output import report
from odeformer.cli.runs import Run, open_run
from odeformer.diagnostics.plots import save_figure, sweep_figure
from odeformer.diagnostics.sweep import Budget, Quality, candidates, explicit, sweep
from odeformer.errors import UsageError
from odeformer.integrate.solver import label
from odeformer.models.saving import store_solver

_REPEATS = 3  # of the timed batch


def run(arguments: Namespace) -> None:
    budget = Budget(arguments.max_nfe, arguments.max_drop)
    budgeted = budget != Budget(None, None)
    if arguments.store and not budgeted:
        raise UsageError("--store needs a budget to pick by. Add --max_nfe or --max_drop.")
    plot = arguments.plot or arguments.run / "sweep.png"
    if plot.suffix.lower() not in (".png", ".svg"):
        raise UsageError(f"--plot must end in .png or .svg, not {plot.name}.")

    opened = open_run(arguments)
    task, stored = opened.task, explicit(opened.task.solver, opened.depth)
    chosen = (arguments.methods, arguments.steps, arguments.tolerances)
    solvers = candidates(stored, opened.depth, *chosen)
    if stored not in solvers and (not any(chosen) or budget.max_drop is not None):
        solvers.insert(0, stored)
    rows = sweep(task, partial(_score, opened, opened.batch("val")), solvers)
    if all("error" in row for row in rows):
        report(arguments, rows)
        raise UsageError(f"Every solver failed. The first said: {rows[0]['error']}")
    quality = Quality(task.metric, task.higher_is_better)
    quality.mark_best(rows)

    try:
        if budgeted:
            reference = rows[solvers.index(stored)] if stored in solvers else None
            pick = budget.pick(rows, reference, quality)
            for row in rows:
                row["picked"] = row is pick
    finally:  # a budget that nothing meets should not cost the measurements
        report(arguments, rows)
        save_figure(sweep_figure(rows, task.metric), plot)
        print(f"These figures are on validation data. The plot is {plot}.")
    if budgeted:
        solver = solvers[[row["picked"] for row in rows].index(True)]
        if arguments.store:
            store_solver(arguments.run, solver)
        fate = "It is now the run's solver." if arguments.store else "Add --store to keep it."
        print(f"The pick is {label(solver, opened.depth)}. {fate}")


def _score(opened: Run, batch: object) -> dict[str, float]:
    print(f"Scoring {label(opened.task.solver, opened.depth)}")
    figures = opened.score("val")
    with opened.placed(batch) as step, torch.no_grad():
        seconds = statistics.median(_timed(step) for _ in range(_REPEATS))
    return {"nfe": figures.pop("nfe"), **figures, "latency_ms": 1000 * seconds}


def _timed(step: Callable[[], torch.Tensor]) -> float:
    start = time.perf_counter()
    float(step())  # which waits for a GPU
    return time.perf_counter() - start
