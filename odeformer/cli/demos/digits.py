"""Handwritten digits through the continuous adjoint, then under other solvers."""

from argparse import Namespace
from functools import partial
from pathlib import Path

from odeformer.cli.demos.training import trained
from odeformer.diagnostics.plots import save_figure, sweep_figure
from odeformer.diagnostics.sweep import Quality, candidates, sweep
from odeformer.files.output import report

RECIPE = """
--model ImageClassification --model.dim 64 --model.heads 2 --model.depth 4 --model.mlp_ratio 2
--model.solver.method rk4 --model.solver.steps 4 --model.solver.gradient backsolve
--model.patch_size 4 --data Digits --trainer.max_epochs 12 --trainer.devices 1
--model.activation gelu --model.zero_init false --model.rotary null --model.convolution null
--model.optimizer adamw --model.schedule cosine --model.lr 0.002
"""

PICTURE = "solvers.png"


def show(arguments: Namespace, out: Path) -> None:
    print("Learning handwritten digits through the continuous adjoint, with 4 steps of rk4.")
    opened = trained(arguments, RECIPE, out)

    print("\nThe same weights under other solvers, on digits that training never saw:")
    solvers = candidates(opened.task.solver, opened.depth, ("euler", "midpoint", "rk4", "dopri5"))
    rows = sweep(opened.task, partial(opened.score, "test"), solvers)
    Quality("accuracy", higher_is_better=True).mark_best(rows)
    report(arguments, rows)
    save_figure(sweep_figure(rows, "accuracy"), out / PICTURE)
    print(f"\nThe plot is {out / PICTURE}. Next, try: odeformer gradcheck {out}")
