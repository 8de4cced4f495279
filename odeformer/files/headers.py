"""Telling a table's header from its title and its examples."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from odeformer.errors import UsageError
from odeformer.files.labels import MISSING, class_key, tags
from odeformer.files.report import listed
from odeformer.files.rows import TITLE_ROWS, Row, is_number, key
from odeformer.files.writing import PREDICTION

Column = str | int | None  # a name, or a number from 1
Cells = list[str]
_LEADING = 4  # rows that can be a header which names no more than one column
_FEW_LETTERS = 12  # too few to spell two names by chance
_NAME = re.compile(r"[^\W\d_]\S*( \S{2,}| \d){0,2}")  # up to three words


@dataclass(frozen=True)
class Wanted:
    """The columns that a reader looks for, each under its role, such as "text".

    Attributes:
        picked: The user's choice for each role that is needed, or None.
        usual: The names that show each role, of which the first wins.
        known: The names in the table that a run trained on; empty if that had no header.
        classes: Labels that are known, whose row is no header.
    """

    picked: Mapping[str, Column]
    usual: Mapping[str, Sequence[str]]
    known: Mapping[str, str] | None = None
    classes: Collection[str] = ()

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

    found, in_doubt = None, False
    for n in top[:_LEADING]:
        below = [row.cells for row in rows[n + 1 :] if row.cells != rows[n].cells and is_full(row)]
        is_header = _is_header(rows[n].cells, below, wanted)
        if is_header:
            found = n
        in_doubt = in_doubt or is_header is None
        if is_header is False or (is_header and roles.keys() & set(map(key, rows[n].cells))):
            break
    if found is not None:
        return found
    if header:
        return top[0] if top else 0
    if in_doubt and wanted.known != {}:
        line, cells = rows[top[0]]
        raise UsageError(
            f"Line {line} of {path} may be a header or an example: {listed(cells)}. Give "
            "--data.header true or false."
        )
    return None


def _is_header(cells: Cells, below: list[Cells], wanted: Wanted) -> bool | None:
    """Of a row with at most one usual name. None if it could be a header or an example."""
    roles = [wanted.roles().get(key(cell)) for cell in cells]
    named = any(roles)
    if wanted.own_names().keys() & set(map(key, cells)):
        return True
    if fits_in(cells, below, by_numbers=not named) or set(cells) & set(wanted.classes):
        return False
    like_names, columns = _reads_like_names(cells), list(zip(*below, strict=False))
    for cell, column in zip(cells, columns, strict=False):
        if cell.strip() and holds_numbers(column) and (like_names or not re.search(r"\d", cell)):
            return True
    is_prose = sum(" ".join(other).count(" ") > 5 for other in below) > len(below) / 2
    if any(map(_holds_labels, columns)):  # and this row alone has none of them
        one_word_each = not any(" " in cell.strip() for cell in cells)
        return named or (like_names and (is_prose or one_word_each)) or None
    if not below or (is_prose and not like_names):
        return named
    return _is_header_of_words(cells, below, roles)


def _is_header_of_words(cells: Cells, below: list[Cells], roles: list[str | None]) -> bool | None:
    """A row is an example if it is written as those below are, and as names would not be."""
    named, like_names, sample = any(roles), _reads_like_names(cells), below[:200]
    letters = {symbol for symbol in set("".join(map("".join, below))) if symbol.isalpha()}
    has_new_letters = any(symbol.isalpha() for symbol in set("".join(cells)) - letters)
    if not has_new_letters and (not like_names or len(letters) <= _FEW_LETTERS):
        return named and like_names
    if sum(map(_reads_like_names, sample)) <= len(sample) / 2:
        return (named and like_names) or None
    counts = Counter(tie for other in sample for tie in _ties(other))
    usual = {tie for tie, count in counts.items() if count > 0.9 * len(sample)}
    if usual and usual <= _ties(cells):
        return None if named else False
    would_swap = roles[0] == "target" or roles[1:] == ["input"]  # such as the word "answer"
    return True if named and (usual or not would_swap) else None


def _reads_like_names(cells: Cells) -> bool:
    return all(_NAME.fullmatch(cell.strip()) and len(cell) <= 30 for cell in cells if cell.strip())


def _ties(cells: Cells) -> set[str]:
    """What ties a row's last two cells, as a word is tied to its plural or its reverse."""
    first, second = [key(cell) for cell in cells if cell.strip()][-2:]
    holds = {
        f"{len(second) - len(first)} longer": True,
        "no letter lost": set(first) <= set(second),
        "no letter gained": set(first) >= set(second),
        "the same start": first[:2] == second[:2],
    }
    return set(filter(holds.get, holds))


def is_full(row: Row) -> bool:
    """Whether it fills two cells, as a title does not."""
    return sum(bool(cell.strip()) for cell in row.cells) > 1


def fits_in(cells: Cells, others: list[Cells], by_numbers: bool = True) -> bool:
    """Whether a cell has one of the labels that fill its column, or is a number among numbers."""
    for cell, column in zip(cells, zip_longest(*others, fillvalue=""), strict=False):
        uses = Counter(label for other in column for label in _labels(other))
        repeats = len(uses) < 0.9 * (uses.total() + 1)
        if repeats and not uses.keys().isdisjoint(_labels(cell)):
            return True
        is_numeric = is_number(cell) or key(cell) in MISSING - {""}
        if by_numbers and is_numeric and holds_numbers(column):
            return True
    return False


def holds_numbers(column: Sequence[str]) -> bool:
    cells = [cell for cell in column if cell.strip()]
    return sum(map(is_number, cells)) > len(cells) / 2


def _holds_labels(column: Sequence[str]) -> bool:
    """Whether each of its values comes again."""
    uses = Counter(label for cell in column for label in _labels(cell))
    return min(uses.values(), default=0) > 1


def _labels(cell: str) -> list[str]:
    return [class_key(tag) for tag in tags(cell.strip())] if len(cell) < 200 else [cell]
