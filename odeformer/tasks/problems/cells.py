"""The parts of a reasoner around its transformer."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class CellEmbedding(nn.Module):
    """The symbol in each of a cell's tracks; on a grid of one `size`, also its row and column."""

    def __init__(
        self, count: int, tracks: int, dim: int, size: Sequence[int] | None, norm: nn.Module
    ) -> None:
        super().__init__()
        self.count, self.tracks = count, tracks
        self.symbols = nn.Parameter(torch.randn(tracks * count, dim))
        self.rows = None if size is None else nn.Parameter(torch.randn(size[0], dim) / 2)
        self.columns = None if size is None else nn.Parameter(torch.randn(size[1], dim) / 2)
        self.norm = norm

    def forward(self, ids: Tensor) -> Tensor:
        first = self.count * torch.arange(self.tracks, device=ids.device)
        x = F.embedding((ids if self.tracks > 1 else ids[..., None]) + first, self.symbols).sum(-2)
        if self.rows is not None and self.columns is not None:
            x = x + self.rows[:, None] + self.columns
        return self.norm(x)


class Halting(nn.Module):
    """For each cell, the logarithm of the probability that it is right.

    That is the probability of its symbol with a learned correction, since errors come together.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.hidden, self.out = nn.Linear(dim + 1, 32), nn.Linear(32, 1)

    def forward(self, state: Tensor, chances: Tensor) -> Tensor:
        chances = chances.detach()[..., None].clamp(1e-4, 1 - 1e-4)
        odds = (chances / (1 - chances)).log()
        seen = torch.cat([state, odds.to(state.dtype)], -1)
        return F.logsigmoid(odds + self.out(F.gelu(self.hidden(seen))))[..., 0]


def marked(symbols: Tensor, count: int) -> Tensor:
    """One-hot booleans. A negative symbol marks none."""
    return symbols[..., None] == torch.arange(count, device=symbols.device)


def group_bias(grid: Sequence[int], box: Sequence[int], heads: int, device: torch.device) -> Tensor:
    """(heads, cells, cells): heads see in turn the rest of a row, of a column and of a box.

    Those left over see all three.
    """
    cells = torch.arange(grid[0] * grid[1], device=device)
    row, column = cells // grid[1], cells % grid[1]
    groups = torch.stack([row, column, row // box[0] * grid[1] + column // box[1]])
    same = (groups[:, :, None] == groups[:, None]) & (cells[:, None] != cells)
    union = same[0] | same[1] | same[2]
    seen = torch.stack([same[n % 3] if n < heads // 3 * 3 else union for n in range(heads)])
    return torch.where(seen, 0.0, -1e4)
