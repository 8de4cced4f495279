"""Short sums, and then far longer ones."""

import random
from argparse import Namespace
from pathlib import Path

import numpy as np

from odeformer.cli.demos.training import trained
from odeformer.diagnostics.plots import save_figure
from odeformer.files.output import report
from odeformer.files.safe import outputs
from odeformer.files.writing import write_table
from odeformer.tasks.problems.drawings import answers_figure

_SUMS = """
--model Reasoning --model.layout ends --model.backwards true --model.reach near
--data Puzzles --trainer.max_steps 2000 --trainer.devices 1
"""

_SUMS_TESTED = {12: 500, 30: 200, 100: 200}

PICTURE = "sums.png"


def show(arguments: Namespace, out: Path) -> None:
    print("Learning to add from a table of sums with up to 12 digits.")
    rng, table = random.Random(0), out / "sums.csv"
    rows = [_sum(rng.randint(1, 12), rng) for _ in range(10_000)]
    with outputs([table], "demo", arguments.overwrite):
        write_table(table, [("input", "target"), *dict(rows).items()], marked=False)
    model = trained(arguments, _SUMS, out, f"--data.path={table}").task.model

    print("\nThe same weights on new sums, far longer than any that it has seen:")
    results = []
    for digits, count in _SUMS_TESTED.items():
        problems, targets = zip(*[_sum(digits, rng) for _ in range(count)], strict=True)
        answers = model.answers(problems)
        right = np.array([one.output for one in answers]) == targets
        confident = ~np.array([one.unsure for one in answers])
        shares = {"right": right, "confident": confident, "confident and wrong": confident & ~right}
        row = {f"percent {name}": 100 * float(cases.mean()) for name, cases in shares.items()}
        results.append({"digits": digits, "sums": count, **row})
    report(arguments, results)
    (answer,) = model.answers([_sum(30, rng)[0]])
    save_figure(answers_figure(model, [answer]), out / PICTURE)
    print(f"\nThe picture is {out / PICTURE}. Next, try a sum of your own:")
    print(f"odeformer predict {out} {_sum(100, rng)[0]}")


def _sum(digits: int, rng: random.Random) -> tuple[str, str]:
    """One number has so many digits, and the other at most as many."""
    lengths = rng.sample([digits, rng.randint(1, digits)], 2)
    a, b = (rng.randrange(10 ** (length - 1), 10**length) for length in lengths)
    return f"{a}+{b}", str(a + b)
