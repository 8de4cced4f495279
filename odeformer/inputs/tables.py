"""Reading the rows of a table in any supported format. Every cell becomes text."""

from collections.abc import Collection
from pathlib import Path

from odeformer.errors import UsageError
from odeformer.inputs.records import json_rows, parquet_rows, workbook_rows
from odeformer.inputs.report import Report
from odeformer.inputs.rows import Layout, Row, usual_width
from odeformer.inputs.separated import separated_rows
from odeformer.inputs.text import opened

__all__ = ["SUFFIXES", "Row", "read_rows", "usual_width"]

_JSON, _PARQUET, _WORKBOOK = (".jsonl", ".ndjson", ".json"), (".parquet", ".pq"), (".xlsx", ".xlsm")
_UNREAD = (".xls", ".xlsb", ".ods", ".numbers", ".gz", ".zip")
SUFFIXES = (".csv", ".tsv", *_JSON, *_PARQUET, *_WORKBOOK)


def read_rows(
    path: Path,
    encoding: str,
    layout: Layout | None = None,
    report: Report | None = None,
    *,
    names: Collection[str] = (),
    one_column: bool = False,
) -> list[Row]:
    """The rows that hold anything, title and header included.

    `names` are those that a column may have, and `one_column` allows a table of just one.
    """
    layout, suffix = layout or Layout(), path.suffix.lower()
    if suffix in _UNREAD:
        raise UsageError(f"{path} is in a format that is not read. Save it as CSV or .xlsx.")
    if suffix in _PARQUET:
        rows = parquet_rows(path)
    elif suffix in _WORKBOOK:
        rows = workbook_rows(path, layout.sheet, names, report or Report())
    else:
        with opened(path, encoding, newline="") as file:
            text = _with_plain_line_ends(file.read())
        if suffix in _JSON:
            rows = json_rows(path, text)
        else:
            rows = separated_rows(path, text, layout, names, one_column)
    if not rows:
        raise UsageError(f"{path} is empty. It needs an example in each row.")
    return rows


def _with_plain_line_ends(text: str) -> str:
    """A carriage return ends a line only where most lines end so."""
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n")
    if text.count("\r") >= text.count("\n"):
        text = text.replace("\r", "\n")
    return text.replace("\n\ufeff", "\n")  # files that were joined each bring their mark
