"""`odeformer demo`: train a small model, then run its weights in many ways."""

import random
from argparse import Namespace
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from odeformer.cli.fit import fit_with_flags
from odeformer.cli.output import report
from odeformer.diagnostics.plots import save_figure, sweep_figure
from odeformer.diagnostics.sweep import Quality, candidates, sweep
from odeformer.errors import UsageError
from odeformer.files.safe import outputs
from odeformer.files.writing import write_table
from odeformer.runs.folder import CONFIG, new_folder
from odeformer.runs.run import Run
from odeformer.tasks.problems.drawings import answers_figure, draw_answer, draw_rounds

RECIPE = """
--model ImageClassification --model.dim 64 --model.heads 2 --model.depth 4 --model.mlp_ratio 2
--model.solver.method rk4 --model.solver.steps 4 --model.solver.gradient backsolve
--model.patch_size 4 --data Digits --trainer.max_epochs 12 --trainer.devices 1
--model.activation gelu --model.zero_init false --model.rotary null --model.convolution null
--model.optimizer adamw --model.schedule cosine --model.lr 0.002
"""
_SUDOKU = """
--model Reasoning --model.dim 72 --model.heads 3 --model.activation relu2
--model.solver.method leapfrog --model.solver.gradient reversible --model.patience 16
--data Sudoku --trainer.max_steps 1500 --trainer.devices 1
"""
_SUMS = """
--model Reasoning --model.layout ends --model.backwards true --model.reach near
--data Puzzles --trainer.max_steps 2000 --trainer.devices 1
"""
_SUMS_TESTED = {12: 500, 30: 200, 100: 200}
_ROUNDS = (1, 2, 4, 8, 16, 64, 256)
_CANDIDATES = 20  # puzzles, of which the one that took longest to solve is drawn


def run(arguments: Namespace) -> None:
    show, picture = _DEMOS[arguments.which]
    with nullcontext(arguments.out) if arguments.out else new_folder("demo") as out:
        if (out / CONFIG).exists() and not arguments.overwrite:
            raise UsageError(
                f"{out} already holds a run. Choose another --out, or add --overwrite."
            )
        with outputs([out / picture], "demo", arguments.overwrite):
            show(arguments, out)


def _trained(arguments: Namespace, flags: str, out: Path, *more: str) -> Run:
    overwrite = ["--overwrite"] if arguments.overwrite else []
    fit_with_flags([*flags.split(), *more, f"--out={out}", *overwrite], arguments.stdout)
    return Run(out)


def _digits(arguments: Namespace, out: Path) -> None:
    print("Learning handwritten digits through the continuous adjoint, with 4 steps of rk4.")
    opened = _trained(arguments, RECIPE, out)

    print("\nThe same weights under other solvers, on digits that training never saw:")
    solvers = candidates(opened.task.solver, opened.depth, ("euler", "midpoint", "rk4", "dopri5"))
    rows = sweep(opened.task, partial(opened.score, "test"), solvers)
    Quality("accuracy", higher_is_better=True).mark_best(rows)
    report(arguments, rows)
    save_figure(sweep_figure(rows, "accuracy"), out / "solvers.png")
    print(f"\nThe plot is {out / 'solvers.png'}. Next, try: odeformer gradcheck {out}")


def _sudoku(arguments: Namespace, out: Path) -> None:
    print("Learning Sudoku from generated puzzles, one round an update, in constant memory.")
    opened = _trained(arguments, _SUDOKU, out)
    task, data = opened.task, opened.data
    puzzles = ["".join(map("".join, example.input)) for example in data.examples("test")]
    print(f"\nThe same weights for more and more rounds, on {len(puzzles)} new puzzles:")
    rows: list[dict[str, Any]] = []
    for rounds in _ROUNDS:
        task.test_rounds = rounds
        metrics = opened.score("test")
        solved, used = 100 * metrics["accuracy"], metrics["rounds"]
        rows.append({"rounds": rounds, "percent solved": solved, "mean rounds used": used})
    report(arguments, rows)

    answers = task.model.answers(puzzles[:_CANDIDATES])
    answer = max(answers, key=lambda one: (not one.unsure, one.rounds))
    figure = Figure(figsize=(13, 5.4), layout="constrained")
    above, below = figure.subfigures(2, squeeze=False, height_ratios=(1.1, 1))[:, 0]
    draw_answer(above, task.model, answer)
    weights = sum(weight.numel() for weight in task.parameters())
    name = f"{weights:,} parameters, on {len(puzzles)} new puzzles with {data.clues} clues"
    draw_rounds(below, {name: rows}, "percent solved")
    save_figure(figure, out / "sudoku.png")
    print(f"\nThe picture is {out / 'sudoku.png'}. Next, try a puzzle of your own:")
    print(f"odeformer predict {out} {answer.input} --plot mine.png")


def _sums(arguments: Namespace, out: Path) -> None:
    print("Learning to add from a table of sums with up to 12 digits.")
    rng, table = random.Random(0), out / "sums.csv"
    rows = [_sum(rng.randint(1, 12), rng) for _ in range(10_000)]
    with outputs([table], "demo", arguments.overwrite):
        write_table(table, [("input", "target"), *dict(rows).items()], marked=False)
    model = _trained(arguments, _SUMS, out, f"--data.path={table}").task.model

    print("\nThe same weights on new sums, far longer than any that it has seen:")
    results = []
    for digits, count in _SUMS_TESTED.items():
        problems, targets = zip(*[_sum(digits, rng) for _ in range(count)], strict=True)
        answers = model.answers(problems)
        right = np.array([one.output for one in answers]) == targets
        sure = ~np.array([one.unsure for one in answers])
        shares = {"right": right, "sure": sure, "sure and wrong": sure & ~right}
        row = {f"percent {name}": 100 * float(cases.mean()) for name, cases in shares.items()}
        results.append({"digits": digits, "sums": count, **row})
    report(arguments, results)
    (answer,) = model.answers([_sum(30, rng)[0]])
    save_figure(answers_figure(model, [answer], None), out / "sums.png")
    print(f"\nThe picture is {out / 'sums.png'}. Next, try a sum of your own:")
    print(f"odeformer predict {out} {_sum(100, rng)[0]}")


def _sum(digits: int, rng: random.Random) -> tuple[str, str]:
    """One number has so many digits, and the other at most as many."""
    lengths = rng.sample([digits, rng.randint(1, digits)], 2)
    a, b = (rng.randrange(10 ** (length - 1), 10**length) for length in lengths)
    return f"{a}+{b}", str(a + b)


_DEMOS = {
    "digits": (_digits, "solvers.png"),
    "sudoku": (_sudoku, "sudoku.png"),
    "sums": (_sums, "sums.png"),
}
