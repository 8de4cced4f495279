"""A table's rows and cells, and what a user can say about how they were saved."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.settings import setting

MAX_COLUMNS = 2000
TITLE_ROWS = 20  # a header is looked for this far down
_NUMBER = re.compile(r"[-+−]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")


class Row(NamedTuple):
    line: int  # of the file; 0 for names that the format stores apart, such as JSON's keys
    cells: list[str]


class Typed(str):
    """The text of a cell that was stored as something else, such as a number or a list.

    Attributes:
        value: What was stored.
        flaw: Why the text is not what the author saw. It stops a read if its column is used.
    """

    value: Any
    flaw: str | None

    def __new__(cls, text: str, value: Any = None, flaw: str | None = None) -> Self:
        cell = super().__new__(cls, text)
        cell.value, cell.flaw = value, flaw
        return cell


@dataclass
class TableOptions:
    """How a table was saved. Only a file that leaves one in doubt needs it."""

    encoding: str = setting("utf-8", "Of files without a byte-order mark.")
    header: bool | int | None = setting(None, "true, false, or the header's line.")
    separator: str | None = setting(None, "The character between cells, or tab.")
    quotes: bool | None = setting(
        None, "true if quotation marks enclose cells, false if they are text."
    )
    sheet: int | str | None = setting(
        None, "A workbook's sheet, by name or number; by default the first that holds a table."
    )
    formats: bool = setting(
        True, "true for cells as they are shown, false for their stored values."
    )

    def __post_init__(self) -> None:
        if not isinstance(self.header, bool | None):
            checks.whole("header", self.header, 0)
        if self.separator in ("tab", "\\t"):
            self.separator = "\t"
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise UsageError(f"separator must be one character, or tab, not {self.separator!r}.")


def key(name: object) -> str:
    """What stays of a name whatever its letter case, and however its accents are stored."""
    return unicodedata.normalize("NFC", str(name)).strip().casefold()


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.strip()) is not None


def is_empty(cells: list[str]) -> bool:
    """Spaces alone make no row, unless they fill all its cells, as in a grid without walls."""
    return not "".join(cells).strip() and not (len(cells) > 1 and all(cells))


def usual_width(rows: list[Row]) -> int:
    """The commonest number of cells above one, or 1 if no row has more."""
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    return max(sorted(widths), key=widths.__getitem__, default=1)


def check_width(path: Path, width: int) -> None:
    if width > MAX_COLUMNS:
        raise UsageError(
            f"{path} has {width:,} columns, over the limit of {MAX_COLUMNS:,}. Save it with only "
            "those that you need."
        )
