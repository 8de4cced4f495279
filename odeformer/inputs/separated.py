"""The rows of CSV and TSV text. The separator is the one that divides the most lines evenly."""

import csv
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from odeformer.errors import UsageError
from odeformer.inputs.rows import TITLE_ROWS, Row, TableOptions, is_empty, key, usual_width

_SEPARATORS = "\t;,|"
_HINT = re.compile(r'"?sep=([^"\n])"?[;,\t]*(?=\n)', re.IGNORECASE)  # a first line that Excel obeys
# No decoded text holds these two.
_NO_SEPARATOR = "\udc00"
_RETURN = "\udc0d"  # stands in for a carriage return inside a line, which the parser refuses


def separated_rows(
    path: Path, text: str, options: TableOptions, names: Collection[str], one_column: bool
) -> list[Row]:
    text = text.replace("\r", _RETURN)
    separator = options.separator
    if hint := _HINT.match(text):
        separator = separator or hint[1]
        text = text[hint.end() :]
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = [line + "\n" for line in text.split("\n")]
    separator = separator or _find_separator(path, lines, options, names, one_column)
    rows = _read(path, lines, separator, options.quotes)

    later_cells = [cell for row in rows for cell in row.cells[1:] if cell]
    if all(cell.startswith(" ") for cell in later_cells):  # so that space is the separator's
        for row in rows:
            row.cells[1:] = [cell.removeprefix(" ") for cell in row.cells[1:]]
    return [Row(line, [cell.replace(_RETURN, "\n") for cell in cells]) for line, cells in rows]


def _parse(lines: list[str], separator: str, **dialect: Any) -> tuple[list[Row], int | None]:
    """The rows, and the line of the first quotation mark that breaks the rules of CSV."""
    reader = csv.reader(lines, delimiter=separator, strict=True, **dialect)
    rows, broken, line = [], None, 1
    while line <= len(lines):
        try:
            if not is_empty(cells := next(reader)):
                rows.append(Row(line, cells))
        except csv.Error:
            broken = broken or line
            rows.append(Row(line, lines[line - 1].rstrip("\n").split(separator)))
        line = reader.line_num + 1
    return rows, broken


def _find_separator(
    path: Path, lines: list[str], options: TableOptions, names: Collection[str], one_column: bool
) -> str:
    merits = {}
    for mark in _SEPARATORS:
        if any(mark in line for line in lines):
            quoting = csv.QUOTE_NONE if options.quotes is False else csv.QUOTE_MINIMAL
            rows, broken = _parse(lines, mark, quoting=quoting, skipinitialspace=True)
            even = _even_rows(rows)
            if broken:
                even = max(
                    even, _even_rows(_parse(lines, mark, quoting=csv.QUOTE_NONE)[0]), key=len
                )
            cells = [cell for row in even[:TITLE_ROWS] for cell in row.cells]
            count = sum(map(_line_count, even))
            tabs = mark == "\t" and path.suffix.lower() != ".csv"
            merits[mark] = (any(key(cell) in names for cell in cells), count, not broken, tabs)
    most = max((count for _, count, _, _ in merits.values()), default=0)
    merits = {mark: merit for mark, merit in merits.items() if merit[1] > most / 2}
    if not merits:
        return _NO_SEPARATOR
    best, *others = sorted(merits, key=merits.__getitem__, reverse=True)
    named, count, unbroken, _ = merits[best]
    if one_column and not named:
        filled = [line for line in lines if line.strip()]
        if key(filled[0]).strip('"') in names or count < 0.9 * len(filled):
            return _NO_SEPARATOR
    if others and unbroken and merits[others[0]] == merits[best]:
        raise UsageError(
            f"Both {best!r} and {others[0]!r} divide the rows of {path} evenly. Name the one "
            "between its columns with --data.separator, or add a row that names the columns."
        )
    return best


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
        _refuse_enclosed_rows(path, lines, separator, _even_rows(rows))
    return rows


def _refuse_enclosed_rows(path: Path, lines: list[str], separator: str, rows: list[Row]) -> None:
    """Two stray quotation marks make one cell of all the rows between them."""
    long_rows = [row for row in rows if _line_count(row) > 1]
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


def _even_rows(rows: list[Row]) -> list[Row]:
    width = usual_width(rows)
    return [row for row in rows if len(row.cells) == width > 1]


def _line_count(row: Row) -> int:
    return 1 + "".join(row.cells).count("\n")
