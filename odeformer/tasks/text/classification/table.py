"""Finding the texts and their labels in a table. Spaces around either mean nothing."""

import math
import statistics
import unicodedata
from collections.abc import Collection, Mapping
from pathlib import Path

from odeformer.errors import UsageError
from odeformer.files import labels
from odeformer.files.columns import Table, named_columns, read_table
from odeformer.files.headers import Column, Wanted, holds_numbers
from odeformer.files.report import Report, shortened
from odeformer.files.rows import TableOptions, Typed, key

_TEXTS = "text sentence review content message comment tweet document body utterance"
_LABELS = {
    "classes": "label labels class category sentiment target topic intent",
    "numbers": "label labels target score rating value sentiment",
    "tags": "tags tag label labels class classes category categories target topic topics",
}


def wanted_columns(
    picked: Mapping[str, Column],
    kind: str,
    known: Mapping[str, str] | None = None,
    classes: Collection[str] = (),
) -> Wanted:
    """`kind` is that of the labels. A row with one of the `classes` is no header."""
    usual = {"text": _TEXTS.split(), "label": _LABELS[kind].split()}
    return Wanted(picked, usual, known, classes)


def read_labelled(
    path: Path, options: TableOptions, wanted: Wanted, kind: str, report: Report
) -> list[tuple[str, str]]:
    """Pairs of a text and its label. A number is given as Python writes it."""
    table = read_table(path, options, wanted, report)
    chosen = _both_columns(table, named_columns(table, wanted), kind)
    if len(set(chosen.values())) < 2:
        raise table.unclear(wanted.picked)
    if table.header:
        report.columns = {role: table.header[chosen[role]] for role in wanted.picked}
    if kind == "numbers":  # with all the digits that a workbook's format may hide
        cells = [str(c.value) if isinstance(c, Typed) else c for c in table.column(chosen["label"])]
    else:
        cells = _cells(table, chosen["label"], options, lists=kind == "tags")

    missing = {"classes": ("",), "numbers": labels.MISSING, "tags": ()}[kind]
    texts, found, lacking = [], {}, []
    column = _cells(table, chosen["text"], options)
    for row, text, label in zip(table.rows, column, cells, strict=True):
        if text.strip() and key(label) not in missing and row.line not in table.short:
            texts.append(text.strip())
            found[row.line] = unicodedata.normalize("NFC", label.strip())
        else:
            lacking.append(row.line)
    if lacking:
        what = f"row(s) of {path} that lack a text or a label, such as line {lacking[0]}."
        report.leave_out(len(lacking), what)
    if not texts:
        raise UsageError(f"{path} has no row with a text and a label. {table.advice(chosen)}")
    if blank := [line for line, label in found.items() if not label]:
        report.note(
            f"Took {len(blank):,} row(s) of {path} with a blank label, such as line {blank[0]}, "
            "to have no tags. Remove rows that are just not labelled yet."
        )
    if kind != "numbers":
        return list(zip(texts, found.values(), strict=True))
    *others, last = values = labels.numbers(path, found)
    is_total = len(others) > 5 and last > max(others) and math.isclose(last, sum(others))
    if is_total and wanted.known is None:
        raise UsageError(f"Line {max(found)} of {path} is the total of those above. Remove it.")
    return list(zip(texts, map(repr, values), strict=True))


def read_texts(
    path: Path, options: TableOptions, column: Column, known: Mapping[str, str] | None, kind: str
) -> tuple[Table, int]:
    """A table that need not have labels, and its column of texts."""
    wanted = wanted_columns({"text": column}, kind, known)
    table = read_table(path, options, wanted, Report())
    chosen = named_columns(table, wanted)
    left = table.left(table.named(wanted.names("label")) + table.predicted())
    worded = [n for n in left if not holds_numbers(table.column(n))] or left
    if not chosen and len(worded) == 1:
        chosen = {"text": worded[0]}
    elif not table.named(wanted.roles()):
        chosen = _both_columns(table, chosen, kind)
    if "text" not in chosen:
        raise table.unclear(wanted.picked)
    _cells(table, chosen["text"], options)
    return table, chosen["text"]


def _cells(table: Table, column: int, options: TableOptions, lists: bool = False) -> list[str]:
    """Refused if they would be read as brackets and commas."""
    cells, nested = table.exact_column(column), dict if lists else (dict, list)
    for row, cell in zip(table.rows, cells, strict=True):
        if options.formats and isinstance(cell, Typed) and isinstance(cell.value, nested):
            raise UsageError(
                f"{table.path}: line {row.line} has {shortened(cell)} in place of one text or "
                "label. Save an example in each row, with its words joined. Lists of labels need "
                "--data.labels tags, and --data.formats false reads the brackets as text."
            )
    return cells


def _both_columns(table: Table, named: dict[str, int], kind: str) -> dict[str, int]:
    """Of two columns without names, the labels are the numbers, or have fewer values."""
    left = table.left(named.values())
    if len(named) == 1 and len(left) == 1:
        return {"text": left[0], "label": left[0]} | named
    if named or len(left) != 2:
        return named
    cells = {n: [cell.strip() for cell in table.column(n) if cell.strip()] for n in left}
    values = {n: len({part for cell in cells[n] for part in _parts(cell, kind)}) for n in left}
    length = {n: statistics.fmean(map(len, cells[n])) for n in left}
    orders = [left, left[::-1]]
    for label, text in orders:
        only_numbers = holds_numbers(cells[label]) and not holds_numbers(cells[text])
        if only_numbers and (kind == "numbers" or length[label] <= length[text]):
            return {"text": text, "label": label}
    for label, text in orders:
        fewer_and_shorter = values[label] < values[text] and length[label] <= length[text]
        far_shorter = values[label] == values[text] and 2 * length[label] < length[text]
        if 2 * values[label] <= values[text] or fewer_and_shorter or far_shorter:
            return {"text": text, "label": label}
    return {}


def _parts(cell: str, kind: str) -> list[str]:
    return labels.tags(cell.strip()) if kind == "tags" else [cell.strip()]
