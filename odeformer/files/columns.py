"""A table's examples under its header, and its columns by their names or numbers."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from odeformer.errors import UsageError
from odeformer.files.headers import Wanted, find_header, fits_in, is_full
from odeformer.files.report import Report, shortened
from odeformer.files.rows import (
    TITLE_ROWS,
    Row,
    TableOptions,
    Typed,
    check_width,
    is_number,
    key,
    usual_width,
)
from odeformer.files.tables import read_rows
from odeformer.files.writing import PREDICTION, unguarded

_TITLE = 3  # lines of one cell that pass without a word
_COUNTERS = ("", "id", "idx", "index", "no", "nr", "#", "row", "unnamed: 0", "__index_level_0__")


@dataclass
class Table:
    """Every row has `width` cells. Without a header, `header` is empty."""

    path: Path
    header: list[str]
    rows: list[Row]
    width: int
    short: set[int] = field(default_factory=set)  # the lines that had only one cell

    def column(self, n: int) -> list[str]:
        return [row.cells[n] for row in self.rows]

    def exact_column(self, n: int) -> list[str]:
        """Refused if a cell's text is not what its author saw."""
        for cell in self.column(n):
            if isinstance(cell, Typed) and cell.flaw:
                raise UsageError(cell.flaw)
        return self.column(n)

    def filled(self) -> list[int]:
        return [n for n in range(self.width) if any(row.cells[n].strip() for row in self.rows)]

    def named(self, names: Collection[str]) -> list[int]:
        return [n for n, name in enumerate(self.header) if key(name) in names]

    def left(self, taken: Collection[int]) -> list[int]:
        """The other columns that hold anything but a row's number."""
        return [n for n in self.filled() if n not in taken and n not in self.named(_COUNTERS)]

    def predicted(self) -> list[int]:
        """The columns that `predict` added, if it wrote the table."""
        return list(range(min(self.named([PREDICTION]), default=self.width), self.width))

    def advice(self, roles: Collection[str]) -> str:
        cells = self.header or self.rows[0].cells
        found = ", ".join(f"{n + 1} {shortened(cells[n], 30)!r}" for n in self.filled()[:30])
        flags = " and ".join(f"--data.{role}_column" for role in roles)
        return f"Its columns are: {found}. Pick by name or number, with {flags}."

    def unclear(self, roles: Collection[str]) -> UsageError:
        what = " and ".join(f"{role}s" for role in roles)
        return UsageError(f"It is not plain where {self.path} has its {what}. {self.advice(roles)}")


def read_table(path: Path, options: TableOptions, wanted: Wanted, report: Report) -> Table:
    one_column = len(wanted.picked) == 1
    rows = read_rows(path, options, report, wanted.roles(), one_column)
    width = usual_width(rows)
    if width == 1 and not one_column:
        raise UsageError(
            f"{path} has no row with two cells. If its cells are divided by something other than "
            "a comma, semicolon, tab or |, name that with --data.separator."
        )
    place = find_header(path, rows, wanted, options.header)
    table = Table(path, [], rows, width) if place is None else _below(path, rows, place, report)
    return _rectangular(table, width)


def _rectangular(table: Table, width: int) -> Table:
    """With as many cells in each row as in its header. `width` is that of most of its rows."""
    path = table.path
    check_width(path, table.width)
    if not table.rows:
        raise UsageError(f"{path} has no rows below its header. It needs an example in each row.")

    # Where the last column is mostly blank, a cell too many pushes only a blank past it.
    last_filled = sum(any(row.cells[table.width - 1 :]) for row in table.rows)
    mostly_blank = table.width == width > 2 and last_filled < len(table.rows) / 2
    end = table.width - 1 if mostly_blank else table.width
    for line, cells in table.rows:
        if len(cells) > table.width and "".join(cells[end:]).strip():
            raise UsageError(
                f"{path}: line {line} has {len(cells)} cells, but the table has {table.width} "
                "column(s). Put a text that holds the separator in double quotes."
            )
        if len(cells) == 1:
            table.short.add(line)
        cells[:] = (cells + [""] * table.width)[: table.width]
    if table.predicted():
        for cells in (table.header, *[row.cells for row in table.rows]):
            cells[:] = [unguarded(cell) for cell in cells]
    return table


def read_named_table(
    path: Path, options: TableOptions, report: Report, names: Collection[str] = ()
) -> Table:
    """One that must have a header. `names` are those that a column is likely to have."""
    rows = read_rows(path, options, report, names)
    place = named_header(path, rows, names, options.header)
    return _rectangular(_below(path, rows, place, report), usual_width(rows))


def named_header(
    path: Path, rows: list[Row], names: Collection[str], header: bool | int | None
) -> int:
    """Its place: of the first rows that are not all numbers, the fullest with a likely name."""
    if rows[0].line == 0 or not isinstance(header, bool | None):
        return find_header(path, rows, Wanted({}, {}), header) or 0
    merits = {}
    for n, row in enumerate(rows[:TITLE_ROWS]):
        cells = [key(cell) for cell in row.cells if cell.strip()]
        if not all(map(is_number, cells)):
            merits[n] = len(cells) > 1 and not set(cells).isdisjoint(names), len(cells)
    if not merits or header is False:
        raise UsageError(f"{path} needs a header: a first row with a name for each column.")
    return max(merits, key=merits.__getitem__)


def named_columns(table: Table, wanted: Wanted) -> dict[str, int]:
    """The column of each role that the user picked, or that just one usual name shows."""
    chosen: dict[str, int] = {}
    filled = table.filled()
    for role, column in sorted(wanted.picked.items(), key=lambda item: item[1] is None):
        if column is None:
            names = wanted.names(role)
            found = [n for n in table.named(names) if n not in chosen.values()]
            found = [n for n in found if key(table.header[n]) == names[0]] or found
        else:
            found = table.named([key(column)])
            found = found or [n for n in range(table.width) if str(n + 1) == str(column)]
            if not found:
                advice = table.advice(wanted.picked)
                raise UsageError(f"{table.path} has no column {column!r}. {advice}")
        used = [n for n in found if n in filled]
        if found and not used:
            name = repr(table.header[found[0]]) if table.header else found[0] + 1
            raise UsageError(
                f"The column {name} of {table.path} is blank. Fill it in, or use another. "
                f"{table.advice(wanted.picked)}"
            )
        if len(used) == 1:
            chosen[role] = used[0]
    return chosen


def _below(path: Path, rows: list[Row], place: int, report: Report) -> Table:
    """The table under the header in that place."""
    header_line, header = rows[place].line, [name.strip() for name in rows[place].cells]
    names = [key(name) for name in header if name]
    kept = []
    for row in rows[place + 1 :]:  # files that were joined repeat their header
        cells = [key(cell[:200]) for cell in row.cells if cell.strip()]
        if header_line == 0 or sorted(cells) != sorted(names):
            kept.append(row)
        elif cells != names:
            raise UsageError(
                f"{path}: line {row.line} repeats the header in another order. Put the columns "
                "of all its rows in one order."
            )
    where = (
        f"above the header in line {header_line} of {path}. If that is no header, give "
        "--data.header false."
    )
    above = [row.cells for row in rows[:place] if is_full(row)]
    below = [row.cells for row in kept]
    if examples := sum(fits_in(cells, below) for cells in above):
        report.leave_out(examples, f"row(s) {where}")
    elif above or place > _TITLE:
        report.note(f"Passed over {place} line(s) {where}")
    return Table(path, header, kept, len(header))
