"""How a problem and its answer are written, and their cells as ids."""

import json
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from odeformer.errors import UsageError
from odeformer.files.rows import Typed
from odeformer.tasks.problems.notation.layouts import LAYOUTS, Cells, NoRoom

Board = list[list[str]]  # rows of symbols; a sequence is one row

MOST_CELLS = 2**21
MOST_ATTENDED = 4096  # cells, since attention's cost grows with their square
MOST_SYMBOLS = 4096
EMPTY = ""  # a cell beyond the end of the input, or of the answer
_MOST_GROWTH = 10  # of an input by its spare cells, once they are many
_ROW_END = re.compile(r"[/\n]")


class JsonValue(str):
    """A symbol that stood in a JSON list as a number, true, false or null, and not as a text."""

    __slots__ = ()


class Encoded(NamedTuple):
    """An input as the model takes it, but for the batch's axis."""

    ids: np.ndarray
    edges: np.ndarray | None
    size: tuple[int, int]  # of its cells

    @property
    def shape(self) -> list[int]:
        return [*self.size, 0 if self.edges is None else len(self.edges)]


@dataclass(frozen=True, kw_only=True)
class Notation:
    """From a text to its board of symbols, to their ids in the cells of a layout, and back.

    Attributes:
        inputs: The symbol of each input id.
        outputs: The symbol of each logit.
        words: For inputs and for targets, whether a symbol is a word, not a character.
        grid: Whether a text is a grid, with `/` between its rows.
        shape: The rows and columns of every input, which then needs no `/`.
        layout: Where the ids lie.
        spaces: For inputs and for targets, whether a space at the end of a row is a symbol.
        lists: For inputs and for targets, whether they are written as JSON lists.
        literals: The outputs that such a list holds as JSON values, and not as texts.
        symmetric: Whether turned and mirrored copies of a grid count as one problem.
    """

    blank: ClassVar[str] = EMPTY  # what is drawn as nothing
    edge_kinds: ClassVar[Any] = None  # their count, for graphs
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    words: Sequence[bool] = (False, False)
    grid: bool = False
    shape: Sequence[int] | None = None
    layout: Cells = Cells()
    spaces: Sequence[bool] = (False, False)
    lists: Sequence[bool] = (False, False)
    literals: Sequence[str] = ()
    symmetric: bool = False

    @classmethod
    def of(
        cls,
        columns: Sequence[Sequence[str]],
        words: Sequence[bool],
        grid: bool | Sequence[int] | None,
    ) -> Self:
        """That in which these inputs and targets are written, as yet without their symbols."""
        lists = tuple(map(_holds_lists, columns))
        if grid is None and lists[0]:
            grid = any(re.match(r"\s*\[\s*\[", text) for texts in columns for text in texts)
        elif grid is None:
            grid = sum(bool(_ROW_END.search(text)) for text in columns[0]) > len(columns[0]) / 2
        shape = None if isinstance(grid, bool) else tuple(grid)
        notation = cls(words=words, grid=bool(grid), shape=shape, lists=lists, symmetric=bool(grid))
        return replace(notation, spaces=tuple(map(notation._needs_spaces, columns, words)))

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
        elif self.words[answer]:
            rows = [line.split() for line in self._lines(text.strip())]
        elif self.spaces[answer]:
            rows = [list(line) for line in self._lines(text.strip("\n"))]
        else:
            rows = [list(line.strip()) for line in self._lines(text.strip())]
        cells = sum(map(len, rows))
        if not 0 < cells <= MOST_CELLS:
            raise UsageError(f"{where} has {cells} symbols. It needs from 1 to {MOST_CELLS:,}.")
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

    def fitted(self, pairs: Sequence[tuple[Board, Board]]) -> Self:
        """With the symbols of these inputs and targets."""
        givens, growth = [self.cells_of(given) for given, _ in pairs], set[tuple[int, int]]()
        for given, (_, wanted) in zip(givens, pairs, strict=True):
            growth.add((len(wanted) - len(given), len(wanted[0]) - len(given[0])))
        inputs, _ = symbols_in(givens, "inputs")
        outputs, literals = symbols_in([wanted for _, wanted in pairs], "targets")
        if (count := max(len(inputs), len(outputs))) > MOST_SYMBOLS:
            raise UsageError(
                f"The problems have {count} different symbols, and the most is {MOST_SYMBOLS}. "
                "Write them in smaller parts, such as characters: --data.symbols characters"
            )
        if not (self.grid or self.edge_kinds) or len(growth) > 1 or min(*growth.pop()) < 0:
            outputs.add(EMPTY)
        known, written = (EMPTY, *sorted(inputs)), tuple(sorted(outputs))
        return replace(self, inputs=known, outputs=written, literals=tuple(sorted(literals)))

    def layouts(self, pairs: Sequence[tuple[Board, Board]]) -> list[Cells]:
        """Those that can hold these examples. The first is the one that their shape suggests."""
        if self.edge_kinds:
            return [Cells(spare=[0, 0])]
        ids = [
            (self._ids(given, False, ""), self._ids(wanted, True, "")) for given, wanted in pairs
        ]
        if self.grid:
            return Cells.fitted(ids, self.inputs)
        cells, free, ends = (kind.fitted(ids, self.inputs) for kind in LAYOUTS.values())
        if len({wanted.size - given.size for given, wanted in ids}) == 1:
            return cells + ends + free
        has_parts = ends[0].tracks > 2
        return ends + free + cells if has_parts else free + cells + ends

    def cells_of(self, given: Board) -> Board:
        """The part of an input's board that has cells."""
        return given

    def edge_ids(self, given: Board, where: str) -> np.ndarray | None:
        return None

    def encoded(self, given: Board, where: str) -> Encoded:
        ids = self._ids(self.cells_of(given), False, where)
        size = self.layout.size(ids)
        if math.prod(size) > (most := _most_cells(ids)):
            raise UsageError(
                f"{where} needs {math.prod(size):,} cells, with room for the longest and tallest "
                f"targets of training, and the most for it is {most:,}. Leave out the rows whose "
                "targets are far larger than their inputs."
            )
        cells = self.layout.input_cells(ids, where)
        return Encoded(cells if self.grid else cells[0], self.edge_ids(given, where), size)

    def cells_needed(self, given: Board) -> float:
        """Infinite if the layout needs more than such an input may have."""
        numbers = self._numbers[0]
        ids = np.array([[numbers.get(symbol, 0) for symbol in row] for row in self.cells_of(given)])
        cells = math.prod(self.layout.size(ids))
        return cells if cells <= _most_cells(ids) else math.inf

    def target_ids(self, wanted: Board, size: tuple[int, int], where: str) -> np.ndarray:
        """For an input with cells of that size."""
        ids, may_end = self._ids(wanted, True, where), EMPTY in self.outputs
        cells = self.layout.target_cells(ids, size)
        if cells is None or (ids.shape != size and not may_end):
            sizes = (size, ids.shape) if self.grid else (size[1:], ids.shape[1:])
            room, found = (" × ".join(map(str, lengths)) for lengths in sizes)
            raise NoRoom(
                f"{where} has {found} symbols, but for that input the model writes "
                f"{'at most ' * may_end}{room}."
            )
        return cells if self.grid else cells[0]

    def symbols(self, ids: np.ndarray) -> Board:
        """The symbols of an answer's cells in their order, without any padding."""
        rows = np.atleast_2d(ids).tolist()
        board = [[self.outputs[n] for n in row if n >= 0] for row in rows if row[0] >= 0]
        return [row[::-1] for row in board] if self.layout.backwards else board

    def problem(self, text: str) -> Any:
        """An input as a checker gets it."""
        return text

    def keeps_rules(self, given: Any, output: Any) -> bool | None:
        """None unless the problem's rules are built in."""
        return None

    def value(self, symbol: str) -> Any:
        """An output as a JSON list holds it."""
        return json.loads(symbol) if symbol in self.literals else symbol

    def written(self, answer: Board, given: str) -> Any:
        """The answer as a text, in the manner of the input."""
        gap = " " * self.words[1]
        rows = [kept for row in answer if (kept := [symbol for symbol in row if symbol])]
        if self.lists[1]:
            items = [list(map(self.value, row)) for row in rows] or [[]]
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

    def _needs_spaces(self, texts: Sequence[str], words: bool) -> bool:
        """Spaces only lay a text out if none is inside a row, and grids are whole without them."""
        if words:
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

    def _ids(self, board: Board, answer: bool, where: str) -> np.ndarray:
        numbers = self._numbers[answer]
        try:
            return np.array([[numbers[symbol] for symbol in row] for row in board], np.int16)
        except KeyError as error:
            known = [symbol for symbol in numbers if symbol]
            raise NoRoom(
                f"{where} has the symbol {error.args[0]!r}, which training never saw there. The "
                f"symbols are: {' '.join(map(repr, known[:40]))}{' ...' * (len(known) > 40)}"
            ) from None


def _most_cells(ids: np.ndarray) -> int:
    return min(MOST_CELLS, max(MOST_ATTENDED, _MOST_GROWTH * ids.size))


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
    return [list(map(as_symbol, row)) for row in rows]


def as_symbol(item: Any) -> str:
    return item if isinstance(item, str) else JsonValue(json.dumps(item))


def symbols_in(boards: Iterable[Board], what: str) -> tuple[set[str], set[str]]:
    """All but the empty one, and those of them that are JSON values."""
    found = {(type(symbol), str(symbol)) for board in boards for row in board for symbol in row}
    literals = {symbol for kind, symbol in found if kind is JsonValue}
    texts = {symbol for kind, symbol in found if kind is not JsonValue} - {EMPTY}
    if both := literals & texts:
        raise UsageError(
            f'The {what} hold both {min(both)} and "{min(both)}", which would be one symbol. Write '
            "it one way, or give the two different names."
        )
    return literals | texts, literals
