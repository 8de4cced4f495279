"""Printing results as a table or as JSON."""

import json
import math
from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import Any, TextIO

from rich.cells import cell_len

Row = Mapping[str, Any]
_WIDEST = 80  # a longer cell is printed whole, but widens no other row


def report(arguments: Namespace, result: Row | Sequence[Row]) -> None:
    if getattr(arguments, "json", False):
        encoding = getattr(arguments.stdout, "encoding", None) or "utf-8"
        as_ascii = not encoding.lower().startswith("utf")
        print(json.dumps(_finite(result), indent=2, ensure_ascii=as_ascii), file=arguments.stdout)
        return
    rows = [result] if isinstance(result, Mapping) else result
    names = dict.fromkeys(name for row in rows for name, v in row.items() if v is not None)
    print_table(list(names), [[row.get(name) for name in names] for row in rows], arguments.stdout)


def print_table(names: Sequence[str], rows: Sequence[Sequence[object]], file: TextIO) -> None:
    columns = [_padded(name, [row[n] for row in rows]) for n, name in enumerate(names)]
    lines = ["   ".join(cells) for cells in zip(*columns, strict=True)]
    for n, line in enumerate(lines):
        print(line.rstrip(), file=file)
        if not n:
            print("-" * cell_len(line), file=file)


def _padded(name: str, values: list[object]) -> list[str]:
    """A column of one width, with words on the left and numbers on the right."""
    cells = [_cell(value) for value in (name, *values)]
    lengths = [cell_len(cell) if len(cell) <= _WIDEST else _WIDEST + 1 for cell in cells]
    width = max((length for length in lengths if length <= _WIDEST), default=0)
    gaps = [" " * (width - length) for length in lengths]
    if any(isinstance(value, str | list) for value in values):
        return [cell + gap for cell, gap in zip(cells, gaps, strict=True)]
    return [gap + cell for cell, gap in zip(cells, gaps, strict=True)]


def _cell(value: object) -> str:
    if isinstance(value, bool) or value is None:
        return "*" if value else ""
    if isinstance(value, list):
        return ", ".join(map(_cell, value))
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1e4 else f"{value:.0f}"
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, Mapping):
        return {name: _finite(part) for name, part in value.items()}
    if isinstance(value, list):
        return [_finite(part) for part in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
