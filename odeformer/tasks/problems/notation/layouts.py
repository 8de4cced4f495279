"""Where an input and its answer lie among the model's cells, and the loss that goes with that.

A layout takes the ids of symbols as (rows, columns). The id 0 is an empty cell.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from odeformer.errors import UsageError
from odeformer.tasks.problems.notation.ctc import ctc_losses

Pairs = Sequence[tuple[np.ndarray, np.ndarray]]  # inputs with their targets

PADDING = -1
_MOST_STRETCH = 8
_MOST_SPELT = 20_000  # symbols of a target under CTC, whose time grows with their square
_MOST_PARTS = 5


class NoRoom(UsageError):
    """A symbol that the model lacks, or an answer of a size that it cannot write."""


@dataclass(frozen=True, kw_only=True)
class Cells:
    """Each symbol of the answer stands under its input.

    Attributes:
        spare: The rows and columns that are added for an answer which outgrows its input.
        backwards: Whether the answer is written from its end.
        tracks: The ids that each cell reads.
    """

    name: ClassVar[str] = "cells"
    spare: Sequence[int] = (0, 0)
    backwards: bool = False
    tracks: int = 1

    @classmethod
    def fitted(cls, pairs: Pairs, symbols: Sequence[str]) -> "list[Cells]":
        """Its variants that can hold these examples, whose inputs have those symbols."""
        growth = np.max([np.subtract(wanted.shape, given.shape) for given, wanted in pairs], 0)
        return [cls(spare=growth.clip(min=0).tolist())]

    def size(self, given: np.ndarray) -> tuple[int, int]:
        return given.shape[0] + self.spare[0], given.shape[1] + self.spare[1]

    def input_cells(self, given: np.ndarray, where: str) -> np.ndarray:
        """(rows, columns), and then the tracks if there are several."""
        return _filled(given, self.size(given))

    def target_cells(self, wanted: np.ndarray, size: tuple[int, int]) -> np.ndarray | None:
        """None if it does not fit."""
        if wanted.shape[0] > size[0] or wanted.shape[1] > size[1]:
            return None
        return _filled(wanted[:, ::-1] if self.backwards else wanted, size)

    @staticmethod
    def answer(logits: Tensor, real: Tensor) -> Tensor:
        """(batch, cells): what the logits say, in the form of the targets. -1 is padding."""
        return logits.argmax(-1).masked_fill(~real, -1)

    @staticmethod
    def losses(logits: Tensor, targets: Tensor, real: Tensor) -> Tensor:
        """Each example's, summed over its cells. A negative target has none."""
        chosen = logits.log_softmax(-1).gather(2, targets.clamp(min=0)[..., None])[..., 0]
        return -torch.where(targets >= 0, chosen, 0).sum(1)

    @classmethod
    def wrong_cells(cls, logits: Tensor, targets: Tensor, real: Tensor) -> Tensor:
        return ((targets != PADDING) & (cls.answer(logits, real) != targets)).sum(1)

    @classmethod
    def scores(
        cls, logits: Tensor, targets: Tensor, real: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Means in which each example counts the same, and which examples are wholly right."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        wrong, cells = cls.wrong_cells(logits, targets, real), (targets != PADDING).sum(1)
        return {
            "loss": (cls.losses(logits, targets, real) / cells.clamp(min=1)).mean(),
            "accuracy": (wrong == 0).float().mean(),
            "cell_accuracy": 1 - (wrong / cells.clamp(min=1)).mean(),
        }, wrong == 0


@dataclass(frozen=True, kw_only=True)
class Free(Cells):
    """The answer follows the input's order at its own pace, as in CTC (Graves et al., 2006).

    Each input symbol has `tracks` cells, and stands in another track in each. The answer is what
    the cells say, once repeats are merged and empty cells are dropped.
    """

    name: ClassVar[str] = "free"

    @classmethod
    def fitted(cls, pairs: Pairs, symbols: Sequence[str]) -> list[Cells]:
        lengths, needed = np.array([(given.size, _spelt(wanted)) for given, wanted in pairs]).T
        stretch = max(2, math.ceil(np.quantile(needed / lengths, 0.99)))
        spare = max(0, int((needed - stretch * lengths).max()))
        holds = stretch <= _MOST_STRETCH and max(one.size for _, one in pairs) <= _MOST_SPELT
        return [cls(spare=(0, spare), tracks=stretch)] if holds else []

    def size(self, given: np.ndarray) -> tuple[int, int]:
        return 1, self.tracks * given.size + self.spare[1]

    def input_cells(self, given: np.ndarray, where: str) -> np.ndarray:
        cells = np.kron(given.T, np.eye(self.tracks, dtype=given.dtype))
        return _filled(cells, (self.size(given)[1], self.tracks))[None]

    def target_cells(self, wanted: np.ndarray, size: tuple[int, int]) -> np.ndarray | None:
        if wanted.size > _MOST_SPELT:
            raise UsageError(
                f"A target has {wanted.size:,} symbols, and under layout=free the most for a loss "
                f"is {_MOST_SPELT:,}. Leave it out, or give its input to odeformer predict."
            )
        return _filled(wanted, size) if _spelt(wanted) <= size[1] else None

    @staticmethod
    def answer(logits: Tensor, real: Tensor) -> Tensor:
        best = logits.argmax(-1)
        dropped = (best == 0) | (best == F.pad(best, (1, -1))) | ~real
        order = dropped.int().argsort(dim=1, stable=True)
        return best.masked_fill(dropped, 0).gather(1, order).masked_fill(~real, -1)

    @staticmethod
    def losses(logits: Tensor, targets: Tensor, real: Tensor) -> Tensor:
        lengths = (targets > 0).sum(1)
        losses = ctc_losses(logits.log_softmax(-1), targets.clamp(min=0), real.sum(1), lengths)
        return torch.where(lengths > 0, losses, 0)


@dataclass(frozen=True, kw_only=True)
class Ends(Cells):
    """The input's parts lie side by side, and each is read from both of its ends.

    A part has a track for each direction, and one for the separator that comes before it.
    """

    name: ClassVar[str] = "ends"
    separators: Sequence[int] = ()

    @classmethod
    def fitted(cls, pairs: Pairs, symbols: Sequence[str]) -> list[Cells]:
        separators = _separators([given for given, _ in pairs], symbols)
        parts = [_parts(given, separators) for given, _ in pairs]
        longest = np.array([max(len(part) for _, part in own) for own in parts])
        growth = np.array([wanted.size for _, wanted in pairs]) - longest
        spare, tracks = (0, max(0, int(growth.max()))), 3 * max(map(len, parts)) - 1
        # Where one part is as long as its answer, to turn that round only mirrors the problem.
        ways = (True, False) if separators or growth.any() else (False,)
        return [
            cls(spare=spare, backwards=way, tracks=tracks, separators=separators) for way in ways
        ]

    def size(self, given: np.ndarray) -> tuple[int, int]:
        longest = max(len(part) for _, part in _parts(given, self.separators))
        return 1, max(1, longest + self.spare[1])

    def input_cells(self, given: np.ndarray, where: str) -> np.ndarray:
        parts, most = _parts(given, self.separators), (self.tracks + 1) // 3
        if len(parts) > most:
            raise NoRoom(f"{where} has {len(parts)} parts, and training saw at most {most}.")
        cells = np.zeros((self.size(given)[1], 3 * most), given.dtype)
        for n, (separator, part) in enumerate(parts):
            cells[:, 3 * n] = separator
            cells[: len(part), 3 * n + 1] = part
            cells[: len(part), 3 * n + 2] = part[::-1]
        return cells[None, :, 1:]


LAYOUTS: dict[str, type[Cells]] = {layout.name: layout for layout in (Cells, Free, Ends)}


def _filled(ids: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    cells = np.zeros(size, ids.dtype)
    cells[: ids.shape[0], : ids.shape[1]] = ids
    return cells


def _spelt(wanted: np.ndarray) -> int:
    """The cells that an answer takes under CTC, with an empty one between equal symbols."""
    return wanted.size + int((wanted[0, 1:] == wanted[0, :-1]).sum())


def _separators(inputs: list[np.ndarray], symbols: Sequence[str]) -> list[int]:
    """The signs that cut nearly every input into a few parts, if there are such."""
    signs = [n for n, symbol in enumerate(symbols) if symbol and not any(map(str.isalnum, symbol))]
    counts = np.array([np.bincount(given[0], minlength=len(symbols))[signs] for given in inputs])
    few = counts.max(0) < _MOST_PARTS
    cuts = counts[:, few].sum(1)
    usable = cuts.max() < _MOST_PARTS and (cuts > 0).mean() > 0.9
    return np.array(signs)[few].tolist() if usable else []


def _parts(given: np.ndarray, separators: Sequence[int]) -> list[tuple[int, list[int]]]:
    """Each with the separator before it."""
    parts: list[tuple[int, list[int]]] = [(0, [])]
    for symbol in given[0].tolist():
        if symbol in separators:
            parts.append((symbol, []))
        else:
            parts[-1][1].append(symbol)
    return parts
