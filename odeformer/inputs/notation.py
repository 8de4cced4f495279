"""How a problem and its answer are written, and their cells as ids."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from odeformer.errors import UsageError

Board = list[list[str]]  # rows of symbols; a sequence is one row

MOST_CELLS = 4096  # attention's cost grows with their square
MOST_SYMBOLS = 4096
EMPTY = ""  # a cell beyond the end of the input, or of the answer
PADDING = -1
_ROW_END = re.compile(r"[/\n]")


@dataclass(frozen=True, kw_only=True)
class Notation:
    """The model works on a canvas: the input's cells, and `spare` more for a longer answer.

    Attributes:
        inputs: The symbol of each input id.
        outputs: The symbol of each logit.
        words: Whether a symbol is a word, not a character.
        grid: Whether a text is a grid, with `/` between its rows.
        shape: The rows and columns of every input, which then needs no `/`.
        spare: The rows and columns by which an answer can outgrow its input.
    """

    blank: ClassVar[str] = EMPTY  # what is drawn as nothing
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    words: bool = False
    grid: bool = False
    shape: Sequence[int] | None = None
    spare: Sequence[int] = (0, 0)

    def board(self, text: str, where: str, *, answer: bool = False) -> Board:
        """The cells of a text. `where` names it in a message."""
        text = unicodedata.normalize("NFC", text).strip()
        lines = _ROW_END.split(text.strip("/").replace("/\n", "/")) if self.grid else [text]
        rows = [line.split() if self.words else list(line.strip()) for line in lines]
        cells = sum(map(len, rows))
        if not 0 < cells <= MOST_CELLS:
            raise UsageError(f"{where} has {cells} symbols. It needs from 1 to {MOST_CELLS}.")
        for n, row in enumerate(rows):
            if len(row) != len(rows[0]):
                raise UsageError(
                    f"{where} is a ragged grid: row {n + 1} has {len(row)} symbols, and row 1 has "
                    f"{len(rows[0])}. If / is only a symbol, train with --data.grid false."
                )
        if self.shape is None or (answer and len(rows) > 1):
            return rows
        height, width = self.shape
        if (len(rows), len(rows[0])) not in ((1, height * width), (height, width)):
            found = f"{len(rows)} rows of {len(rows[0])}" if len(rows) > 1 else str(cells)
            raise UsageError(
                f"{where} has {found} symbols, but the grid is {height} × {width}, or "
                f"{height * width} in a row."
            )
        flat = [symbol for row in rows for symbol in row]
        return [flat[start : start + width] for start in range(0, cells, width)]

    def fitted(self, pairs: Iterable[tuple[Board, Board]]) -> Self:
        """With the symbols and the spare cells that these inputs and targets need."""
        inputs, outputs, growth = set[str](), set[str](), set[tuple[int, int]]()
        for given, wanted in pairs:
            inputs.update(*given)
            outputs.update(*wanted)
            growth.add((len(wanted) - len(given), len(wanted[0]) - len(given[0])))
        if (count := max(len(inputs), len(outputs))) > MOST_SYMBOLS:
            raise UsageError(
                f"The problems have {count} different symbols, and the most is {MOST_SYMBOLS}. "
                "Write them in smaller parts, such as characters: --data.symbols characters"
            )
        spare = tuple(max(0, *along) for along in zip(*growth, strict=True))
        if growth != {spare}:
            outputs.add(EMPTY)
        return replace(
            self, inputs=(EMPTY, *sorted(inputs)), outputs=tuple(sorted(outputs)), spare=spare
        )

    def input_ids(self, given: Board, where: str) -> np.ndarray:
        return self._ids(given, self._canvas(given), self._numbers[0], where)

    def target_ids(self, given: Board, wanted: Board, where: str) -> np.ndarray:
        canvas, size = self._canvas(given), (len(wanted), len(wanted[0]))
        fits = size[0] <= canvas[0] and size[1] <= canvas[1]
        if size != canvas and not (fits and EMPTY in self.outputs):
            room, found = (" × ".join(map(str, s if self.grid else s[1:])) for s in (canvas, size))
            raise UsageError(
                f"{where} has {found} symbols, but for that input the model writes "
                f"{'at most ' * (EMPTY in self.outputs)}{room}. Train on such examples too."
            )
        return self._ids(wanted, canvas, self._numbers[1], where)

    def symbols(self, ids: np.ndarray) -> Board:
        """The symbols of an answer's canvas, without any padding."""
        rows = np.atleast_2d(ids).tolist()
        return [[self.outputs[n] for n in row if n >= 0] for row in rows if row[0] >= 0]

    def written(self, answer: Board, given: str) -> str:
        """The answer as a text, in the manner of the input."""
        gap = " " * self.words
        rows = [kept for row in answer if (kept := [symbol for symbol in row if symbol])]
        between = re.search(r"\s*[/\n]\s*", given.strip().strip("/")) if self.grid else None
        if between:
            end = between.group()
        elif self.shape is not None and list(map(len, rows)) == [self.shape[1]] * self.shape[0]:
            end = gap
        else:
            end = f"{gap}/{gap}"
        return end.join(gap.join(row) for row in rows)

    @cached_property
    def _numbers(self) -> list[dict[str, int]]:
        return [{s: n for n, s in enumerate(symbols)} for symbols in (self.inputs, self.outputs)]

    def _canvas(self, given: Board) -> tuple[int, int]:
        return len(given) + self.spare[0], len(given[0]) + self.spare[1]

    def _ids(
        self, board: Board, canvas: tuple[int, int], numbers: dict[str, int], where: str
    ) -> np.ndarray:
        ids = np.full(canvas, numbers.get(EMPTY, 0), np.int16)
        try:
            ids[: len(board), : len(board[0])] = [[numbers[s] for s in row] for row in board]
        except KeyError as error:
            known = [symbol for symbol in numbers if symbol]
            raise UsageError(
                f"{where} has the symbol {error.args[0]!r}, which training never saw there. The "
                f"symbols are: {' '.join(map(repr, known[:40]))}{' ...' * (len(known) > 40)}"
            ) from None
        return ids if self.grid else ids[0]


def stacked(canvases: Sequence[np.ndarray]) -> np.ndarray:
    """One batch, padded at the end of each axis."""
    size = np.max([canvas.shape for canvas in canvases], axis=0)
    batch = np.full((len(canvases), *size), PADDING, np.int64)
    for n, canvas in enumerate(canvases):
        batch[n][tuple(slice(length) for length in canvas.shape)] = canvas
    return batch
