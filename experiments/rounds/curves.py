"""The share solved against the most rounds, from one pass over each set of test data.

python -m experiments.rounds.curves RUN --out FILE.csv [--paths TABLE...] [--sizes 9 13 ...]
"""

import argparse
import csv
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import odeformer as of
from odeformer.diagnostics.drawings import rounds_figure
from odeformer.diagnostics.plots import save_figure


def history(model: Any, ids: Tensor, targets: Tensor, rounds: int, bar: float) -> Tensor:
    """(rounds, 3, inputs): whether each is right, whether it has halted, and whether it ran."""
    now, rows, past = torch.zeros(3, len(ids), dtype=torch.bool), torch.arange(len(ids)), []

    def watch(logits: Tensor, confidence: Tensor) -> None:
        nonlocal rows
        right = ((logits.argmax(-1) == targets[rows]) | (targets[rows] < 0)).flatten(1).all(1)
        stops = (confidence >= bar) & (bar < 1)
        now[2] = False
        now[:, rows] = torch.stack([right, stops, torch.ones_like(right)])
        past.append(now.clone())
        rows = rows[~stops]

    model.think(ids, rounds, bar, watch)
    now[2] = False
    return torch.stack(past + [now] * (rounds - len(past)))


def curve(model: Any, data: Any, rounds: int, bar: float, count: int) -> list[dict[str, Any]]:
    data.follow(model.spec)
    examples, start = data.part("test"), time.process_time()
    batches = torch.arange(min(count, len(examples))).split(8192 // max(examples.lengths))
    parts = [history(model, *examples.batch(rows.tolist()), rounds, bar) for rows in batches]
    seconds = round(time.process_time() - start, 1)
    right, halted, ran = torch.cat(parts, 2).unbind(1)
    return [
        {
            "rounds": most,
            "count": right.shape[1],
            "percent solved": round(100 * float(right[most - 1].float().mean()), 1),
            "halted right": int((halted & right)[most - 1].sum()),
            "halted wrong": int((halted & ~right)[most - 1].sum()),
            "mean rounds": round(float(ran[:most].sum()) / right.shape[1], 2),
            "seconds": seconds if most == rounds else None,
        }
        for most in (2**n for n in range(rounds.bit_length()))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("run", type=Path)
    add("--out", type=Path, required=True, help="a .csv file; the plot goes beside it")
    add("--paths", type=Path, nargs="*", default=[], help="folders with a test table")
    add("--sizes", type=int, nargs="*", default=[], help="of mazes")
    add("--rounds", type=int, default=64, help="a power of two")
    add("--confidence", type=float)
    add("--count", type=int, default=1000, help="the most inputs of each set")
    arguments = parser.parse_args()
    model = of.load(arguments.run)
    bar = arguments.confidence or model.config.confidence
    sets: dict[str, Any] = {path.name: of.Puzzles(str(path)) for path in arguments.paths}
    sets |= {f"{size} × {size}": of.Mazes(size) for size in arguments.sizes}
    curves: dict[str, Any] = {
        name: curve(model, data, arguments.rounds, bar, arguments.count)
        for name, data in sets.items()
    }
    rows = [{"data": name, **row} for name in curves for row in curves[name]]
    with arguments.out.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    if len(curves) > 1:
        save_figure(rounds_figure(curves, "percent solved"), arguments.out.with_suffix(".png"))


if __name__ == "__main__":
    main()
