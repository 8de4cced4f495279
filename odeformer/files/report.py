"""Keeping count of what a reader did not use."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

from odeformer.printing import printable


@dataclass
class Report:
    left_out: int = 0  # rows, lines and files
    reasons: list[str] = field(default_factory=list)
    columns: dict[str, str] = field(default_factory=dict)  # a table's, by what they hold

    def leave_out(self, count: int, what: str) -> None:
        self.left_out += count
        self.note(f"Left out {count:,} {what}")

    def note(self, text: str) -> None:
        self.reasons.append(text)
        warnings.warn(printable(text), stacklevel=3)


def shortened(text: str, most: int = 40) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def listed(names: Sequence[str], most: int = 12) -> str:
    shown = ", ".join(repr(shortened(name)) for name in names[:most])
    return shown + (", ..." if len(names) > most else "")
