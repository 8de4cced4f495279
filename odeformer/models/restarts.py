"""Shaking a state that is stuck, and keeping the surest of an input's attempts."""

import math
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

_PATTERNS = 4099  # a prime


class Attempts:
    """Each input's answer: that of its latest round, unless an attempt that has ended was surer."""

    logits: Tensor
    log_sure: Tensor

    def __init__(self, count: int, device: torch.device) -> None:
        self.restarted = torch.zeros(count, dtype=torch.bool, device=device)
        self._ended: list[Tensor] = []

    def note(self, rows: Tensor, logits: Tensor, log_sure: Tensor) -> None:
        """The first round has all the rows."""
        if not self._ended:
            self.logits, self.log_sure = logits.clone(), log_sure.clone()
            self._ended = [logits.clone(), torch.full_like(log_sure, -math.inf)]
        self.logits[rows], self.log_sure[rows] = logits, log_sure
        worse = rows[self._ended[1][rows] > log_sure]
        self.logits[worse], self.log_sure[worse] = self._ended[0][worse], self._ended[1][worse]

    def end(self, rows: Tensor) -> None:
        self.restarted[rows] = True
        self._ended[0][rows], self._ended[1][rows] = self.logits[rows], self.log_sure[rows]


def noise_at(count: int, shape: Sequence[int], like: Tensor) -> Tensor:
    """(cells, dim). It depends on the round and the cell's place alone, not on the batch."""
    cells = torch.arange(math.prod(shape))
    places = cells // shape[-1] * 67 + cells % shape[-1] + 1
    stride = 1 + count * 2654435761 % (_PATTERNS - 1)
    return _patterns(like.shape[-1])[places * stride % _PATTERNS].to(like)


@cache
def _patterns(dim: int) -> Tensor:
    return torch.randn(_PATTERNS, dim, generator=torch.Generator().manual_seed(0))
