"""A round of `Reasoning` under `near`: against plain PyTorch, and at growing sizes.

OMP_NUM_THREADS=1 python -m experiments.speed.near
"""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import odeformer as of
from experiments.measure import Work, interleaved
from experiments.tables import Row, publish
from odeformer.diagnostics.memory import peak_bytes

DIM, STEPS, SYMBOLS = 48, 8, 12
UPDATES = {"16 sums of 14 cells": (16, 14), "16 mazes of 11 × 11": (16, 11, 11)}
CELLS = (1_024, 10_000, 99_856)


class ByHand(nn.Module):
    """The network that one would write for this alone: a convolution and an MLP, repeated."""

    def __init__(self, grid: bool) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(SYMBOLS, DIM), nn.Linear(DIM, SYMBOLS)
        self.norm = nn.LayerNorm(DIM)
        self.conv = nn.Conv2d(DIM, DIM, (3 if grid else 1, 3), padding="same")
        self.mlp = nn.Sequential(nn.Linear(DIM, 2 * DIM), nn.GELU(), nn.Linear(2 * DIM, DIM))

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embed(ids if ids.ndim == 3 else ids[:, None])
        for _ in range(STEPS):
            h = self.norm(x)
            x = x + self.mlp(h + self.conv(h.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 2), ids.flatten())


def task(**settings: Any) -> Any:
    return of.Reasoning(SYMBOLS, reach="near", dim=DIM, depth=STEPS, activation="gelu", **settings)


def training(name: str, shape: tuple[int, ...]) -> Row:
    """Forward and backward. Ours includes its feedback, its noise and its confidence."""
    ids, grid = torch.randint(SYMBOLS, shape), len(shape) == 3
    ours, plain = task(grid=grid), ByHand(grid)
    works: dict[object, Work] = {
        "ours": lambda: ours.objective(ours.round((ids, ids), None)).backward(),
        "plain": lambda: plain(ids).backward(),
    }
    seconds = interleaved(works, 21)
    ratio = np.median(seconds["ours"] / seconds["plain"])
    return {"case": name, "ms": 1000 * np.median(seconds["ours"]), "to_plain": ratio}


@torch.no_grad()
def using(kind: str) -> list[Row]:
    """One round on one input, in which every cell moves. A graph has four edges for each node."""
    model, works = task(**{kind: True}).model.eval(), {}
    for cells in CELLS:
        shape = [round(cells**0.5)] * 2 if kind == "grid" else [cells]
        edges = torch.randint(cells, (1, 4 * cells, 2)) if kind == "graph" else None
        works[cells] = partial(model, torch.randint(SYMBOLS, (1, *shape)), edges=edges)
    seconds = interleaved(works, 3)
    return [
        {"case": f"a {kind} of {cells} cells", "ms": 1000 * np.median(seconds[cells])}
        | {"mb": peak_bytes(work, torch.device("cpu")) / 1e6}
        for cells, work in works.items()
    ]


if __name__ == "__main__":
    rows = [training(name, shape) for name, shape in UPDATES.items()]
    publish(Path(__file__).with_name("near.csv"), rows + using("grid") + using("graph"))
