"""Finding the texts and their labels in a table."""

import unicodedata
import warnings
from collections import Counter
from pathlib import Path

from odeformer.errors import UsageError
from odeformer.inputs.tables import Row, read_rows, usual_width

Column = str | int | None  # a name, or a number from 1

# The first name of each wins over the others.
_USUAL = {
    "text": "text sentence review content message comment tweet document body utterance",
    "label": "label labels class category sentiment target topic intent",
}
_TITLE_ROWS = 20  # the header is looked for this far down


def read_labelled(path: Path, encoding: str, text: Column, label: Column) -> list[tuple[str, str]]:
    """Pairs of a text and its label, from the columns given or else the plain choice."""
    given = {"text": text, "label": label}
    header, rows = _split_header(read_rows(path, encoding), given)
    width = len(header) if header else usual_width(rows)[0]
    for row in rows:
        if any(row.cells[width:]):
            raise UsageError(
                f"{path}: line {row.line} has {len(row.cells)} cells, but the table has {width} "
                "column(s). Put a text that holds the separator in double quotes."
            )
        row.cells.extend([""] * (width - len(row.cells)))
    if not rows:
        raise UsageError(f"{path} has no row with two cells. Each needs a text and a label.")
    texts, labels = _columns(path, header, rows, given)
    if not header:
        rows = _without_unnamed_header(path, rows, labels)
    if partial := [row.line for row in rows if not (row.cells[texts] and row.cells[labels])]:
        warnings.warn(
            f"Left out {len(partial)} row(s) of {path} that lack a text or a label, such as "
            f"line {partial[0]}.",
            stacklevel=2,
        )
    pairs = [(row.cells[texts], unicodedata.normalize("NFC", row.cells[labels])) for row in rows]
    return [pair for pair in pairs if all(pair)]


def _key(name: object) -> str:
    return unicodedata.normalize("NFC", str(name)).strip().casefold()


def _split_header(rows: list[Row], given: dict[str, Column]) -> tuple[list[str], list[Row]]:
    """The row that names the columns, if a known name shows one, and the rows of data."""
    if rows[0].line == 0:
        return rows[0].cells, rows[1:]
    names = {name for usual in _USUAL.values() for name in usual.split()}
    names |= {_key(name) for name in given.values() if name and not str(name).isdigit()}
    full = [n for n, row in enumerate(rows) if sum(map(bool, row.cells)) > 1]
    seen = Counter((n, _key(cell)) for row in rows for n, cell in enumerate(row.cells))

    def known(n: int) -> int:
        """A name that comes back further down its column is a label, such as "review"."""
        keys = list(enumerate(map(_key, rows[n].cells)))
        count = sum(key in names for _, key in keys)
        return count if count > 1 or all(seen[k] == 1 for k in keys if k[1]) else 0

    best = max(full[:_TITLE_ROWS], key=known, default=None)
    if best is not None and known(best):
        header = rows[best].cells  # files that were joined repeat it
        return header, [row for row in rows[best + 1 :] if row.cells != header]
    return [], rows[full[0] :] if full else []


def _columns(
    path: Path, header: list[str], rows: list[Row], given: dict[str, Column]
) -> tuple[int, int]:
    names = [_key(name) for name in header]
    width = len(header) or usual_width(rows)[0]
    filled = [n for n in range(width) if any(row.cells[n] for row in rows)]
    found = ", ".join(f"{n + 1} {(header or rows[0].cells)[n][:30]!r}" for n in filled)
    advice = (
        f"Its columns are: {found}. Pick them, by name or number, with --data.text_column and "
        "--data.label_column."
    )
    chosen: dict[str, int] = {}
    for role, column in given.items():
        usual = _USUAL[role].split()
        if column is None:
            matches = [n for n in filled if names and names[n] == usual[0]]
            matches = matches or [n for n in filled if names and names[n] in usual]
        else:
            matches = [n for n in filled if names and names[n] == _key(column)]
            matches = matches or [n for n in filled if str(n + 1) == str(column)]
            if not matches:
                raise UsageError(f"{path} has no column {column!r} that holds anything. {advice}")
        if len(matches) == 1:
            chosen[role] = matches[0]
    others = [n for n in filled if n not in chosen.values()]
    if len(chosen) == 1 and len(others) == 1:
        chosen["label" if "text" in chosen else "text"] = others[0]
    elif not chosen and len(others) == 2:
        variety = {n: len({row.cells[n] for row in rows}) for n in others}
        few, many = sorted(others, key=variety.__getitem__)
        longer = sum(len(row.cells[many]) - len(row.cells[few]) for row in rows) > 0
        if variety[few] < variety[many] and (longer or 2 * variety[few] <= variety[many]):
            chosen = {"text": many, "label": few}
    if len(set(chosen.values())) < 2:
        raise UsageError(f"It is not plain where {path} has its texts and labels. {advice}")
    return chosen["text"], chosen["label"]


def _without_unnamed_header(path: Path, rows: list[Row], labels: int) -> list[Row]:
    """A header with names of its own shows by a "label" that no other row has."""
    counts = Counter(row.cells[labels] for row in rows)
    first = next((n for n, row in enumerate(rows) if counts[row.cells[labels]] > 1), 0)
    if first:
        warnings.warn(
            f"Took line {rows[first - 1].line} of {path} as its header, since no other row has "
            f"the label {rows[first - 1].cells[labels]!r}. If it is data, add a first row that "
            "names the columns text and label.",
            stacklevel=3,
        )
    return rows[first:]
