"""Reading the rows of a table in any supported format. Every cell becomes text, untrimmed."""

from collections.abc import Collection
from pathlib import Path

from odeformer.errors import UsageError
from odeformer.files.records import json_rows, parquet_rows
from odeformer.files.report import Report
from odeformer.files.rows import Row, TableOptions
from odeformer.files.separated import separated_rows
from odeformer.files.text import opened, with_line_feeds
from odeformer.files.workbooks import workbook_rows

_JSON, PARQUET, _WORKBOOK = (".jsonl", ".ndjson", ".json"), (".parquet", ".pq"), (".xlsx", ".xlsm")
_UNREAD = (".xls", ".xlsb", ".ods", ".numbers", ".gz", ".zip")
SUFFIXES = (".csv", ".tsv", *_JSON, *PARQUET, *_WORKBOOK)


def is_separated(path: Path) -> bool:
    """Whether it is read as CSV or TSV."""
    return path.suffix.lower() not in (*_UNREAD, *_JSON, *PARQUET, *_WORKBOOK)


def read_rows(
    path: Path,
    options: TableOptions,
    report: Report | None = None,
    names: Collection[str] = (),
    one_column: bool = False,
) -> list[Row]:
    """The rows that hold anything, title and header included.

    `names` are those that a column may have, and `one_column` allows a table of just one.
    """
    suffix = path.suffix.lower()
    if suffix in _UNREAD:
        raise UsageError(f"{path} is in a format that is not read. Save it as CSV or .xlsx.")
    if suffix in PARQUET:
        rows = parquet_rows(path)
    elif suffix in _WORKBOOK:
        rows = workbook_rows(path, options, names, report or Report())
    else:
        with opened(path, options.encoding, newline="") as file:
            text = with_line_feeds(file.read())
        if suffix in _JSON:
            rows = json_rows(path, text)
        else:
            rows = separated_rows(path, text, options, names, one_column)
    if not rows:
        raise UsageError(f"{path} is empty. It needs an example in each row.")
    return rows
