"""A table of named columns as a pandas frame. CSV and Parquet are read by columns."""

import csv
import itertools
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from odeformer.errors import UsageError
from odeformer.files.columns import named_header, read_named_table
from odeformer.files.records import reading_with
from odeformer.files.report import Report, listed
from odeformer.files.rows import TableOptions, check_width, key
from odeformer.files.separated import separated_rows, separator_in
from odeformer.files.tables import PARQUET, is_separated
from odeformer.files.text import opened

_SAMPLE = 200  # lines, which show the separator and the header


@dataclass
class Frame:
    """A column holds texts, or the numbers or dates that its file stored.

    Attributes:
        source: What messages call it.
        lines: For each row, the number by which its author finds it.
        unit: What those numbers count.
    """

    source: object
    table: pd.DataFrame
    lines: np.ndarray
    unit: str = "line"

    @classmethod
    def of(
        cls, table: pd.DataFrame, source: object, first: int = 0, dates: str = "time"
    ) -> "Frame":
        """An index that has a name becomes a column. One of `dates` is called so if it has none."""
        if isinstance(table.index, pd.DatetimeIndex | pd.PeriodIndex) and not table.index.name:
            table = table.rename_axis(dates)
        if named := [name for name in table.index.names if name and name not in table.columns]:
            table = table.reset_index(named)
        table = table.reset_index(drop=True).rename(columns=str)
        return cls(source, table, np.arange(first, first + len(table)), "row")

    def __post_init__(self) -> None:
        names = [key(name) for name in self.table.columns]
        if repeated := [name for n, name in enumerate(names) if name in names[:n]]:
            raise UsageError(
                f"{self.source} has two columns called {repeated[0]!r}, in any letter case. Rename "
                "one."
            )

    def place(self, row: int) -> str:
        return f"{self.unit} {self.lines[row]} of {self.source}"

    def find(self, name: str | int) -> str | None:
        """The column with that name in any letter case, or with that number from 1."""
        columns = list(self.table.columns)
        found = [column for column in columns if key(column) == key(name)]
        numbered = [column for n, column in enumerate(columns, 1) if n == name]
        return next(iter(found + numbered), None)

    def require(self, name: str | int, flag: str) -> str:
        if (column := self.find(name)) is None:
            raise UsageError(
                f"{self.source} has no column {name!r}. Its columns are: "
                f"{listed(list(self.table.columns), 30)}. Check {flag}."
            )
        return column

    def distinct(self, column: str) -> tuple[np.ndarray, pd.Series]:
        """Each row's number among the column's distinct texts, and those without outer spaces."""
        codes, values = pd.factorize(self.table[column], use_na_sentinel=False)
        merged, texts = pd.factorize(
            np.array(list(map(_as_text, np.asarray(values, object))), object)
        )
        return merged.astype(np.int32)[codes], pd.Series(texts, dtype=object)


def _as_text(value: Any) -> str:
    """An id of 7 is the same whether its column has gaps, and so holds floats, or not."""
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value.strip())
    if pd.isna(value):
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def read_frame(path: Path, options: TableOptions, report: Report, names: Collection[str]) -> Frame:
    """`names` are those that a column is likely to have."""
    if path.suffix.lower() in PARQUET:
        with reading_with("pyarrow.parquet", path, "Parquet") as parquet, path.open("rb") as file:
            table = parquet.ParquetFile(file).read().to_pandas(strings_to_categorical=True)
            import_module("pyarrow").default_memory_pool().release_unused()
        frame = Frame.of(table, path, first=1)
    elif is_separated(path):
        frame = _separated(path, options, names)
    else:  # a number that is shown rounded is read as it is stored
        rows = read_named_table(path, replace(options, formats=False), report, names)
        table = pd.DataFrame([row.cells for row in rows.rows], columns=_named(rows.header))
        frame = Frame(path, table, np.array([row.line for row in rows.rows]))
    check_width(path, len(frame.table.columns))
    if frame.table.empty:
        raise UsageError(f"{path} has no rows below its header.")
    return frame


def _separated(path: Path, options: TableOptions, names: Collection[str]) -> Frame:
    with opened(path, options.encoding) as file:
        start = "".join(itertools.islice(file, _SAMPLE))
    separator = separator_in(path, start, options, names)
    rows = separated_rows(path, start, replace(options, separator=separator), names, False)
    if not rows:
        raise UsageError(f"{path} is empty. It needs a header, and a row for each time.")
    line, header = rows[named_header(path, rows, names, options.header)]
    if len(header) < 2:
        raise UsageError(
            f"{path} has only one column. It needs one of times and one of readings. If its cells "
            "are divided by something other than a comma, semicolon, tab or |, give "
            "--data.separator."
        )
    width = max(len(row.cells) for row in rows if row.line >= line)
    with opened(path, options.encoding) as file:
        for _ in range(line - 1):
            file.readline()
        try:
            table = pd.read_csv(
                file,
                sep=separator,
                header=None,
                names=range(width + 1),  # the last catches a cell too many
                index_col=False,
                dtype="category",  # each distinct text is kept, and later parsed, once
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
                quoting=csv.QUOTE_NONE if options.quotes is False else csv.QUOTE_MINIMAL,
            )
        except pd.errors.ParserError as error:
            raise UsageError(f"{path} cannot be read, counting from its header: {error}") from None
    frame = Frame(path, table.rename(columns=str), line + np.arange(len(table)))
    return _below_header(frame, header)


def _below_header(frame: Frame, header: list[str]) -> Frame:
    """Without empty rows, and without the header, which files that were joined repeat."""
    empty, is_header = np.ones((2, len(frame.lines)), bool)
    for n, column in enumerate(frame.table.columns):
        codes, texts = frame.distinct(column)
        filled = (texts != "").to_numpy()[codes]
        if n >= len(header) and filled.any():
            raise UsageError(
                "There are more cells than the header has names in "
                f"{frame.place(filled.argmax())}. Put a text that holds the separator in double "
                "quotes."
            )
        empty &= ~filled
        if n < len(header):
            is_header &= (texts.str.lstrip("\ufeff") == _as_text(header[n])).to_numpy()[codes]
    is_header[0] = True
    kept = ~(empty | is_header)
    table = frame.table.iloc[kept, : len(header)].set_axis(_named(header), axis=1)
    return Frame(frame.source, table.reset_index(drop=True), frame.lines[kept])


def _named(header: list[str]) -> list[str]:
    return [name.strip() or f"Unnamed: {n}" for n, name in enumerate(header)]
