"""The rows of CSV and TSV text, whose separator and use of quotation marks must be found."""

import csv
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from odeformer.errors import UsageError
from odeformer.inputs.rows import TITLE_ROWS, Layout, Row, is_number, key, usual_width

_SEPARATORS = "\t;,|"
_HINT = re.compile(r'"?sep=([^"\n])"?[;,\t]*(?=\n)', re.IGNORECASE)  # a first line that Excel obeys
_RETURN = "\udc0d"  # stands in for a carriage return inside a line; no decoded text holds it
_FEW = 20  # values in a column that a line can be recognised by


@dataclass
class _Reading:
    separator: str
    quoted: bool
    rows: list[Row]
    width: int
    fitting: int  # the lines that lie in rows of that width
    broken: int | None  # the line of a quotation mark that ended the reading


def separated_rows(
    path: Path, text: str, layout: Layout, names: Collection[str], one_column: bool
) -> list[Row]:
    separator = layout.separator
    if hint := _HINT.match(text):
        separator, text = separator or hint[1], text[hint.end() :]
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = [line + "\n" for line in text.replace("\r", _RETURN).split("\n")]
    separators = separator or [mark for mark in _SEPARATORS if mark in text] or ","
    readings = [_best(lines, mark, layout.quotes, '"' in text) for mark in separators]
    if one_column and not separator and _is_one_column(lines, readings, names):
        reading = _read(lines, "\udc00", layout.quotes is not False)
        if reading.broken and layout.quotes is None:  # a list of texts, as people type one
            reading = _read(lines, "\udc00", False)
    else:
        reading = _likeliest(path, readings, names)
    if reading.broken:
        raise UsageError(
            f"{path}: line {reading.broken} has a quotation mark that is not closed or doubled. "
            "Mend that line. If quotation marks in this file are just text, give --data.quotes "
            "false."
        )
    if layout.quotes is None and (row := _swallowing(reading)):
        last = row.line + sum(cell.count("\n") for cell in row.cells)
        raise UsageError(
            f"{path}: the quotation marks in lines {row.line} and {last} make one cell of lines "
            "that look like rows. If they are rows, give --data.quotes false, or double those "
            "marks. If they are one cell, give --data.quotes true."
        )
    if "\r" in text:
        for row in reading.rows:
            row.cells[:] = [cell.replace(_RETURN, "\n").strip() for cell in row.cells]
    return [row for row in reading.rows if any(row.cells)]


def _read(lines: list[str], separator: str, quoted: bool, spaced: bool = False) -> _Reading:
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(
        lines, delimiter=separator, quoting=quoting, skipinitialspace=spaced, strict=True
    )
    rows, spans, line, broken = [], [], 1, None
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                rows.append(Row(line, stripped))
                spans.append(reader.line_num + 1 - line)
            line = reader.line_num + 1
    except csv.Error:
        broken = line
    width = usual_width(rows)[0]
    fitting = sum(n for row, n in zip(rows, spans, strict=True) if len(row.cells) == width > 1)
    return _Reading(separator, quoted, rows, width, fitting, broken)


def _best(lines: list[str], separator: str, quotes: bool | None, has_marks: bool) -> _Reading:
    if quotes is False or not has_marks:
        return _read(lines, separator, False)
    reading = _read(lines, separator, True)
    if separator != " " and any(f'{separator} "' in line for line in lines):  # as people type it
        spaced = _read(lines, separator, True, spaced=True)
        reading = spaced if not spaced.broken and spaced.fitting >= reading.fitting else reading
    if reading.broken:
        bare = _read(lines, separator, False)
        ragged = [row for row in bare.rows if len(row.cells) != bare.width]
        # Much TSV has no quoting. A line of a quoted cell would show by its width.
        if separator == "\t" and not quotes and not any('"' in "".join(r.cells) for r in ragged):
            return bare
        reading.fitting = bare.fitting  # so that the right separator gets to name the fault
    return reading


def _is_one_column(lines: list[str], readings: list[_Reading], names: Collection[str]) -> bool:
    filled = [line for line in lines if line.strip()]
    if any(_has_header(reading, names) for reading in readings):
        return False
    if filled and key(filled[0]).strip('"') in names:
        return True
    return all(reading.fitting < 0.9 * len(filled) for reading in readings)


def _has_header(reading: _Reading, names: Collection[str]) -> bool:
    top = [row.cells for row in reading.rows[:TITLE_ROWS] if len(row.cells) == reading.width > 1]
    return any(key(cell) in names for cells in top for cell in cells)


def _likeliest(path: Path, readings: list[_Reading], names: Collection[str]) -> _Reading:
    most = max(reading.fitting for reading in readings)

    def merit(reading: _Reading) -> tuple[bool, int, bool, bool]:
        named = reading.fitting >= most / 2 and _has_header(reading, names)
        tabs = reading.separator == "\t" and path.suffix.lower() != ".csv"
        return named, reading.fitting, reading.quoted and not reading.broken, tabs

    best, *others = sorted(readings, key=merit, reverse=True)
    if others and most and merit(others[0]) == merit(best) and not best.broken:
        first, second = (reading.separator.replace("\t", "tab") for reading in (best, others[0]))
        raise UsageError(
            f"Both {first!r} and {second!r} divide the rows of {path} evenly. Name the one between "
            "its columns with --data.separator, or add a row that names the columns."
        )
    return best


def _swallowing(reading: _Reading) -> Row | None:
    """A row in which a stray quotation mark, closed by another, may have enclosed further rows."""
    rows = [row for row in reading.rows if len(row.cells) == reading.width > 1]
    long = [(row, n) for row in rows for n, cell in enumerate(row.cells) if "\n" in cell]
    if not long:
        return None
    values = [set(column) - {""} for column in zip(*[row.cells for row in rows], strict=True)]
    few = [n for n, found in enumerate(values) if 0 < len(found) <= min(_FEW, len(rows) / 2)]
    numeric = [2 * sum(map(is_number, found)) > len(found) for found in values]

    def like_a_row(line: str, column: int) -> bool:
        """`line` starts at the row's first cell if columns come before `column`, else ends it."""
        cells = line.split(reading.separator)
        after = column < reading.width - 1
        others = range(column + 1, reading.width) if after else range(column)
        if len(cells) <= len(others):
            return False
        found = {n: cells[n - reading.width if after else n] for n in others}
        if any(cell.strip() in values[n] for n, cell in found.items()):
            return True
        if set(few) & set(others):
            return False
        if counts := [cell for n, cell in found.items() if numeric[n]]:
            return all(is_number(cell.strip()) for cell in counts)
        return all(cell[:1].strip() for cell in cells)  # prose puts a space after a comma

    for row, column in long:
        lines = [line for line in row.cells[column].split("\n") if line.strip()]
        lines = lines[:-1] if column < reading.width - 1 else lines[1:]
        if 2 * sum(like_a_row(line, column) for line in lines) >= max(1, len(lines)):
            return row
    return None
