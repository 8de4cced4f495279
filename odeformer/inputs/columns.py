"""Finding a table's header, and its columns by their names or numbers."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from odeformer.errors import UsageError
from odeformer.inputs.report import Report, shortened
from odeformer.inputs.rows import TITLE_ROWS, Layout, Row, check_width, is_number, key, usual_width
from odeformer.inputs.tables import read_rows

Column = str | int | None  # a name, or a number from 1
Usual = Mapping[str, Sequence[str]]  # the names for each role, of which the first wins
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

    def filled(self) -> list[int]:
        return [n for n in range(self.width) if any(row.cells[n] for row in self.rows)]

    def unnamed(self, taken: Collection[int]) -> list[int]:
        """The columns that are left to guess from. A row's number is never one of them."""
        counts = [n for n, name in enumerate(self.header) if key(name) in _COUNTERS]
        return [n for n in self.filled() if n not in taken and n not in counts]

    def advice(self, roles: Collection[str]) -> str:
        cells = self.header or self.rows[0].cells
        found = ", ".join(f"{n + 1} {shortened(cells[n], 30)!r}" for n in self.filled()[:30])
        flags = " and ".join(f"--data.{role}_column" for role in roles)
        return f"Its columns are: {found}. Pick by name or number, with {flags}."


def read_table(
    path: Path,
    encoding: str,
    given: Mapping[str, Column],
    usual: Usual,
    layout: Layout,
    report: Report,
    one_column: bool = False,
) -> Table:
    """The rows of data, under the header that `layout` or a column's known name shows."""
    names = {name: role for role, found in usual.items() for name in found}
    names |= {key(name): role for role, name in given.items() if name and not str(name).isdigit()}
    rows = read_rows(path, encoding, layout, report, names=names, one_column=one_column)
    width = usual_width(rows)[0]
    if width == 1 and not one_column:
        raise UsageError(
            f"{path} has no row with two cells. If its cells are divided by something other than "
            "a comma, semicolon, tab or |, name that with --data.separator."
        )
    at = _header_place(path, rows, names, layout.header, one_column)
    table = Table(path, [], rows, width) if at is None else under_header(path, rows, at, report)
    check_width(path, table.width)
    # Where the last column is mostly blank, a cell too many pushes only a blank past it.
    last = sum(any(row.cells[table.width - 1 :]) for row in table.rows)
    sparse = table.width == width > 2 and 2 * last < len(table.rows)
    for row in table.rows:
        if len(row.cells) > table.width and any(row.cells[table.width - sparse :]):
            raise UsageError(
                f"{path}: line {row.line} has {len(row.cells)} cells, but the table has "
                f"{table.width} column(s). Put a text that holds the separator in double quotes."
            )
        if len(row.cells) == 1:
            table.short.add(row.line)
        row.cells[:] = (row.cells + [""] * table.width)[: table.width]
    if not table.rows:
        raise UsageError(f"{path} has no rows below its header. It needs an example in each row.")
    return table


def under_header(path: Path, rows: list[Row], at: int, report: Report) -> Table:
    header, above = rows[at].cells, rows[:at]
    names = [key(name) for name in header if name]
    kept = []
    for row in rows[at + 1 :]:  # files that were joined repeat their header
        cells = [key(cell[:200]) for cell in row.cells if cell]
        if not rows[at].line or sorted(cells) != sorted(names):
            kept.append(row)
        elif cells != names:
            raise UsageError(
                f"{path}: line {row.line} repeats the header in another order. Put the columns "
                "of all its rows in one order."
            )
    where = (
        f"above the header in line {rows[at].line} of {path}. If that is no header, give "
        "--data.header false."
    )
    if data := _like_data(above, kept):
        report.leave_out(data, f"row(s) {where}")
    elif len(above) > _TITLE or any(map(_is_full, above)):
        report.note(f"Passed over {len(above)} line(s) {where}")
    return Table(path, header, kept, len(header))


def named_columns(table: Table, given: Mapping[str, Column], usual: Usual) -> dict[str, int]:
    """The column of each role in `given` that the user picked, or that one usual name shows."""
    names, filled = [key(name) for name in table.header], table.filled()
    chosen: dict[str, int] = {}
    for role, column in sorted(given.items(), key=lambda item: item[1] is None):
        if column is None:
            free = [(n, name) for n, name in enumerate(names) if n not in chosen.values()]
            found = [n for n, name in free if name == usual[role][0]]
            found = found or [n for n, name in free if name in usual[role]]
        else:
            found = [n for n, name in enumerate(names) if name == key(column)]
            found = found or [n for n in range(table.width) if str(n + 1) == str(column)]
            if not found:
                raise UsageError(f"{table.path} has no column {column!r}. {table.advice(given)}")
        used = [n for n in found if n in filled]
        if found and not used:
            name = repr(table.header[found[0]]) if table.header else found[0] + 1
            raise UsageError(
                f"The column {name} of {table.path} is blank. Fill it in, or use another. "
                f"{table.advice(given)}"
            )
        if len(used) == 1:
            chosen[role] = used[0]
    return chosen


def _is_full(row: Row) -> bool:
    return sum(map(bool, row.cells)) > 1


def _header_place(
    path: Path,
    rows: list[Row],
    names: Mapping[str, str],
    header: bool | int | None,
    one_column: bool,
) -> int | None:
    if rows[0].line == 0:
        return 0
    if header is not None and header is not True:
        place = next((n for n, row in enumerate(rows) if row.line == header), None)
        if header and place is None:
            raise UsageError(f"No row of {path} starts in line {header}. Check --data.header.")
        return place
    top = [n for n, row in enumerate(rows) if _is_full(row)][:TITLE_ROWS]
    if one_column:  # whose header may fill one cell
        first = enumerate(rows[: _TITLE + 1])
        top += [n for n, row in first if not n or "text" in map(key, row.cells)]
    roles = {n: len({names.get(key(cell)) for cell in rows[n].cells} - {None}) for n in top}
    for n in sorted(filter(roles.get, top), key=lambda n: -roles[n]):
        if roles[n] > 1:
            return n
        # One known name may be a text that reads "message", or the label "review".
        above = [row for row in rows[:n] if _is_full(row)]
        below = [row for row in rows[n + 1 :] if row.cells != rows[n].cells]
        among_data = len(above) > _TITLE or _like_data(above, below or above)
        if not (among_data or _like_data([rows[n]], above + below, numbers=False)):
            return n
    return (top or [0])[0] if header else None


def _like_data(rows: list[Row], data: list[Row], numbers: bool = True) -> int:
    """How many of `rows` have a cell that recurs in its column of `data`, or a number as it has."""
    rows = [row for row in rows if _is_full(row)]
    if not rows:
        return 0
    wanted = {(n, key(cell)) for row in rows for n, cell in enumerate(row.cells) if cell}
    seen = {place for row in data for place in enumerate(map(key, row.cells)) if place in wanted}
    sample = data[:100]
    counts = Counter(n for row in sample for n, cell in enumerate(row.cells) if is_number(cell))
    numeric = {n for n, count in counts.items() if numbers and count > len(sample) / 2}
    return sum(
        any(
            (n, key(cell)) in seen or (n in numeric and is_number(cell))
            for n, cell in enumerate(row.cells)
        )
        for row in rows
    )
