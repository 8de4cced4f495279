"""How a problem and its answer are written, and their cells as ids."""

import json
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from odeformer.errors import UsageError
from odeformer.inputs.rows import Typed

Board = list[list[str]]  # rows of symbols; a sequence is one row

MOST_CELLS = 4096  # attention's cost grows with their square
MOST_SYMBOLS = 4096
EMPTY = ""  # a cell beyond the end of the input, or of the answer
PADDING = -1
UNWRITABLE = -2  # in a held-out target: a cell that no output gets right
_ROW_END = re.compile(r"[/\n]")
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")


class NoRoom(UsageError):
    """A symbol that the model lacks, or an answer of a size that it cannot write."""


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
        spaces: For inputs and for targets, whether a space at the end of a row is a symbol.
        lists: For inputs and for targets, whether they are written as JSON lists.
        symmetric: Whether turned and mirrored copies of a grid count as one problem.
    """

    blank: ClassVar[str] = EMPTY  # what is drawn as nothing
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    words: bool = False
    grid: bool = False
    shape: Sequence[int] | None = None
    spare: Sequence[int] = (0, 0)
    spaces: Sequence[bool] = (False, False)
    lists: Sequence[bool] = (False, False)
    symmetric: bool = False

    @classmethod
    def of(
        cls, columns: Sequence[Sequence[str]], words: bool, grid: bool | Sequence[int] | None
    ) -> Self:
        """That in which these inputs and targets are written, as yet without their symbols."""
        lists = tuple(map(_holds_lists, columns))
        if grid is None and lists[0]:
            grid = any(re.match(r"\s*\[\s*\[", text) for texts in columns for text in texts)
        elif grid is None:
            grid = sum(bool(_ROW_END.search(text)) for text in columns[0]) > len(columns[0]) / 2
        shape = None if isinstance(grid, bool) else tuple(grid)
        notation = cls(words=words, grid=bool(grid), shape=shape, lists=lists, symmetric=bool(grid))
        return replace(notation, spaces=tuple(map(notation._needs_spaces, columns)))

    def is_blank(self, text: str, *, answer: bool = False) -> bool:
        return not (text if self.spaces[answer] else text.strip())

    def board(self, text: str, where: str, *, answer: bool = False) -> Board:
        """The cells of a text. `where` names it in a message."""
        text = unicodedata.normalize("NFC", text)
        if self.lists[answer] and text.lstrip().startswith(("[", "{")):
            rows = _list_rows(text)
            if rows is None or (len(rows) > 1 and not self.grid):
                what = "symbols, or of rows of symbols" if self.grid else "symbols"
                raise UsageError(f"{where} must be a JSON list of {what}, such as [0, 1].")
        elif self.words:
            rows = [line.split() for line in self._lines(text.strip())]
        elif self.spaces[answer]:
            rows = [list(line) for line in self._lines(text.strip("\n"))]
        else:
            rows = [list(line.strip()) for line in self._lines(text.strip())]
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
        canvas = self._canvas(given)
        if canvas[0] * canvas[1] > MOST_CELLS:
            raise UsageError(
                f"{where} needs {canvas[0] * canvas[1]:,} cells, with room for the longest and "
                f"tallest targets of training, and the most is {MOST_CELLS:,}. Leave out the rows "
                "whose targets are far larger than their inputs."
            )
        return self._ids(given, canvas, self._numbers[0], where)

    def target_ids(self, given: Board, wanted: Board, where: str) -> np.ndarray:
        canvas, size = self._canvas(given), (len(wanted), len(wanted[0]))
        fits = size[0] <= canvas[0] and size[1] <= canvas[1]
        if size != canvas and not (fits and EMPTY in self.outputs):
            room, found = (" × ".join(map(str, s if self.grid else s[1:])) for s in (canvas, size))
            raise NoRoom(
                f"{where} has {found} symbols, but for that input the model writes "
                f"{'at most ' * (EMPTY in self.outputs)}{room}."
            )
        return self._ids(wanted, canvas, self._numbers[1], where)

    def unwritable_ids(self, given: Board, wanted: Board) -> tuple[np.ndarray, np.ndarray]:
        """An example without room, as far as it fits. Its last cell is never right."""
        height, width = canvas = self._canvas(given)
        ids, targets = np.zeros(canvas, np.int16), np.full(canvas, UNWRITABLE, np.int16)
        for (row, column), symbol in np.ndenumerate(given):
            ids[row, column] = self._numbers[0].get(symbol, 0)
        for (row, column), symbol in np.ndenumerate(np.array(wanted)[:height, :width]):
            targets[row, column] = self._numbers[1].get(symbol, UNWRITABLE)
        targets[-1, -1] = UNWRITABLE
        return (ids, targets) if self.grid else (ids[0], targets[0])

    def symbols(self, ids: np.ndarray) -> Board:
        """The symbols of an answer's canvas, without any padding."""
        rows = np.atleast_2d(ids).tolist()
        return [[self.outputs[n] for n in row if n >= 0] for row in rows if row[0] >= 0]

    def written(self, answer: Board, given: str) -> str:
        """The answer as a text, in the manner of the input."""
        gap = " " * self.words
        rows = [kept for row in answer if (kept := [symbol for symbol in row if symbol])]
        if self.lists[1]:
            items = [[int(s) if _WHOLE.fullmatch(s) else s for s in row] for row in rows] or [[]]
            return json.dumps(items if self.grid else items[0], ensure_ascii=False)
        row_end = r"/\n?|\n" if self.spaces[0] else r"\s*[/\n]\s*"
        between = re.search(row_end, given.strip().strip("/")) if self.grid else None
        if between:
            end = between.group()
        elif self.shape is not None and list(map(len, rows)) == [self.shape[1]] * self.shape[0]:
            end = gap
        else:
            end = f"{gap}/{gap}"
        return end.join(gap.join(row) for row in rows)

    def _lines(self, text: str) -> list[str]:
        return _ROW_END.split(text.strip("/").replace("/\n", "/")) if self.grid else [text]

    def _needs_spaces(self, texts: Sequence[str]) -> bool:
        """Spaces only lay a text out if none is inside a row, and grids are whole without them."""
        if self.words:
            return False
        for text in filter(lambda text: " " in text and text.strip(), texts):
            rows = [line.strip() for line in self._lines(text.strip())]
            short = self.shape is not None and len("".join(rows)) < math.prod(self.shape)
            if " " in "".join(rows) or len(set(map(len, rows))) > 1 or short:
                return True
        return sum(text.startswith(" ") for text in texts) > max(1, len(texts) / 10)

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
            raise NoRoom(
                f"{where} has the symbol {error.args[0]!r}, which training never saw there. The "
                f"symbols are: {' '.join(map(repr, known[:40]))}{' ...' * (len(known) > 40)}"
            ) from None
        return ids if self.grid else ids[0]


def _holds_lists(texts: Sequence[str]) -> bool:
    """Whether any cell was stored as a list or an object, or most spell a list."""
    if any(isinstance(text, Typed) and isinstance(text.value, list | dict) for text in texts):
        return True
    bracketed = [text for text in texts if text.lstrip().startswith("[")]
    return sum(_list_rows(text) is not None for text in bracketed) > 0.9 * len(texts)


def _list_rows(text: str) -> Board | None:
    """None unless it is a JSON list of symbols, or a list of such lists."""
    try:
        items = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(items, list) or not items:
        return None
    rows = items if all(isinstance(item, list) for item in items) else [items]
    if any(isinstance(item, list | dict) or item == EMPTY for row in rows for item in row):
        return None
    return [[item if isinstance(item, str) else json.dumps(item) for item in row] for row in rows]


def stacked(canvases: Sequence[np.ndarray]) -> np.ndarray:
    """One batch, padded at the end of each axis."""
    size = np.max([canvas.shape for canvas in canvases], axis=0)
    batch = np.full((len(canvases), *size), PADDING, np.int64)
    for n, canvas in enumerate(canvases):
        batch[n][tuple(slice(length) for length in canvas.shape)] = canvas
    return batch
