"""The test accuracy of `odeformer demo` over seeds, under its own solver and under dopri5.

python -m experiments.demo
"""

import argparse
import json
from pathlib import Path

import torch

from experiments.run import measure, odeformer
from experiments.tables import Row, publish
from odeformer.cli.demos.digits import RECIPE


def train(seed: int, run: Path) -> Row:
    odeformer("fit", *RECIPE.split(), "--seed_everything", seed, "--out", run, "--resume")
    adaptive = json.loads(odeformer("test", run, "--json", "--solver.method", "dopri5"))
    row = {"seed": seed, "threads": torch.get_num_threads(), **measure(run)}
    return row | {"dopri5_accuracy": adaptive["accuracy"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="where to keep the runs")
    arguments = parser.parse_args()
    rows = [train(seed, arguments.runs / "demo_seeds" / str(seed)) for seed in arguments.seeds]
    publish(Path(__file__).with_name("results.csv"), rows)


if __name__ == "__main__":
    main()
