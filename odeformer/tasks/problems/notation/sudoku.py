"""How a Sudoku is written, and whether it keeps the rules."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from odeformer.errors import UsageError
from odeformer.files.report import shortened
from odeformer.tasks.problems.notation.symbols import Board, Notation

BLANK = "0"
_CELL = re.compile(r"[^\s/|,]")  # the rest only lays the cells out
_ROUNDED = re.compile(r"\d([.,]\d+)?E\+?\d+", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class SudokuNotation(Notation):
    """81 cells row by row, in which 0 or . is a blank."""

    blank: ClassVar[str] = BLANK
    inputs: Sequence[str] = tuple("0123456789")
    outputs: Sequence[str] = tuple("123456789")
    grid: bool = True
    shape: Sequence[int] | None = (9, 9)

    def board(self, text: str, where: str, *, answer: bool = False) -> Board:
        cells = _CELL.findall(text.replace(".", BLANK))
        if len(cells) != 81:
            number = _ROUNDED.fullmatch(text) or (text.isdigit() and len(text) < 81)
            hint = " If a spreadsheet rounded it or cut leading zeros, store the column as text."
            raise UsageError(
                f"{where} has {len(cells)} cells, and a Sudoku has 81: {shortened(text)!r}."
                + hint * bool(number)
            )
        allowed = self.outputs if answer else self.inputs
        if unknown := [cell for cell in cells if cell not in allowed]:
            found = "a blank" if unknown[0] == BLANK else f"the symbol {unknown[0]!r}"
            blank = "" if answer else ", or 0 or . for a blank"
            raise UsageError(f"{where} has {found}. A cell is a digit from 1 to 9{blank}.")
        _check_rules(cells, where)
        return [cells[start : start + 9] for start in range(0, 81, 9)]

    def keeps_rules(self, given: str, output: str) -> bool:
        try:
            check_solution(self.board(given, ""), self.board(output, "", answer=True), "")
        except UsageError:
            return False
        return True

    def written(self, answer: Board, given: str) -> str:
        digits = (digit for row in answer for digit in row)
        return _CELL.sub(lambda _: next(digits), given.strip())


def _check_rules(cells: list[str], where: str) -> None:
    seen = set()
    for n, digit in enumerate(cells):
        if digit == BLANK:
            continue
        for group in ("row", n // 9), ("column", n % 9), ("box", n // 27 * 3 + n % 9 // 3):
            if (group, digit) in seen:
                raise UsageError(
                    f"{where} contradicts itself: {digit} is twice in {group[0]} {group[1] + 1}."
                )
            seen.add((group, digit))


def check_solution(puzzle: Board, solution: Board, where: str) -> None:
    for row, column in np.argwhere(np.not_equal(puzzle, BLANK) & np.not_equal(puzzle, solution)):
        raise UsageError(
            f"{where} has the clue {puzzle[row][column]} in row {row + 1}, column {column + 1}, "
            f"where its solution has {solution[row][column]}."
        )
