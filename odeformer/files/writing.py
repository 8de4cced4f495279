"""Writing a table of predictions that a spreadsheet opens as it is."""

import csv
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from odeformer.errors import UsageError
from odeformer.files.rows import is_number, key
from odeformer.files.safe import replacing, require_writable

PREDICTION = "prediction"  # the first column that is added
_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_OPERAND = (
    r"[-+(\s]*+(?:\$?[A-Za-z]{1,3}\$?\d++|[\d.]++(?:[eE]\d++)?)[%)\s]*+"  # a cell, or a number
)
_ARITHMETIC = re.compile(rf"@?{_OPERAND}(?:[-+*/^&<>=:]++{_OPERAND})*+")
# A function, another sheet or file, or a program.
_CALLS_OUT = re.compile(r"\w[\s\0]*+\(|\S![\w$']|^[^|]*+\|.*!", re.DOTALL)


def is_formula(cell: str) -> bool:
    """Whether a spreadsheet would compute something. `- so good` and `@ann hi` give it nothing."""
    cell = unicodedata.normalize("NFKC", cell).lstrip()
    if not cell.startswith(("+", "-", "@")):
        return cell.startswith("=")
    is_value = is_number(cell.rstrip("%"))
    return not is_value and bool(_ARITHMETIC.fullmatch(cell) or _CALLS_OUT.search(cell))


def guarded(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from running a formula. One that is there is doubled."""
    return f"'{cell}" if is_formula(cell) or unguarded(cell) != cell else cell


def unguarded(cell: str) -> str:
    """Without the apostrophe that any program may put before what starts as a formula does."""
    rest = cell.lstrip("'")
    starts_so = unicodedata.normalize("NFKC", rest).lstrip().startswith(("=", "+", "-", "@"))
    return cell.removeprefix("'") if starts_so and not is_number(rest.lstrip()) else cell


def require_table_path(path: Path) -> None:
    if path.suffix.lower() not in _SEPARATORS or path.is_dir():
        raise UsageError(f"--out must be a file that ends in .csv or .tsv, not {path}.")
    require_writable(path.parent)


def write_table(path: Path, rows: Iterable[Sequence[str]], *, marked: bool) -> None:
    """In UTF-8. Excel takes it for that only if it is `marked` with a byte-order mark."""
    encoding = "utf-8-sig" if marked else "utf-8"
    with (
        replacing(path) as scratch,
        scratch.open("w", encoding=encoding, errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file, delimiter=_SEPARATORS[path.suffix.lower()])
        writer.writerows(map(guarded, row) for row in rows)


def names_apart(header: list[str], added: list[str]) -> list[str]:
    """The columns of an earlier prediction stay, under other names."""
    new, taken, names = set(map(key, added)), set(map(key, header + added)), []
    for name in header:
        if key(name) in new:
            while key(name) in taken:
                name = f"earlier_{name}"
        names.append(name)
    return names
