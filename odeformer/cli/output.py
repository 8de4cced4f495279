"""Printing results as a table or as JSON."""

import json
import math
from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

Row = Mapping[str, Any]


def report(arguments: Namespace, result: Row | Sequence[Row]) -> None:
    if getattr(arguments, "json", False):
        print(json.dumps(_finite(result), indent=2, ensure_ascii=False), file=arguments.stdout)
        return
    rows = [result] if isinstance(result, Mapping) else result
    names = dict.fromkeys(name for row in rows for name, v in row.items() if v is not None)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in names:
        words = any(isinstance(row.get(name), str) for row in rows)
        table.add_column(Text(name), justify="left" if words else "right")
    for row in rows:
        table.add_row(*[Text(_cell(row.get(name))) for name in names])  # Text has no markup
    Console(file=arguments.stdout, width=100_000).print(table)  # never cut a figure or a path


def _cell(value: object) -> str:
    if isinstance(value, bool) or value is None:
        return "*" if value else ""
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
