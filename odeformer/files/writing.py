"""Writing a table of predictions that a spreadsheet opens as it is."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

from odeformer.errors import UsageError
from odeformer.files.rows import is_number, key
from odeformer.files.safe import replacing, require_writable

PREDICTION = "prediction"  # the first column that is added
_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_FORMULA = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def guarded(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from running the cell as a formula."""
    is_formula = cell.lstrip("'").lstrip().startswith(_FORMULA) and not is_number(cell)
    return f"'{cell}" if is_formula else cell


def unguarded(cell: str) -> str:
    return cell[1:] if guarded(cell[1:]) == cell else cell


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
