"""The rows of an .xlsx file, with each cell as the spreadsheet shows it."""

import datetime
import io
import itertools
import re
import warnings
from collections.abc import Collection, Iterator
from decimal import ROUND_HALF_UP, Decimal, localcontext
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from odeformer.errors import UsageError
from odeformer.files.records import as_cell, reading_with
from odeformer.files.report import Report, listed
from odeformer.files.rows import TITLE_ROWS, Row, TableOptions, Typed, check_width, is_empty, key

_DIGITS = 15  # that a spreadsheet keeps of a number
_FOR_OPENPYXL = {
    # It knows none of the namespaces of a "strict" workbook,
    rb"purl.oclc.org/ooxml/(\w+)/(?=main|rel)": rb"schemas.openxmlformats.org/\1/2006/",
    # refuses many styles that other programs write,
    rb"(?s)<(font|border|dxf)>.*?</\1>": rb"<\1/>",
    rb"(?s)<fill/>|<fill>.*?</fill>": rb"<fill><patternFill/></fill>",
    # and drops the escape of an underscore, if it is in capitals.
    rb"_x005F_": rb"_x005f_",
}
_ESCAPE = re.compile(r"(?:_x[0-9A-Fa-f]{4}_)+")  # an emoji takes two
_UNSEEN = re.compile(r"[_*].|\[[A-Za-z]+\d*\]")  # of a number format: padding and colours
_NUMBER_FORMAT = re.compile(r"([$€£(-]*)([#,]*)([0 -]*0|#)(?:\.(0*)(#*))?( ?[%€)]?)")


def workbook_rows(
    path: Path, options: TableOptions, names: Collection[str], report: Report
) -> list[Row]:
    """Of the sheet given, or else the first of those that look most like the table."""
    with (
        reading_with("openpyxl", path, "a workbook") as openpyxl,
        warnings.catch_warnings(action="ignore"),  # on styles and other things that are not read
    ):
        sheets = openpyxl.load_workbook(_mended(path), read_only=True, data_only=True).worksheets
        if (wanted := options.sheet) is None:
            merits = {sheet: _merit(_rows(path, sheet, False), names, sheet) for sheet in sheets}
            found = sorted(filter(merits.get, sheets), key=merits.__getitem__, reverse=True)
        else:
            found = [sheet for sheet in sheets if key(sheet.title) == key(wanted)]
            found = found or [sheet for n, sheet in enumerate(sheets, 1) if str(n) == str(wanted)]
            if not found:
                titles = listed([sheet.title for sheet in sheets])
                raise UsageError(f"{path} has no sheet {wanted!r}. --data.sheet can be: {titles}.")
        rows = list(_rows(path, found[0], options.formats)) if found else []
    if others := [sheet.title for sheet in found[1:]]:
        report.note(
            f"Read the sheet {found[0].title!r} of {path}, and not {listed(others)}. "
            "--data.sheet picks another."
        )
    width = max((len(row.cells) for row in rows), default=0)
    check_width(path, width)
    return [Row(line, cells + [""] * (width - len(cells))) for line, cells in rows]


def _mended(path: Path) -> io.BytesIO:
    copy = io.BytesIO()
    with ZipFile(path) as source, ZipFile(copy, "w") as target:
        for name in source.namelist():
            part = source.read(name) if name.endswith((".xml", ".rels")) else b""
            for pattern, replacement in _FOR_OPENPYXL.items():
                part = re.sub(pattern, replacement, part)
            target.writestr(name, part)
    return copy


def _merit(rows: Iterator[Row], names: Collection[str], sheet: Any) -> tuple[bool, ...]:
    """Empty for an empty sheet."""
    top = [row.cells for row in itertools.islice(rows, TITLE_ROWS)]
    named = any(key(cell) in names for cells in top for cell in cells)
    has_columns = sum(len(cells) > 1 for cells in top) > 1
    return (sheet.sheet_state == "visible", named, has_columns) if top else ()


def _rows(path: Path, sheet: Any, formats: bool) -> Iterator[Row]:
    sheet.reset_dimensions()  # some programs state too few rows, and the rest would be lost
    for line, row in enumerate(sheet.iter_rows(), 1):
        cells = [_cell(path, cell, formats) for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if not is_empty(cells):
            yield Row(line, cells)


def _cell(path: Path, cell: Any, formats: bool) -> str:
    value = None if cell.data_type == "e" else cell.value  # an error, such as #N/A
    if value is None or not formats:
        return as_cell(value)
    if isinstance(value, str):
        return as_cell(_ESCAPE.sub(_unescaped, value))
    if isinstance(value, bool):
        return str(value).upper()
    code = cell.number_format.replace("\\", "").replace('"', "")
    shown = None
    if isinstance(value, int | float):
        shown = _shown_number(value, code)
    elif isinstance(value, datetime.date) and code.lower().removesuffix(";@") == "yyyy-mm-dd":
        shown = f"{value:%Y-%m-%d}"
    if isinstance(value, int | float) and abs(value) >= 10**_DIGITS:
        flaw = f"a number of over {_DIGITS} digits, whose last ones a spreadsheet loses"
    elif shown is None:
        flaw = f"{value}, shown in the format {code!r}, which is not read"
    else:
        return Typed(shown, value)
    return Typed(
        str(value),
        value,
        f"Cell {cell.coordinate} of {path} holds {flaw}. Store the column as text and enter it "
        "again, or give --data.formats false to take the values as they are stored.",
    )


def _unescaped(found: re.Match[str]) -> str:
    return bytes.fromhex(re.sub("[_x]", "", found[0])).decode("utf-16-be", "replace")


def _shown_number(value: float, code: str) -> str | None:
    """None unless the format is General, or made of digits as 00000, #,##0.00 and 0% are."""
    number = Decimal(f"{value:.{_DIGITS}g}")
    sections = _UNSEEN.sub("", code).split(";")  # for positive numbers, negative ones and zero
    sign, section = "-" if number < 0 else "", sections[0]
    if number < 0 and sections[1:]:
        sign, section = "", sections[1]
    elif number == 0 and sections[2:]:
        section = sections[2]
    if section.lower() in ("general", "@"):
        return f"{sign}{abs(number):f}"
    if not (parts := _NUMBER_FORMAT.fullmatch(section)):
        return None
    before, grouping, places, decimals, optional, after = parts.groups("")
    number = abs(number) * (100 if "%" in after else 1)
    commas = "," if "," in grouping else ""
    with localcontext(rounding=ROUND_HALF_UP):
        whole, point, fraction = f"{number:{commas}.{len(decimals + optional)}f}".partition(".")
    whole = whole.lstrip("0").zfill(places.count("0"))
    surplus = len(whole) - places.count("0")  # the digits to the left of the format's own
    whole = whole[:surplus] + places.strip("#").replace("0", "{}").format(*whole[surplus:])
    return sign + before + whole + point + fraction.rstrip("0").ljust(len(decimals), "0") + after
