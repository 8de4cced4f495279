"""Train and test the contenders of a study through the `odeformer` command.

    python -m experiments.run fashion_mnist --data.path data

A study is a folder with `config.yaml`, a recipe for `odeformer fit`, and `contenders.yaml`, the
flags by which each contender differs from it. There, the word `ordinary` stands for the flags of
ordinary Pre-LN layers, and `classic` for those of the classic block and optimiser. Each result
replaces its row in the study's `results.csv`. An interrupted run goes on.

    python -m experiments.run fashion_mnist --only ode --trial="--model.lr 0.01"

A trial adds flags, is scored on validation data alone, and gets a row in `trials.csv`.
"""

import argparse
import io
import json
import re
import statistics
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path

import torch
import yaml

import odeformer as of
from experiments.measure import device_name
from experiments.tables import Row, read_rows, write_rows
from odeformer.cli import main as command
from odeformer.runs.folder import Folder
from odeformer.transformer.saving import read_notes

HERE = Path(__file__).parent
ORDINARY = "--model.block sequential --model.time_conditioning false --model.solver.method euler"
CLASSIC = """--model.activation gelu --model.zero_init false --model.rotary null
--model.convolution null --model.optimizer adamw --model.schedule cosine"""


def odeformer(*words: object) -> str:
    with redirect_stdout(io.StringIO()) as out:
        if status := command.main([str(word) for word in words]):
            raise SystemExit(status)
    return out.getvalue()


def expanded(flags: str | None) -> list[str]:
    return (flags or "").replace("ordinary", ORDINARY).replace("classic", CLASSIC).split()


def contenders_of(study: Path) -> dict[str, list[object]]:
    """The words after `fit` for each."""
    listed = yaml.safe_load((study / "contenders.yaml").read_bytes())
    return {name: ["--config", study / "config.yaml", *expanded(f)] for name, f in listed.items()}


def measure(run: Path, test: bool = True) -> Row:
    log = Folder(run).metrics()
    row: Row = {"parameters": sum(weight.numel() for weight in of.load(run).parameters())}
    row["updates"] = int(log[-1]["step"])
    row["device"] = device_name("cuda" if torch.cuda.is_available() else "cpu")
    if errors := [float(r["train/gradient_error"]) for r in log if r.get("train/gradient_error")]:
        row |= {"median_gradient_error": statistics.median(errors)}
        row |= {"worst_gradient_error": max(errors)}
    validation = json.loads(read_notes(run)["validation"])
    figures = {f"val_{name}": value for name, value in validation.items() if name != "nfe"}
    figures |= json.loads(odeformer("test", run, "--json")) if test else {}
    return row | {name: value for name, value in figures.items() if isinstance(value, int | float)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("study")
    parser.add_argument("--only", nargs="+", help="these contenders alone")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--trial", help="flags to try")
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="where to keep the runs")
    arguments, flags = parser.parse_known_args()
    study, trial = HERE / arguments.study, arguments.trial
    contenders = contenders_of(study)
    table = study / ("results.csv" if trial is None else "trials.csv")
    for name, seed in product(arguments.only or contenders, arguments.seeds):
        key = {"contender": name, "seed": str(seed)} | ({} if trial is None else {"trial": trial})
        folder = name if trial is None and not seed else re.sub(r"\W+", "-", " ".join(key.values()))
        run = arguments.runs / study.name / folder
        words = [*contenders[name], *expanded(trial), *flags, "--seed_everything", seed]
        odeformer("fit", *words, "--out", run, "--resume")
        others = [row for row in read_rows(table) if not key.items() <= row.items()]
        rows = [*others, key | measure(run, test=trial is None)]
        write_rows(table, [row for one in contenders for row in rows if row["contender"] == one])


if __name__ == "__main__":
    main()
