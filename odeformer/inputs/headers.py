"""Telling a table's header from its title and its examples."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from odeformer.errors import UsageError
from odeformer.inputs.report import listed
from odeformer.inputs.rows import TITLE_ROWS, Row, is_number, key
from odeformer.inputs.writing import PREDICTION

Column = str | int | None  # a name, or a number from 1
Cells = list[str]
_LEADING = 4  # rows that can be a header which names no more than one column
_NAME = re.compile(r"[^\W\d_]\S*( \S{2,}| \d)*")


@dataclass(frozen=True)
class Wanted:
    """The columns that a reader looks for, each under its role, such as "text".

    Attributes:
        picked: The user's choice for each role that is needed, or None.
        usual: The names that show each role, of which the first wins.
        is_header: Of a row's cells, those of the rows below, and whether it has a usual name.
            None if it could be a header or an example.
        known: The names in the table that a run trained on; empty if that had no header.
    """

    picked: Mapping[str, Column]
    usual: Mapping[str, Sequence[str]]
    is_header: Callable[[Cells, list[Cells], bool], bool | None]
    known: Mapping[str, str] | None = None

    def names(self, role: str) -> list[str]:
        known = (self.known or {}).get(role)
        return [key(known), *self.usual[role]] if known else list(self.usual[role])

    def own_names(self) -> dict[str, str]:
        """The role of each name that comes from the user."""
        pairs = [*(self.known or {}).items(), *self.picked.items()]
        return {key(name): role for role, name in pairs if name and not str(name).isdigit()}

    def roles(self) -> dict[str, str]:
        """The role of each name that a column may have."""
        usual = {name: role for role in self.usual for name in self.names(role)}
        return {PREDICTION: PREDICTION} | usual | self.own_names()


def find_header(
    path: Path, rows: list[Row], wanted: Wanted, header: bool | int | None
) -> int | None:
    """Its place among the rows. `header` is the flag."""
    if rows[0].line == 0:
        return 0
    if header is not None and header is not True:
        place = next((n for n, row in enumerate(rows) if row.line == header), None)
        if header and place is None:
            raise UsageError(f"No row of {path} starts in line {header}. Check --data.header.")
        return place

    roles = wanted.roles()
    top = [n for n, row in enumerate(rows[: 50 * TITLE_ROWS]) if is_full(row)][:TITLE_ROWS]
    for n in top:
        if len({roles[key(cell)] for cell in rows[n].cells if key(cell) in roles}) > 1:
            return n
    if len(wanted.picked) == 1:  # a list of inputs, whose header fills one cell
        (role,) = wanted.picked
        for n, row in enumerate(rows[:_LEADING]):
            names = roles if n == 0 else [role, *wanted.own_names()]
            if not is_full(row) and key("".join(row.cells)) in names:
                return n
    verdicts = _judge_leading_rows(rows, top[:_LEADING], wanted)
    if headers := [n for n, verdict in verdicts.items() if verdict]:
        return headers[-1]
    if header:
        return top[0] if top else 0
    if verdicts and verdicts[top[0]] is None and wanted.known != {}:
        line, cells = rows[top[0]]
        raise UsageError(
            f"Line {line} of {path} may be a header or an example: {listed(cells)}. Give "
            "--data.header true or false."
        )
    return None


def _judge_leading_rows(
    rows: list[Row], places: list[int], wanted: Wanted
) -> dict[int, bool | None]:
    """Whether each is a header, up to the first that is plainly one or plainly an example."""
    numbers = [int(n) - 1 for n in map(str, wanted.picked.values()) if n.isdecimal()]
    if len(numbers) > 1:  # the other columns have no say
        rows = [Row(line, [c for n, c in enumerate(cells) if n in numbers]) for line, cells in rows]
    verdicts: dict[int, bool | None] = {}
    for n in places:
        cells = rows[n].cells
        below = [row.cells for row in rows[n + 1 :] if row.cells != cells and is_full(row)]
        names = set(map(key, cells)) & set(wanted.roles())
        if not is_full(rows[n]) or fits_in(cells, below, by_numbers=not names):
            break
        is_own = not names.isdisjoint(wanted.own_names())
        verdicts[n] = is_own or wanted.is_header(cells, below, bool(names))
        if names and verdicts[n]:
            break
    return verdicts


def is_full(row: Row) -> bool:
    """Whether it fills two cells, as a title does not."""
    return sum(bool(cell.strip()) for cell in row.cells) > 1


def fits_in(cells: Cells, others: list[Cells], by_numbers: bool = True) -> bool:
    """Whether a cell is one of the labels that fill its column, or a number among numbers."""
    for cell, column in zip(cells, zip_longest(*others, fillvalue=""), strict=False):
        values = [key(other) for other in column if other.strip()]
        if key(cell) in values and len(set(values)) < 0.9 * (len(values) + 1):
            return True
        if by_numbers and is_number(cell) and holds_numbers(values[:100]):
            return True
    return False


def holds_numbers(column: Sequence[str]) -> bool:
    return sum(map(is_number, column)) > len(column) / 2


def reads_like_names(cells: Cells, most_words: int = 3) -> bool:
    names = [cell.strip() for cell in cells if cell.strip()]
    return all(len(n) <= 30 and len(n.split()) <= most_words and _NAME.fullmatch(n) for n in names)
