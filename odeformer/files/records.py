"""The rows of JSON and Parquet, whose cells have types."""

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from odeformer.errors import UsageError
from odeformer.files.rows import Row, Typed, check_width, is_empty, key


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
        cells = {}
        for name, value in item.items():  # beside "text", "Text" is another column
            column = f" {name}" if key(name) in cells else key(name)
            names.setdefault(column, name)
            cells[column] = value
        objects.append((n, cells))
    check_width(path, len(names))
    rows = [Row(n, [as_cell(item.get(name)) for name in names]) for n, item in objects]
    return _under_names(list(names.values()), rows)


def parquet_rows(path: Path) -> list[Row]:
    with reading_with("pyarrow.parquet", path, "Parquet") as parquet, path.open("rb") as file:
        table = parquet.ParquetFile(file).read()
    columns = [_parquet_cells(path, column) for column in table.columns]
    rows = [Row(n, list(cells)) for n, cells in enumerate(zip(*columns, strict=True), 1)]
    return _under_names(table.column_names, rows)


def as_cell(value: object) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool | list | dict):
        return Typed(json.dumps(value, ensure_ascii=False, default=str), value)
    if isinstance(value, bytes):
        value = value.decode()
    return str(value).replace("\r\n", "\n")


@contextmanager
def reading_with(module: str, path: Path, kind: str) -> Iterator[Any]:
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


def _parquet_cells(path: Path, column: Any) -> list[str]:
    try:
        return [as_cell(value) for value in column.to_pylist()]
    except (ValueError, OverflowError, LookupError, NotImplementedError):  # such as nanoseconds
        flaw = f"{path} has a column of {column.type} that cannot be read. Store it as text."
        return [Typed(f"({column.type})", flaw=flaw)] * len(column)


def _parsed(path: Path, line: int, text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        raise UsageError(
            f"{path}: line {line} is not JSON ({getattr(error, 'msg', error)}). The file needs an "
            "object on each line, or one list of objects."
        ) from None


def _under_names(names: list[str], rows: list[Row]) -> list[Row]:
    rows = [row for row in rows if not is_empty(row.cells)]
    return [Row(0, names), *rows] if rows else []
