"""Train and test the contenders of a study through the `odeformer` command.

    python -m experiments.run fashion_mnist --data.path data

A study is a folder with `config.yaml`, a recipe for `odeformer fit`, and `contenders.yaml`, the
flags by which each contender differs from it. There, the word `ordinary` stands for the flags of
ordinary Pre-LN layers, and every contender gets the best of `learning_rates` on validation data.
Each result replaces its row in the study's `results.csv`. An interrupted run goes on.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
import yaml
from safetensors import safe_open
from safetensors.numpy import load_file

from experiments.tables import read_rows, write_rows

HERE = Path(__file__).parent
ORDINARY = "--model.block sequential --model.time_conditioning false --model.solver.method euler"


def odeformer(*words: object) -> str:
    command = [sys.executable, "-m", "odeformer", *map(str, words)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def settings(study: Path) -> dict[str, Any]:
    return yaml.safe_load((study / "contenders.yaml").read_bytes())


def contenders(study: Path) -> list[str]:
    return [name for name in settings(study) if name != "learning_rates"]


def validation(run: Path) -> dict[str, float]:
    with safe_open(run / "model.safetensors", "np") as weights:
        return json.loads(weights.metadata()["validation"])


def shortfall(run: Path) -> float:
    """Lower is better."""
    figures = validation(run)
    return -figures.get("bleu", figures.get("accuracy", -figures["loss"]))


def measure(run: Path) -> dict[str, Any]:
    log = read_rows(run / "metrics.csv")
    row = {
        "lr": yaml.safe_load((run / "config.yaml").read_bytes())["model"]["init_args"]["lr"],
        "parameters": sum(w.size for w in load_file(run / "model.safetensors").values()),
        "minutes": float(log[-1]["seconds"]) / 60,
        "processor": torch.cpu.get_capabilities()["cpu_name"],
        "threads": torch.get_num_threads(),
    }
    if errors := [float(r["train/gradient_error"]) for r in log if r.get("train/gradient_error")]:
        row |= {"median_gradient_error": statistics.median(errors)}
        row |= {"worst_gradient_error": max(errors)}
    row |= {f"val_{name}": value for name, value in validation(run).items() if name != "nfe"}
    return row | json.loads(odeformer("test", run, "--json"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("study")
    parser.add_argument("--only", nargs="+", help="these contenders alone")
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="where to keep the runs")
    arguments, flags = parser.parse_known_args()
    study = HERE / arguments.study
    for name in arguments.only or contenders(study):
        tried = []
        for rate in settings(study).get("learning_rates", [None]):
            run = arguments.runs / study.name / (name if rate is None else f"{name}-{rate}")
            own = (settings(study)[name] or "").replace("ordinary", ORDINARY).split()
            own += [] if rate is None else ["--model.lr", rate]
            odeformer(
                "fit", "--config", study / "config.yaml", *own, *flags, "--out", run, "--resume"
            )
            tried.append(run)
        new = {"contender": name, **measure(min(tried, key=shortfall))}
        rows = {row["contender"]: row for row in [*read_rows(study / "results.csv"), new]}
        write_rows(study / "results.csv", [rows[n] for n in contenders(study) if n in rows])


if __name__ == "__main__":
    main()
