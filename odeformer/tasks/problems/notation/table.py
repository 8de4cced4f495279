"""Finding the problems and their answers in a table."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from odeformer.errors import UsageError
from odeformer.files.columns import Table, named_columns, read_table
from odeformer.files.headers import Column, Wanted
from odeformer.files.report import Report
from odeformer.files.rows import TableOptions
from odeformer.tasks.problems.notation.symbols import Board

_INPUTS = "input inputs puzzle puzzles question questions problem problems quiz quizzes maze"
_TARGETS = "target targets solution solutions answer answers output outputs"
_USUAL = {"input": _INPUTS.split(), "target": _TARGETS.split()}
_ROUNDED = re.compile(r"\d[.,]\d+E\+(1[1-9]|[2-9]\d|\d{3})")  # as a spreadsheet saves a long number


class Problem(NamedTuple):
    where: str  # such as "line 7 of sums.csv"
    input: str
    target: str


class Example(NamedTuple):
    input: Board
    target: Board
    where: str
    text: str = ""  # of the input


def read_problems(
    path: Path,
    options: TableOptions,
    picked: Mapping[str, Column],
    known: Mapping[str, str] | None,
    report: Report,
) -> list[Problem]:
    """From the columns `picked`, or else those with the usual names, or else the only two."""
    wanted = Wanted(picked, _USUAL, known)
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
    wanted = Wanted({"input": column}, _USUAL, known)
    table = read_table(path, options, wanted, Report())
    found = list(named_columns(table, wanted).values())
    found = found or table.left(table.named(wanted.names("target")) + table.predicted())
    if not found or len(found) > (1 if table.named(wanted.roles()) else 2):
        raise table.unclear(wanted.picked)
    table.exact_column(found[0])
    return table, found[0]
