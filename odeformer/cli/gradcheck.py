"""`odeformer gradcheck`."""

from argparse import Namespace
from typing import Any

import torch

from odeformer import checks
from odeformer.cli.opening import open_run
from odeformer.diagnostics.gradients import check_gradients, first_examples
from odeformer.diagnostics.sweep import explicit
from odeformer.errors import UsageError
from odeformer.files.output import report
from odeformer.integrate.solution import SolveError
from odeformer.integrate.solver import Solver, gradients_of
from odeformer.transformer.solvers import solving_with

_OTHERS = ("euler", "rk4", "dopri5", "leapfrog", "coupled")


def run(arguments: Namespace) -> None:
    checks.whole("--samples", arguments.samples)
    opened = open_run(arguments)
    task, stored = opened.task.train(), opened.task.solver
    torch.manual_seed(0)
    batch = first_examples(opened.batch("train"), arguments.samples)
    bases = [stored, *[Solver(name, max_nfe=stored.max_nfe) for name in _OTHERS]]
    solvers = dict.fromkeys(
        explicit(base, opened.depth).replace(gradient=mode)
        for base in bases
        for mode in gradients_of(base.method, base.per_sample)
    )
    rows: list[dict[str, Any]] = []
    refusals: dict[str, None] = {}
    with opened.placed(batch) as loss:
        for solver in solvers:
            try:
                with solving_with(task, solver):  # where a block refuses a solver
                    pass
            except UsageError as error:
                refusals[str(error)] = None
                continue
            try:
                rows += check_gradients(task, loss, [solver], memory=True)
            except (SolveError, UsageError) as error:
                named = ("method", "gradient", "steps", "rtol")
                rows.append({name: getattr(solver, name) for name in named} | {"error": str(error)})
    for refusal in refusals:
        print(f"Some rows are left out. {refusal}")
    report(arguments, rows)
    print("Errors are against backprop through the same steps. peak_memory is in bytes.")
