"""Finding the problems and their answers in a table."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from odeformer.errors import UsageError
from odeformer.inputs.columns import Table, named_columns, read_table
from odeformer.inputs.headers import Cells, Column, Wanted, reads_like_names
from odeformer.inputs.notation import Board, Notation
from odeformer.inputs.report import Report
from odeformer.inputs.rows import TableOptions, key

_INPUTS = "input inputs puzzle puzzles question questions problem problems quiz quizzes maze"
_TARGETS = "target targets solution solutions answer answers output outputs"
_USUAL = {"input": _INPUTS.split(), "target": _TARGETS.split()}
_ROUNDED = re.compile(r"\d[.,]\d+E\+(1[1-9]|[2-9]\d|\d{3})")  # as a spreadsheet saves a long number
_FEW_LETTERS = 12  # too few to spell two names by chance


class Problem(NamedTuple):
    where: str  # such as "line 7 of sums.csv"
    input: str
    target: str


class Example(NamedTuple):
    input: Board
    target: Board
    where: str
    content: bytes = b""  # what examples that are the same problem share


def read_problems(
    path: Path,
    options: TableOptions,
    picked: Mapping[str, Column],
    known: Mapping[str, str] | None,
    report: Report,
) -> list[Problem]:
    """From the columns `picked`, or else those with the usual names, or else the only two."""
    wanted = Wanted(picked, _USUAL, _is_header, known)
    table = read_table(path, options, wanted, report)
    chosen = named_columns(table, wanted)
    left = table.left(chosen.values())
    if len(left) + len(chosen) == 2:
        chosen |= dict(zip([role for role in _USUAL if role not in chosen], left, strict=True))
    if len(set(chosen.values())) < 2:
        raise table.unclear(picked)
    if table.header:
        report.columns = {role: table.header[n] for role, n in chosen.items()}

    places = [f"line {row.line} of {path}" for row in table.rows]
    columns = [table.exact_column(chosen[role]) for role in _USUAL]
    problems = list(map(Problem, places, *columns))
    if options.formats and known is None:
        for where, *texts in problems:
            if rounded := next(filter(_ROUNDED.fullmatch, texts), None):
                raise UsageError(
                    f"A spreadsheet rounded a long number to {rounded} in {where}. Store the "
                    "column as text and enter it again, or give --data.formats false to keep that."
                )
    return problems


def read_inputs(
    path: Path, options: TableOptions, column: Column, known: Mapping[str, str] | None
) -> tuple[Table, int]:
    """A table that need not have targets, and its column of inputs."""
    wanted = Wanted({"input": column}, _USUAL, _is_header, known)
    table = read_table(path, options, wanted, Report())
    found = list(named_columns(table, wanted).values())
    found = found or table.left(table.named(wanted.names("target")) + table.predicted())
    if not found or len(found) > (1 if table.header else 2):
        raise table.unclear(wanted.picked)
    table.exact_column(found[0])
    return table, found[0]


def parsed(problem: Problem, notation: Notation) -> Example:
    where, given, wanted = problem
    return Example(
        notation.board(given, f"The input in {where}"),
        notation.board(wanted, f"The target in {where}", answer=True),
        where,
    )


def distinct(examples: Iterable[Example]) -> list[Example]:
    """Each input once."""
    seen: dict[object, Example] = {}
    for example in examples:
        earlier = seen.setdefault(tuple(map(tuple, example.input)), example)
        if earlier.target != example.target:
            raise UsageError(
                f"The input in {example.where} is also in {earlier.where}, with another target. A "
                "model learns one answer for each input, so keep one of them."
            )
    return list(seen.values())


def _is_header(cells: Cells, below: list[Cells], named: bool) -> bool | None:
    """A row is an example if it is written as those below are, and as names would not be."""
    letters = {symbol for symbol in set("".join(map("".join, below))) if symbol.isalpha()}
    has_new_letters = any(symbol.isalpha() for symbol in set("".join(cells)) - letters)
    like_names = reads_like_names(cells)
    if not has_new_letters and (not like_names or len(letters) <= _FEW_LETTERS):
        return False
    sample = below[:200]
    word_pairs = [other for other in sample if reads_like_names(other)]
    if like_names and len(word_pairs) > len(sample) / 2:
        counts = Counter(tie for other in word_pairs for tie in _ties(other))
        usual = {tie for tie, count in counts.items() if count > 0.9 * len(word_pairs)}
        if usual and usual <= _ties(cells):
            return None if named else False
        if usual and named:
            return True
    if not named:
        return None if below else False
    # In a table of words, to take "answer" for a name would swap the columns.
    swaps = key(cells[0]) in _USUAL["target"] or key(cells[-1]) in _USUAL["input"]
    return None if swaps and len(cells) == 2 and word_pairs else True


def _ties(cells: Cells) -> set[str]:
    """What ties a row's last two cells, as a word is tied to its plural or its reverse."""
    first, second = [key(cell) for cell in cells if cell.strip()][-2:]
    ties = {f"{len(second) - len(first)} longer"}
    if set(first) <= set(second):
        ties.add("no letter lost")
    if set(first) >= set(second):
        ties.add("no letter gained")
    if first[:2] == second[:2]:
        ties.add("the same start")
    return ties
