"""Score a study's trained contenders under other solvers, on validation data.

    python -m experiments.dial elastic_text

The study's `solvers.yaml` lists them, each as a method and its steps or tolerance. The figures go
to `solvers.csv`, and with the contenders as they were trained into `solvers.png`.
"""

import argparse
import json
from pathlib import Path

import yaml
from matplotlib.figure import Figure

from experiments.run import HERE, odeformer
from experiments.tables import Row, read_rows, write_rows


def score(run: Path, solver: str) -> Row:
    method, amount = solver.split()
    names = ["steps"] if amount.isdigit() else ["rtol", "atol"]
    flags = [f"--solver.method={method}", *[f"--solver.{name}={amount}" for name in names]]
    figures = json.loads(odeformer("validate", run, "--json", *flags))
    return {name: figures[name] for name in ("nfe", "loss", "accuracy") if name in figures}


def plot(rows: list[Row], trained: list[Row]) -> Figure:
    metric = "accuracy" if "accuracy" in rows[0] else "loss"
    figure = Figure(figsize=(7, 4.4), layout="constrained")
    axes = figure.add_subplot(xlabel="NFE (a line is Euler)", ylabel=f"validation {metric}")
    for n, name in enumerate(dict.fromkeys(row["contender"] for row in rows)):
        own = [row for row in rows if row["contender"] == name]
        for euler, style, label in ((True, ".-", name), (False, "*", None)):
            part = [row for row in own if row["solver"].startswith("euler") == euler]
            nfe, quality = ([float(row[key]) for row in part] for key in ("nfe", metric))
            axes.plot(nfe, quality, f"{style}C{n}", label=label)
    plain = [row for row in trained if row["contender"].startswith(("ordinary", "one-layer"))]
    nfe, quality = ([float(row[key]) for row in plain] for key in ("nfe", f"val_{metric}"))
    label = "discrete layers, trained at that depth" if plain else None
    axes.plot(nfe, quality, "sk", fillstyle="none", label=label)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study")
    parser.add_argument("--only", nargs="*", help="these contenders alone")
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="where the runs are")
    arguments = parser.parse_args()
    study = HERE / arguments.study
    solvers = yaml.safe_load((study / "solvers.yaml").read_bytes())
    for name in solvers if arguments.only is None else arguments.only:
        run = arguments.runs / study.name / name
        new = [{"contender": name, "solver": s, **score(run, s)} for s in solvers[name]]
        rows = [row for row in read_rows(study / "solvers.csv") if row["contender"] != name]
        write_rows(study / "solvers.csv", rows + new)
    figure = plot(read_rows(study / "solvers.csv"), read_rows(study / "results.csv"))
    figure.savefig(study / "solvers.png", dpi=100)


if __name__ == "__main__":
    main()
