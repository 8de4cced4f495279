"""A table's rows, and what a user can say about how they were saved."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from odeformer import checks
from odeformer.errors import UsageError

MAX_COLUMNS = 2000
TITLE_ROWS = 20  # a header is looked for this far down
_NUMBER = re.compile(r"[-+−]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")


class Row(NamedTuple):
    line: int  # of the file; 0 for names that the format stores apart, such as JSON's keys
    cells: list[str]


@dataclass(frozen=True)
class Layout:
    """Each is a `--data.*` flag. None leaves it to the file, which is refused if it is in doubt."""

    header: bool | int | None = None  # whether there is one, or its line
    separator: str | None = None
    quotes: bool | None = None  # whether quotation marks enclose cells, or are text
    sheet: str | int | None = None  # a workbook's: its name, or its number from 1

    def __post_init__(self) -> None:
        if not isinstance(self.header, bool | None):
            checks.whole("header", self.header, 0)
        if self.separator in ("tab", "\\t"):
            object.__setattr__(self, "separator", "\t")
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise UsageError(f"separator must be one character, or tab, not {self.separator!r}.")


def key(name: object) -> str:
    """What stays of a name whatever its letter case, and however its accents are stored."""
    return unicodedata.normalize("NFC", str(name)).strip().casefold()


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def usual_width(rows: list[Row]) -> tuple[int, int]:
    """The commonest number of cells above one, and how many rows have it."""
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    return max(widths.items(), key=lambda item: (item[1], -item[0]), default=(1, 0))


def check_width(path: Path, width: int) -> None:
    if width > MAX_COLUMNS:
        raise UsageError(
            f"{path} has {width:,} columns, over the limit of {MAX_COLUMNS:,}. Save it with only "
            "those that you need."
        )
