"""Train and test the contenders of a study through the `odeformer` command.

    python experiments/run.py fashion_mnist --data.path data

A study is a folder with `config.yaml`, a recipe for `odeformer fit`, and `contenders.yaml`, the
flags by which each contender differs from it. Each result replaces its row in the study's
`results.csv`. A run that was interrupted goes on where it stopped.
"""

import argparse
import csv
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import yaml
from safetensors import safe_open

HERE = Path(__file__).parent


def odeformer(*words: object) -> str:
    command = [sys.executable, "-m", "odeformer", *map(str, words)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def read_rows(path: Path) -> list[dict[str, Any]]:
    if not path.exists():
        return []
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write_rows(path: Path, rows: list[dict[str, Any]]) -> None:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        for row in rows:
            writer.writerow({k: f"{v:.5g}" if isinstance(v, float) else v for k, v in row.items()})


def measure(run: Path) -> dict[str, Any]:
    with safe_open(run / "model.safetensors", "np") as weights:
        names = weights.keys()
        parameters = sum(weights.get_tensor(name).size for name in names)
        validation = json.loads(weights.metadata()["validation"])
    log = read_rows(run / "metrics.csv")
    row = {"parameters": parameters, "minutes": float(log[-1]["seconds"]) / 60}
    if errors := [float(r["train/gradient_error"]) for r in log if r.get("train/gradient_error")]:
        row |= {"median_gradient_error": sorted(errors)[len(errors) // 2]}
        row |= {"worst_gradient_error": max(errors)}
    row |= {f"val_{name}": value for name, value in validation.items() if name != "nfe"}
    return row | json.loads(odeformer("test", run, "--json"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("study")
    parser.add_argument("--only", nargs="+", help="these contenders alone")
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="where to keep the runs")
    arguments, flags = parser.parse_known_args()
    study = HERE / arguments.study
    contenders = yaml.safe_load((study / "contenders.yaml").read_bytes())
    for name in arguments.only or contenders:
        run = arguments.runs / study.name / name
        own = (contenders[name] or "").split()
        odeformer("fit", "--config", study / "config.yaml", *own, *flags, "--out", run, "--resume")
        new = {"contender": name, **measure(run)}
        rows = {row["contender"]: row for row in [*read_rows(study / "results.csv"), new]}
        write_rows(study / "results.csv", [rows[name] for name in contenders if name in rows])


if __name__ == "__main__":
    main()
