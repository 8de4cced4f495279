"""Finding the texts and their labels in a table."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

from odeformer.errors import UsageError
from odeformer.inputs import labels
from odeformer.inputs.columns import Column, Table, named_columns, read_table, under_header
from odeformer.inputs.report import Report, shortened
from odeformer.inputs.rows import Layout, Row, is_number, key

_TEXTS = "text sentence review content message comment tweet document body utterance"
_LABELS = {
    "classes": "label labels class category sentiment target topic intent",
    "numbers": "label labels target score rating value sentiment",
    "tags": "tags tag label labels class classes category categories target topic topics",
}


def read_labelled(
    path: Path,
    encoding: str,
    text: Column,
    label: Column,
    kind: str = "classes",
    layout: Layout | None = None,
    report: Report | None = None,
    known: Collection[str] = (),
) -> list[tuple[str, str]]:
    """Pairs of a text and its label, from the columns given or else the plain choice.

    A number is given as Python writes it. Only a set of tags can be empty. A row whose label
    is `known` is no header.
    """
    layout, report = layout or Layout(), report or Report()
    given, usual = {"text": text, "label": label}, _usual(kind)
    table = read_table(path, encoding, given, usual, layout, report)
    chosen = _both_columns(table, named_columns(table, given, usual), kind)
    if chosen is None:
        raise UsageError(
            f"It is not plain where {path} has its texts and labels. {table.advice(given)}"
        )
    (texts, marks), short = chosen, table.short
    first = set(map(labels.class_key, _parts(table.rows[0].cells[marks], kind)))
    if (
        not table.header
        and layout.header is None
        and first.isdisjoint(map(labels.class_key, known))
    ):
        table = _without_unnamed_header(table, marks, kind, report)
    if table.header:
        report.columns = {"text": table.header[texts], "label": table.header[marks]}

    missing = {"classes": ("",), "numbers": labels.MISSING, "tags": ()}[kind]
    rows: list[Row] = []
    partial: list[Row] = []
    for row in table.rows:
        whole = row.cells[texts] and row.cells[marks].casefold() not in missing
        (rows if whole and row.line not in short else partial).append(row)
    if partial:
        report.leave_out(
            len(partial),
            f"row(s) of {path} that lack a text or a label, such as line {partial[0].line}.",
        )
    if not rows:
        raise UsageError(f"{path} has no row with a text and a label. {table.advice(given)}")
    cells = {row.line: unicodedata.normalize("NFC", row.cells[marks]) for row in rows}
    if blank := [line for line, cell in cells.items() if not cell]:
        report.note(
            f"Took {len(blank):,} row(s) of {path} with a blank label, such as line {blank[0]}, "
            "to have no tags. Remove rows that are just not labelled yet."
        )
    found = map(repr, labels.numbers(path, cells)) if kind == "numbers" else cells.values()
    return [(row.cells[texts], mark) for row, mark in zip(rows, found, strict=True)]


def read_texts(
    path: Path, encoding: str, text: Column, kind: str, layout: Layout, known: Mapping[str, str]
) -> tuple[Table, int]:
    """A table that need not have labels, and its column of texts.

    `known` has the names that the columns had in training.
    """
    usual, report = _usual(kind), Report()
    usual |= {role: [key(name), *usual[role]] for role, name in known.items() if name}
    given = {"text": text}
    table = read_table(path, encoding, given, usual, layout, report, one_column=True)
    chosen = named_columns(table, given, usual)
    taken = [n for n, name in enumerate(table.header) if key(name) in usual["label"]]
    free = table.unnamed(taken)
    worded = [n for n in free if not all(is_number(c) for c in table.column(n)[1:] if c)] or free
    if not chosen and len(worded) == 1:
        chosen = {"text": worded[0]}
    both = None if table.header else _both_columns(table, chosen, kind)
    if both is not None:
        chosen = {"text": both[0]}
    if not chosen:
        raise UsageError(f"It is not plain where {path} has its texts. {table.advice(given)}")
    if both is not None and layout.header is None:
        table = _without_unnamed_header(table, both[1], kind, report)
    return table, chosen["text"]


def _usual(kind: str) -> dict[str, list[str]]:
    return {"text": _TEXTS.split(), "label": _LABELS[kind].split()}


def _both_columns(table: Table, named: dict[str, int], kind: str) -> tuple[int, int] | None:
    """Those of the texts and the labels, where the names or else the cells leave no doubt."""
    chosen, others = dict(named), table.unnamed(named.values())
    if len(chosen) == 1 and len(others) == 1:
        chosen["label" if "text" in chosen else "text"] = others[0]
    elif not chosen and len(others) == 2:
        cells = {n: list(filter(None, table.column(n))) for n in others}
        variety = {n: len({p for cell in cells[n] for p in _parts(cell, kind)}) for n in others}
        length = {n: sum(map(len, cells[n])) / len(cells[n]) for n in others}
        numeric = [n for n in others if sum(map(is_number, cells[n])) > len(cells[n]) / 2]
        few, many = sorted(others, key=variety.__getitem__)
        short, long = sorted(others, key=length.__getitem__)
        if len(numeric) == 1 and (kind == "numbers" or numeric == [short]):
            chosen = {"label": numeric[0], "text": sum(others) - numeric[0]}
        elif variety[few] < variety[many] and (many == long or 2 * variety[few] <= variety[many]):
            chosen = {"text": many, "label": few}
        elif variety[few] == variety[many] and length[long] > 2 * length[short]:
            chosen = {"text": long, "label": short}
    return (chosen["text"], chosen["label"]) if len(set(chosen.values())) == 2 else None


def _without_unnamed_header(table: Table, column: int, kind: str, report: Report) -> Table:
    """A header with names of its own shows by a "label" unlike any other."""
    rows = [row for row in table.rows if key(row.cells[column]) not in labels.MISSING]
    cells = [row.cells[column] for row in rows]
    numeric = sum(map(is_number, cells)) > len(cells) / 2
    if numeric:
        odd = [not is_number(cell) for cell in cells]
    else:
        parts = [_parts(cell, kind) for cell in cells]
        uses = Counter(labels.class_key(part) for found in parts for part in found)
        odd = [
            bool(found) and all(uses[labels.class_key(p)] == 1 for p in found) for found in parts
        ]
    leading = odd.index(False) if False in odd else 0
    if not leading:
        return table
    row, rare = rows[leading - 1], leading > 3 or any(odd[leading:])
    if rare and not any(_like_names(first, 1) for first in rows[: min(leading, 3)]):
        return table  # a rare label is nothing special here
    line, label = row.line, shortened(row.cells[column])
    wordy = sum(max(cell.count(" ") for cell in r.cells) > 4 for r in rows) > len(rows) / 2
    if rare or not (numeric or _like_names(row, 3 if wordy else 1)):
        raise UsageError(
            f"Line {rows[0].line} of {table.path} may be a header or an example, since no other "
            f"row has the label {shortened(cells[0])!r}. Give --data.header true or false."
        )
    report.note(
        f"Took line {line} of {table.path} as its header, since no other row has a label like "
        f"{label!r}. If it is an example, give --data.header false."
    )
    return under_header(table.path, table.rows, table.rows.index(row), report)


def _parts(cell: str, kind: str) -> list[str]:
    return labels.tags(cell) if kind == "tags" else [cell]


def _like_names(row: Row, words: int) -> bool:
    cells = filter(None, row.cells)
    return all(len(c) <= 30 and len(c.split()) <= words and not is_number(c) for c in cells)
