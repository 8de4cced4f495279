"""A looped run's loss under other counts of rounds, and the time that generation takes.

python -m experiments.looped.compute runs/looped/looped
"""

import argparse
import json
from functools import partial
from pathlib import Path

import numpy as np
import torch

import odeformer as of
from experiments.measure import interleaved
from experiments.run import odeformer
from experiments.tables import Row, publish

WAYS = [(1, 0), (2, 0), (4, 0), (6, 0), (32, 0), (32, 0.3), (32, 0.1)]


def losses(run: Path) -> list[Row]:
    rows = []
    for most, settle in WAYS:
        flags = ["--rounds", most, "--settle", settle, "--data.batch_size", 128, "--json"]
        figures = json.loads(odeformer("validate", run, *flags))
        rows.append({"most": most, "settle": settle} | {n: figures[n] for n in ("loss", "rounds")})
    return rows


def times(run: Path) -> list[Row]:
    """Of 200 tokens after one prompt, as a ratio to 8 rounds for each."""
    write = partial(of.load(run).generate, "ROMEO:\n", 200, seed=0)
    ways = [(8, 0), (32, 0.3), (32, 0.1)]
    seconds = interleaved({way: partial(write, rounds=way[0], settle=way[1]) for way in ways}, 5)
    ratios = [float(np.median(seconds[way] / seconds[ways[0]])) for way in ways]
    return [{"most": m, "settle": s, "ratio": r} for (m, s), r in zip(ways, ratios, strict=True)]


@torch.no_grad()
def by_difficulty(run: Path) -> list[Row]:
    """The rounds of a first batch's tokens, in quarters by the entropy of what they predict."""
    opened = of.Run(run, {"data": {"batch_size": 128}})
    model, ids = opened.task.model, opened.batch("val")[:, :-1].clamp(min=0)
    states, rounds = model.read(ids, None, model.rounds_for(32, 0.1))
    logits = model.head(states, model.embedding)
    entropy, order = torch.distributions.Categorical(logits=logits).entropy().flatten().sort()
    quarters = zip(entropy.chunk(4), rounds.flatten()[order].float().chunk(4), strict=True)
    return [{"entropy": float(e.mean()), "rounds": float(r.mean())} for e, r in quarters]


if __name__ == "__main__":
    tables = {table.__name__: table for table in (losses, times, by_difficulty)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--only", nargs="+", choices=tables, default=list(tables))
    arguments = parser.parse_args()
    for name in arguments.only:
        publish(Path(__file__).with_name(f"{name}.csv"), tables[name](arguments.run))
