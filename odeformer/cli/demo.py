"""`odeformer demo`: train on the digits through the adjoint, then run the weights many ways."""

from argparse import Namespace
from functools import partial

from odeformer.cli.claim import new_folder, refuse_overwriting
from odeformer.cli.demo_sudoku import demo_sudoku
from odeformer.cli.fit import fit
from odeformer.cli.output import report
from odeformer.cli.runs import open_run
from odeformer.diagnostics.plots import save_figure, sweep_figure
from odeformer.diagnostics.sweep import Quality, candidates, sweep
from odeformer.errors import UsageError
from odeformer.training.run_folder import holds_run

RECIPE = """
--model ImageClassification --model.dim 64 --model.heads 2 --model.depth 4 --model.mlp_ratio 2
--model.solver.method rk4 --model.solver.steps 4 --model.solver.gradient backsolve
--model.patch_size 4 --data Digits --trainer.max_epochs 12 --trainer.devices 1
--model.activation gelu --model.zero_init false --model.rotary null --model.convolution null
--model.optimizer adamw --model.schedule cosine --model.lr 0.002
"""


def run(arguments: Namespace) -> None:
    out = (arguments.out or new_folder("demo")).expanduser()
    if holds_run(out):
        raise UsageError(f"{out} already holds a run. Choose another --out.")
    refuse_overwriting(out, ["sudoku.png" if arguments.which == "sudoku" else "solvers.png"])
    if arguments.which == "sudoku":
        demo_sudoku(arguments, out)
        return
    print("Learning handwritten digits through the continuous adjoint, with 4 steps of rk4.")
    fit([*RECIPE.split(), "--out", str(out)], arguments.stdout)

    print("\nThe same weights under other solvers, on digits that training never saw:")
    opened = open_run(Namespace(command="test", run=out, rest=[], solver={}))
    solvers = candidates(opened.task.solver, opened.depth, ("euler", "midpoint", "rk4", "dopri5"))
    rows = sweep(opened.task, partial(opened.score, "test"), solvers)
    Quality("accuracy", higher_is_better=True).mark_best(rows)
    report(arguments, rows)
    save_figure(sweep_figure(rows, "accuracy"), out / "solvers.png")
    print(f"\nThe plot is {out / 'solvers.png'}. Next, try: odeformer gradcheck {out}")
