"""Sudoku, for more and more rounds."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from odeformer.cli.demos.training import trained
from odeformer.diagnostics.plots import draw_rounds, save_figure
from odeformer.files.output import report
from odeformer.tasks.problems.drawings import draw_answer

_SUDOKU = """
--model Reasoning --model.dim 72 --model.heads 3 --model.activation relu2
--model.solver.method leapfrog --model.solver.gradient reversible --model.patience 16
--model.verify false --data Sudoku --trainer.max_steps 1500 --trainer.devices 1
"""

_ROUNDS = (1, 2, 4, 8, 16, 64, 256)

_CANDIDATES = 20  # puzzles, of which the one that took longest to solve is drawn

PICTURE = "sudoku.png"


def show(arguments: Namespace, out: Path) -> None:
    print("Learning Sudoku from generated puzzles, one round an update, in constant memory.")
    opened = trained(arguments, _SUDOKU, out)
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
    save_figure(figure, out / PICTURE)
    print(f"\nThe picture is {out / PICTURE}. Next, try a puzzle of your own:")
    print(f"odeformer predict {out} {answer.input} --plot mine.png")
