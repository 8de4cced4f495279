"""The rows of formats that know their own cells: JSON, Parquet and workbooks."""

import itertools
import json
import math
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from odeformer.errors import UsageError
from odeformer.inputs.report import Report, listed
from odeformer.inputs.rows import TITLE_ROWS, Row, check_width, key


def json_rows(path: Path, text: str) -> list[Row]:
    """From an object on each line, or from one list of objects, whose places count as lines."""
    numbered: Iterable[tuple[int, Any]]
    if text.lstrip().startswith("["):
        numbered = enumerate(_parsed(path, 1, text), 1)
    else:
        lines = enumerate(text.split("\n"), 1)
        numbered = ((n, _parsed(path, n, line)) for n, line in lines if line.strip())
    names: dict[str, str] = {}
    objects = []
    for n, item in numbered:
        if not isinstance(item, dict):
            raise UsageError(
                f'{path}: line {n} must be an object, such as {{"text": "…", "label": "…"}}.'
            )
        for name in item:
            names.setdefault(key(name), name.strip())
        objects.append((n, {key(name): value for name, value in item.items()}))
    check_width(path, len(names))
    rows = _filled((n, map(item.get, names)) for n, item in objects)
    return [Row(0, list(names.values())), *rows] if rows else []


def parquet_rows(path: Path) -> list[Row]:
    with _reading(path, "pyarrow.parquet", "Parquet") as parquet, path.open("rb") as file:
        table = parquet.ParquetFile(file).read()
        columns = [column.to_pylist() for column in table.columns]
        rows = _filled(enumerate(zip(*columns, strict=True), 1))
    return [Row(0, [name.strip() for name in table.column_names]), *rows] if rows else []


def workbook_rows(
    path: Path, sheet: str | int | None, names: Collection[str], report: Report
) -> list[Row]:
    """Of the sheet given, or else the first of those that look most like the table."""
    with (
        _reading(path, "openpyxl", "a workbook") as openpyxl,
        warnings.catch_warnings(action="ignore"),  # on styles and other things that are not read
        closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book,
    ):
        pages = book.worksheets
        if sheet is None:
            merits = {page: _merit(page, names) for page in pages}
            found = sorted(filter(merits.get, pages), key=merits.__getitem__, reverse=True)
        else:
            found = [page for page in pages if key(page.title) == key(sheet)]
            found = found or [page for n, page in enumerate(pages, 1) if str(n) == str(sheet)]
            if not found:
                titles = listed([page.title for page in pages])
                raise UsageError(f"{path} has no sheet {sheet!r}. --data.sheet can be: {titles}.")
        rows = _filled(_cells(found[0])) if found else []
    if others := [page.title for page in found[1:]]:
        report.note(
            f"Read the sheet {found[0].title!r} of {path}, and not {listed(others)}. "
            "--data.sheet picks another."
        )
    width = max((len(row.cells) for row in rows), default=0)
    check_width(path, width)
    return [Row(line, cells + [""] * (width - len(cells))) for line, cells in rows]


def _merit(page: Any, names: Collection[str]) -> tuple[bool, ...]:
    """Empty for an empty sheet."""
    top = list(itertools.islice((row for _, row in _cells(page) if row), TITLE_ROWS))
    named = any(key(cell) in names for row in top for cell in row)
    columns = sum(len(row) > 1 for row in top) > 1
    return (page.sheet_state == "visible", named, columns) if top else ()


def _cells(page: Any) -> Iterator[tuple[int, list[str]]]:
    page.reset_dimensions()  # some programs state too few rows, and the rest would be lost
    for n, row in enumerate(page.iter_rows(), 1):
        cells = ["" if cell.data_type == "e" else _cell(cell.value) for cell in row]  # e: #N/A
        while cells and not cells[-1]:
            cells.pop()
        yield n, cells


@contextmanager
def _reading(path: Path, module: str, kind: str) -> Iterator[Any]:
    try:
        library = import_module(module)
    except ImportError:
        raise ImportError(
            f"Reading {path} needs: pip install 'odeformer-torch[tables]'. Or save it as CSV."
        ) from None
    try:
        yield library
    except (UsageError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # each library raises a dozen kinds for a damaged file
        raise UsageError(
            f"{path} cannot be read as {kind} ({error}). Save it as CSV, or export it again."
        ) from None


def _parsed(path: Path, line: int, text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        raise UsageError(
            f"{path}: line {line} is not JSON ({getattr(error, 'msg', error)}). The file needs an "
            "object on each line, or one list of objects."
        ) from None


def _filled(numbered: Iterable[tuple[int, Iterable[object]]]) -> list[Row]:
    rows = (Row(n, [_cell(value) for value in values]) for n, values in numbered)
    return [row for row in rows if any(row.cells)]


def _cell(value: object) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value).replace("\r\n", "\n").strip()
