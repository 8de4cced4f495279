"""The rows of CSV and TSV text. The separator is the one that divides the most lines evenly."""

import csv
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

from odeformer.errors import UsageError
from odeformer.files.rows import TITLE_ROWS, Row, TableOptions, is_empty, key, usual_width

_SEPARATORS = "\t;,|"
_HINT = re.compile(r'"?sep=([^"\n])"?[;,\t]*(?=\n)', re.IGNORECASE)  # a first line that Excel obeys
_ENCLOSED = re.compile(r'(?<![^\t;,| \n])"(?:[^"]|"")*+"(?![^\t;,|\n])')  # a cell, in CSV
# No decoded text holds these two.
_NO_SEPARATOR = "\udc00"
_RETURN = "\udc0d"  # stands in for a carriage return inside a line, which the parser refuses


def separated_rows(
    path: Path, text: str, options: TableOptions, names: Collection[str], one_column: bool
) -> list[Row]:
    text = text.replace("\r", _RETURN)
    separator = separator_in(path, text, options, names, one_column)
    if hint := _HINT.match(text):
        text = text[hint.end() :]
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = [line + "\n" for line in text.split("\n")]
    rows = _read(path, lines, separator, options.quotes)

    later_cells = [cell for row in rows for cell in row.cells[1:] if cell]
    if all(cell.startswith(" ") for cell in later_cells):  # so that space is the separator's
        for row in rows:
            row.cells[1:] = [cell.removeprefix(" ") for cell in row.cells[1:]]
    return [Row(line, [cell.replace(_RETURN, "\n") for cell in cells]) for line, cells in rows]


def separator_in(
    path: Path, text: str, options: TableOptions, names: Collection[str], one_column: bool = False
) -> str:
    hint = _HINT.match(text)
    return options.separator or (
        hint[1] if hint else _find_separator(path, text, names, one_column)
    )


def _find_separator(path: Path, text: str, names: Collection[str], one_column: bool) -> str:
    text = _ENCLOSED.sub(lambda cell: re.sub(r"\W", " ", cell[0]), text)
    lines = [line for line in text.split("\n") if line.strip()]
    even = {}  # for each separator, the lines that hold its commonest count
    for mark in _SEPARATORS:
        if counts := Counter(line.count(mark) for line in lines if mark in line):
            even[mark] = max(counts.values())
    if not even:
        return _NO_SEPARATOR

    def shows_names(mark: str) -> bool:
        cells = [cell for line in lines[:TITLE_ROWS] if mark in line for cell in line.split(mark)]
        return even[mark] >= max(even.values()) / 2 and any(key(cell) in names for cell in cells)

    def merit(mark: str) -> tuple[bool, int, bool]:
        return shows_names(mark), even[mark], mark == "\t" and path.suffix.lower() != ".csv"

    best, *others = sorted(even, key=merit, reverse=True)
    is_list = key(lines[0]) in names or even[best] < 0.9 * len(lines)
    if one_column and is_list and not shows_names(best):
        return _NO_SEPARATOR
    if others and merit(others[0]) == merit(best):
        raise UsageError(
            f"Both {best!r} and {others[0]!r} divide the rows of {path} evenly. Name the one "
            "between its columns with --data.separator, or add a row that names the columns."
        )
    return best


def _parse(lines: list[str], separator: str, **dialect: Any) -> tuple[list[Row], int | None]:
    """The rows, and the line of a quotation mark that ended the reading."""
    reader = csv.reader(lines, delimiter=separator, strict=True, **dialect)
    rows, line = [], 1
    try:
        for cells in reader:
            if not is_empty(cells):
                rows.append(Row(line, cells))
            line = reader.line_num + 1
    except csv.Error:
        return rows, line
    return rows, None


def _read(path: Path, lines: list[str], separator: str, quotes: bool | None) -> list[Row]:
    """Quotation marks enclose cells, except in TSV or a plain list whose marks cannot."""
    if quotes is False:
        return _parse(lines, separator, quoting=csv.QUOTE_NONE)[0]
    rows, broken = _parse(lines, separator)
    if any(cell.startswith(' "') for row in rows for cell in row.cells[1:]):  # "a", "b"
        spaced, spaced_broken = _parse(lines, separator, skipinitialspace=True)
        if not spaced_broken:
            rows, broken = spaced, None
    if broken and quotes is None and separator in ("\t", _NO_SEPARATOR):
        rows = _parse(lines, separator, quoting=csv.QUOTE_NONE)[0]
        width = usual_width(rows)
        if all(len(cells) == width for _, cells in rows if '"' in "".join(cells)):
            return rows
    if broken:
        raise UsageError(
            f"{path}: line {broken} has a quotation mark that is not closed or doubled. Mend that "
            "line. If quotation marks in this file are just text, give --data.quotes false."
        )
    if quotes is None:
        _refuse_enclosed_rows(path, lines, separator, rows)
    return rows


def _refuse_enclosed_rows(path: Path, lines: list[str], separator: str, rows: list[Row]) -> None:
    """Two stray quotation marks make one cell of all the rows between them."""
    long_rows = [row for row in rows if _line_count(row) > 1 and len(row.cells) > 1]
    divider = re.compile(re.escape(separator) + "(?! )")  # prose puts a space after a comma
    like_rows = [
        len(divider.split(line)) >= len(row.cells)
        for row in long_rows
        for line in lines[row.line - 1 : row.line - 1 + _line_count(row)]
        if line.strip()
    ]
    if sum(like_rows) > 0.8 * len(like_rows):
        first = long_rows[0].line
        raise UsageError(
            f"{path}: the quotation marks in lines {first} and "
            f"{first + _line_count(long_rows[0]) - 1} make one cell of lines that look like rows. "
            "If they are rows, give --data.quotes false, or double those marks. If they are one "
            "cell, give --data.quotes true."
        )


def _line_count(row: Row) -> int:
    return 1 + "".join(row.cells).count("\n")
