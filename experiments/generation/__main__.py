"""Generating 256 tokens with the cache of keys and values, and without it.

python -m experiments.generation
"""

from functools import partial
from pathlib import Path

import numpy as np
import torch

import odeformer as of
from experiments.measure import interleaved
from experiments.tables import publish

TOKENS, ROUNDS = 256, 3
CASES = [(160, 1), (160, 4), (384, 1)]  # width and batch; 160 is the task's default


def main() -> None:
    rows = []
    for dim, batch in CASES:
        torch.manual_seed(0)
        model = of.LanguageModeling(65, TOKENS, dim=dim, heads=dim // 32).model.eval()
        generate = partial(model.generate, torch.randint(65, (batch, 1)), TOKENS, temperature=0)
        seconds = interleaved({on: partial(generate, cache=on) for on in (True, False)}, ROUNDS)
        row = {"dim": dim, "batch": batch, "cached_s": np.median(seconds[True])}
        row["uncached_s"] = np.median(seconds[False])
        rows.append(row | {"speedup": np.median(seconds[False] / seconds[True])})
    publish(Path(__file__).with_name("results.csv"), rows)


if __name__ == "__main__":
    main()
