"""What a table's labels mean: classes, numbers or sets of tags."""

import ast
import json
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from odeformer.errors import UsageError
from odeformer.files.report import listed, shortened
from odeformer.files.rows import is_number, key

KINDS = ("classes", "numbers", "tags")
MISSING = {"", "na", "n/a", "nan", "null", "none", "-", "?"}  # in a column of numbers
MISSING |= {"#n/a", "#div/0!", "#value!", "#ref!", "#num!"}
_LARGEST = 1e30  # leaves room in float32
_SLIPS = 0.05  # of the rows of a label, up to which another letter case is taken for one
_WHOLE = re.compile(r"([-+]?\d+)(\.0+|,00?)?")
_GROUPED = {  # whole digits in threes, by the decimal mark that goes with them
    ".": re.compile(r"[-+]?[1-9]\d{0,2}([, '’]\d{3})+(\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}([. '’]\d{3})+(,\d*)?"),
}
_PLAIN = str.maketrans("−－．\u00a0\u202f", "--.  ")
_BETWEEN_TAGS = re.compile(r"[,;|\n]")


def class_key(label: str, cased: bool = False) -> str:
    """The same for `1` and `1.0`, and unless it is `cased` for `Good` and `good`."""
    whole = _WHOLE.fullmatch(label)
    return whole[1] if whole else " ".join((label if cased else key(label)).split())


def refuse_twins(counts: Counter[str], known: Sequence[str], source: object) -> None:
    """Of labels that differ only in case, a rare one is a slip. A common one may mean more."""
    commonest: dict[str, str] = {}
    for label, count in counts.most_common():
        twin = commonest.setdefault(class_key(label), label)
        differs = class_key(label, cased=True) != class_key(twin, cased=True)
        if differs and count > max(1, _SLIPS * counts[twin]) and not {label, twin} <= set(known):
            raise UsageError(
                f"{source} has {counts[twin]:,} rows with the label {shortened(twin)!r} and "
                f"{count:,} with {shortened(label)!r}. Give --data.case_sensitive true if those "
                "are two labels, or false if they are one."
            )


def spellings(
    counts: Counter[str], known: Sequence[str], source: object, cased: bool = False
) -> dict[str, str]:
    """Each label's class: as `known` spells it, or else in its commonest spelling."""
    whole, key_of = all(map(_WHOLE.fullmatch, counts)), partial(class_key, cased=cased)
    usual = {key_of(name): name for name in reversed(known)}
    for label, _ in counts.most_common():
        usual.setdefault(key_of(label), key_of(label) if whole else label)
    exact = set(known)
    names = {label: label if label in exact else usual[key_of(label)] for label in counts}
    if others := [label for label in counts if names[label] != label]:
        warnings.warn(
            f"Read the label(s) {listed(others)} of {source} as "
            f"{listed([names[label] for label in others])}.",
            stacklevel=2,
        )
    return names


def numbers(path: Path, cells: Mapping[int, str]) -> list[float]:
    """The cells, given by line, under the one decimal mark that suits them all."""
    readings = [{line: _number(cell, mark) for line, cell in cells.items()} for mark in ".,"]
    with_point, with_comma = readings
    fitting = [values for values in readings if None not in values.values()]

    def refusal(line: int, problem: str) -> UsageError:
        return UsageError(f"{path}: the label {shortened(cells[line])!r} in line {line} {problem}.")

    for line in cells:
        if with_point[line] is None and with_comma[line] is None:
            cure = "Write it like 1234.5, or choose other --data.labels"
            raise refusal(line, f"is not a plain number. {cure}")
    values = []
    for line, value in (fitting[0] if fitting else with_point).items():
        reads_both_ways = len(fitting) == 2 and "," in cells[line] and value != with_comma[line]
        if value is None or reads_both_ways:
            raise refusal(
                line, "has a comma that may mark decimals or thousands. Write it like 1234.5"
            )
        if abs(value) > _LARGEST:
            raise refusal(line, f"is over the limit of {_LARGEST:g}. Use a larger unit")
        values.append(value)
    return values


def _number(cell: str, mark: str) -> float | None:
    cell = cell.translate(_PLAIN)
    if _GROUPED[mark].fullmatch(cell):
        cell = re.sub(rf"[^-+\d{mark}]", "", cell)
    other_mark = "," if mark == "." else "."
    return float(cell.replace(",", ".")) if is_number(cell) and other_mark not in cell else None


def tags(cell: str) -> list[str]:
    """From `a, b`, `a;b`, `a|b`, or a list as JSON or Python writes it."""
    is_list = cell.startswith("[") and cell.endswith("]")
    found = _list(cell) if is_list else _BETWEEN_TAGS.split(cell)
    names = (unicodedata.normalize("NFC", str(tag)).strip() for tag in found if tag is not None)
    return list(dict.fromkeys(filter(None, names)))


def _list(cell: str) -> list[object]:
    if quoted := re.fullmatch(r"\[((?:\s*'[^'\\]*')*)\s*\]", cell):  # NumPy writes no commas
        return re.findall(r"'([^']*)'", quoted[1])
    for parse in (json.loads, ast.literal_eval) if len(cell) < 100_000 else (json.loads,):
        try:
            return list(parse(cell))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return list(_BETWEEN_TAGS.split(cell[1:-1]))


def warn_unless_classes(names: Sequence[str], source: object) -> None:
    given = [name for name in names if key(name) not in MISSING]
    fractions = [name for name in given if not _WHOLE.fullmatch(name)]
    sets = {name: tags(name) for name in names}
    uses = Counter(key(tag) for found in sets.values() for tag in found)
    joined = [
        name for name, found in sets.items() if found[1:] and any(uses[key(t)] > 1 for t in found)
    ]
    if fractions and all(map(is_number, given)):
        sample, advice = fractions, "To predict a number, give --data.labels numbers."
    elif joined:
        sample, advice = joined, "To predict each tag on its own, give --data.labels tags."
    else:
        return
    warnings.warn(
        f"Each label of {source}, such as {listed(sample[:2])}, is taken as a class. {advice}",
        stacklevel=2,
    )
