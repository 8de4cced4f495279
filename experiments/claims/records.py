"""A study's tables. `runs.csv` and `curves.csv` gain a contender's rows once it is trained."""

import math
import statistics
from pathlib import Path

import numpy as np

from experiments.claims.study import parts_of, suffix
from experiments.claims.training import Contender
from experiments.tables import Row, read_rows, write_rows
from odeformer.runs.folder import Folder

POINTS = 12  # of a curve


def table(study: Path, name: str, size: str) -> Path:
    return study / f"{name}{suffix(size)}.csv"


def rows_of(study: Path, name: str, size: str) -> list[Row]:
    return read_rows(table(study, name, size))


def summary(study: Path, size: str) -> list[Row]:
    """Each contender's test figure over the seeds that did not diverge, with its costs."""
    runs, costs, rows = rows_of(study, "runs", size), rows_of(study, "costs", size), []
    for part, entry in parts_of(study).items():
        for name in entry["contenders"]:
            named = {"part": part, "contender": name}
            chosen = [run for run in runs if named.items() <= run.items() and run["chosen"]]
            figures = [float(run[entry["figure"]]) for run in chosen if not run.get("diverged")]
            if not chosen:
                raise SystemExit(f"{name} of {study.name} is not trained yet. Run every stage.")
            row = named | {key: chosen[0][key] for key in ("parameters", "rate")}
            row |= {"figure": entry["figure"], "seeds": len(figures)}
            row["mean"] = statistics.mean(figures) if figures else math.nan
            row["sd"] = statistics.stdev(figures) if len(figures) > 1 else math.nan
            rows.append(row | next((c for c in costs if named.items() <= c.items()), {}))
    return rows


def record(study: Path, size: str, contender: Contender, runs: list[Row]) -> None:
    if parts_of(study)[contender.part].get("curves"):
        _replace(table(study, "curves", size), contender, _curve(contender, runs))
    _replace(table(study, "runs", size), contender, runs)


def _curve(contender: Contender, runs: list[Row]) -> list[Row]:
    """The training loss, as a mean over the seeds and over the updates since the last point."""
    kept = [run for run in runs if run.get("chosen") and not run.get("diverged")]
    logs = [Folder(contender.folder(run["rate"], run["seed"])).metrics() for run in kept]
    if not logs:
        return []
    losses = [
        {int(r["step"]): float(r["train/loss"]) for r in log if r["train/loss"]} for log in logs
    ]
    return [
        {
            "part": contender.part,
            "contender": contender.name,
            "updates": int(window[-1]),
            "loss": float(np.mean([loss[step] for loss in losses for step in window])),
        }
        for window in np.array_split(sorted(set.intersection(*map(set, losses))), POINTS)
    ]


def _replace(path: Path, contender: Contender, rows: list[Row]) -> None:
    own = (contender.part, contender.name)
    others = [row for row in read_rows(path) if (row["part"], row["contender"]) != own]
    write_rows(path, others + rows)
