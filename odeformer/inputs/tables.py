"""Reading the rows of a CSV, TSV or JSON Lines file. Every cell stays text."""

import csv
import io
import json
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from odeformer.errors import UsageError
from odeformer.inputs.text import opened

_BINARY = (".xlsx", ".xls", ".ods", ".numbers", ".parquet")
_JSON = (".jsonl", ".ndjson", ".json")
# In a tie the earlier wins. Much TSV has no quoting, so a quotation mark in it can be text.
_DIALECTS = (("\t", csv.QUOTE_MINIMAL), ("\t", csv.QUOTE_NONE))
_DIALECTS += tuple((separator, csv.QUOTE_MINIMAL) for separator in ";,|")  # type: ignore[assignment]


class Row(NamedTuple):
    line: int  # of the file; 0 for the keys of JSON objects
    cells: list[str]


def read_rows(path: Path, encoding: str) -> list[Row]:
    """The rows that hold anything, title and header included."""
    if path.suffix.lower() in _BINARY:
        raise UsageError(f"{path} is not a text file. Save it as CSV (UTF-8), and give that.")
    with opened(path, encoding) as file:
        text = file.read()
    rows = _objects(path, text) if path.suffix.lower() in _JSON else _separated(path, text)
    if not rows:
        raise UsageError(f"{path} is empty. It needs a text and a label in each row.")
    return rows


def usual_width(rows: list[Row]) -> tuple[int, int]:
    """The commonest number of cells above one, and how many rows have it."""
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    return max(widths.items(), key=lambda item: (item[1], -item[0]), default=(1, 0))


def _separated(path: Path, text: str) -> list[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    best: list[Row] = []
    best_score, problem = -1, None
    for separator, quoting in _DIALECTS:
        reader = csv.reader(io.StringIO(text), delimiter=separator, quoting=quoting, strict=True)  # type: ignore[arg-type]
        rows, line, error = [], 1, None
        try:
            for cells in reader:
                if any(stripped := [cell.strip() for cell in cells]):
                    rows.append(Row(line, stripped))
                line = reader.line_num + 1
        except csv.Error as caught:
            error = f"line {line} has a quotation mark that is not closed or doubled ({caught})"
        if (score := usual_width(rows)[1]) > best_score or (score == best_score > 0 and problem):
            best, best_score, problem = rows, score, error
    if problem:
        raise UsageError(f"{path}: {problem}. Mend that line, or export the table again.")
    return best


def _objects(path: Path, text: str) -> list[Row]:
    lines = [text] if text.lstrip().startswith("[") else text.split("\n")
    objects = []
    for n, line in enumerate(lines, 1):
        try:
            found = json.loads(line) if line.strip() else []
        except ValueError as error:
            raise UsageError(f"{path}: line {n} is not JSON ({error}). Mend it.") from None
        for item in found if isinstance(found, list) else [found]:
            if not isinstance(item, dict):
                raise UsageError(
                    f'{path}: line {n} must be an object, such as {{"text": "…", "label": "…"}}.'
                )
            objects.append((n, {key.strip().lower(): value for key, value in item.items()}))
    keys = list(dict.fromkeys(key for _, item in objects for key in item))
    rows = [Row(n, [_cell(item.get(key)) for key in keys]) for n, item in objects]
    return [Row(0, keys), *rows] if keys else []


def _cell(value: object) -> str:
    if isinstance(value, str):
        return value.replace("\r\n", "\n").strip()
    return "" if value is None else json.dumps(value, ensure_ascii=False)
