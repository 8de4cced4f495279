"""Finding the problems and their answers in a table."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from odeformer.errors import UsageError
from odeformer.inputs.columns import Column, Table, named_columns, read_table
from odeformer.inputs.notation import Board, Notation
from odeformer.inputs.report import Report, shortened
from odeformer.inputs.rows import Layout, key

_INPUTS = "input inputs puzzle puzzles question questions problem problems quiz quizzes maze"
_TARGETS = "target targets solution solutions answer answers output outputs"
_USUAL = {"input": _INPUTS.split(), "target": _TARGETS.split()}
_ROUNDED = re.compile(r"\d[.,]\d+E\+\d+")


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
    path: Path, encoding: str, given: dict[str, Column], layout: Layout, report: Report
) -> list[Problem]:
    """From the columns `given`, or else those with the usual names, or else the only two."""
    table = read_table(path, encoding, given, _USUAL, layout, report)
    chosen = named_columns(table, given, _USUAL)
    others = table.unnamed(chosen.values())
    if len(others) + len(chosen) == 2:
        chosen |= dict(zip([role for role in _USUAL if role not in chosen], others, strict=True))
    if len(set(chosen.values())) < 2:
        raise UsageError(
            f"It is not plain where {path} has its inputs and targets. {table.advice(given)}"
        )
    if table.header:
        report.columns = {role: table.header[n] for role, n in chosen.items()}
    first, second = chosen["input"], chosen["target"]
    found = [Problem(f"line {n} of {path}", cells[first], cells[second]) for n, cells in table.rows]
    whole = [problem for problem in found if all(problem)]
    if not whole:
        raise UsageError(f"{path} has no row with an input and a target. {table.advice(given)}")
    if partial := [problem.where for problem in found if not all(problem)]:
        report.leave_out(
            len(partial), f"row(s) without an input or a target, such as {partial[0]}."
        )
    if rounded := [p for p in whole if _ROUNDED.fullmatch(p.input) or _ROUNDED.fullmatch(p.target)]:
        report.note(
            f"A spreadsheet seems to have rounded a long number in {rounded[0].where}. If so, "
            "store the columns as text."
        )
    if not table.header and layout.header is None:
        _check_first_is_data(whole)
    return whole


def read_inputs(
    path: Path, encoding: str, column: Column, layout: Layout, known: Mapping[str, str]
) -> tuple[Table, int]:
    """A table that need not have targets, and its inputs. `known` has training's names."""
    given = {"input": column}
    usual = _USUAL | {role: [key(name), *_USUAL[role]] for role, name in known.items() if name}
    table = read_table(path, encoding, given, usual, layout, Report(), one_column=True)
    if chosen := named_columns(table, given, usual):
        return table, chosen["input"]
    free = table.unnamed([n for n, name in enumerate(table.header) if key(name) in usual["target"]])
    if len(free) not in (1, 1 + (not table.header)):
        raise UsageError(f"It is not plain where {path} has its inputs. {table.advice(given)}")
    return table, free[0]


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


def _check_first_is_data(problems: list[Problem]) -> None:
    """A header with names of its own shows by letters that no other row has."""
    (where, given, wanted), *rest = problems
    letters = {letter for letter in given + wanted if letter.isalpha()}
    if rest and letters - {letter for _, *texts in rest for text in texts for letter in text}:
        raise UsageError(
            f"It is not plain whether {where} is a header or an example: {shortened(given)!r}, "
            f"{shortened(wanted)!r}. Give --data.header true or false."
        )
