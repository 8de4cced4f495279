"""Problems and their answers, from a table."""

import json
import math
from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.files.headers import Column
from odeformer.files.naming import part_files
from odeformer.files.rows import TableOptions
from odeformer.settings import keywords_of
from odeformer.tasks.common.data import Examples, existing
from odeformer.tasks.common.listed import ListedData
from odeformer.tasks.problems.data.base import ProblemData
from odeformer.tasks.problems.notation.layouts import Cells
from odeformer.tasks.problems.notation.symbols import Board, Notation
from odeformer.tasks.problems.notation.table import Example, Problem, read_problems

TABLES = "a table, or a folder with tables named train, valid and test"
_DISPUTED, _FEWEST_DISPUTED = 0.02, 3  # inputs with several targets that are no slips: share, count


class ProblemTable(ProblemData, ListedData):
    """Its examples are pairs of boards, with the place that each came from."""

    unfitted: Notation  # as yet without the data's symbols
    most_held_out = 500  # each takes many rounds at every validation

    def problems_in(self, path: Path) -> list[Problem]:
        return read_problems(path, self.options, self.columns, self.run_columns, self.report)

    def _use_table(
        self, path: str | None, input_column: Column, target_column: Column, options: TableOptions
    ) -> None:
        self.path, self.options = existing(path, TABLES), options
        self.columns = {"input": input_column, "target": target_column}

    @cached_property
    def own_notation(self) -> Notation:  # type: ignore[override]
        return self.unfitted.fitted(self._training_pairs)

    @cached_property
    def layouts(self) -> list[Cells]:
        """One that needs too many cells for some input is passed over, if another is left."""
        layouts = self.own_notation.layouts(self._training_pairs)
        return [one for one in layouts if self.cells_under(one)[1] < math.inf] or layouts

    def cells_under(self, layout: Cells) -> tuple[float, float]:
        if (key := repr(layout)) not in self._cells:
            notation = replace(self.given.notation or self.own_notation, layout=layout)
            cells = [notation.cells_needed(one.input) for one in chain(*self.found.values())]
            self._cells[key] = fmean(cells), max(cells)
        return self._cells[key]

    @cached_property
    def _cells(self) -> dict[str, tuple[float, float]]:
        return {}

    @property
    def _training_pairs(self) -> list[tuple[Board, Board]]:
        examples = self.found.get("train") or self.examples("train")  # which says what is missing
        return [(one.input, one.target) for one in examples]

    @cached_property
    def _disputed(self) -> list[list[str]]:
        """The places of each input that has several targets."""
        places = defaultdict(list)
        for part, examples in self.found.items():
            for one in examples:
                places[part, str(one.input)].append(one.where)
        return [own for own in places.values() if len(own) > 1]

    @property
    def several_targets(self) -> bool:  # type: ignore[override]
        return bool(self._disputed)

    @cached_property
    def has_many_answers(self) -> bool:  # type: ignore[override]
        """A few inputs with several targets are likelier to be slips."""
        count, examples = len(self._disputed), sum(map(len, self.found.values()))
        many = count >= max(_FEWEST_DISPUTED, _DISPUTED * examples)
        if count and not many and not self.serves_trained:
            self.report.note(
                f"{count:,} input(s) have several targets, such as in {self._disputed[0][0]} and "
                f"{self._disputed[0][1]}. If those are no slips, --model.answers many suits them."
            )
        return many

    def parse(self, problem: Problem, notation: Notation) -> Example:
        where, given, wanted = problem
        board = notation.board(given, f"The input in {where}")
        target = notation.board(wanted, f"The target in {where}", answer=True)
        return Example(board, target, where, given)

    def content(self, example: Any) -> bytes:
        symmetric = (self.given.notation or self.unfitted).symmetric
        copies = _turned_and_mirrored(example.input) if symmetric else [example.input]
        return json.dumps(min(copies)).encode()

    def find(self) -> dict[str, list[Any]]:
        notation, parts = self.given.notation or self.unfitted, {}
        for part, rows in self._problems.items():
            problems, distinct = self._complete(rows, notation), dict[str, Example]()
            for problem in problems:
                example = self.parse(problem, notation)
                distinct.setdefault(str(example[:2]), example)
            parts[part] = list(distinct.values())
            if copies := len(problems) - len(distinct):
                self.report.leave_out(copies, f"row(s) of {self.path} that repeat an earlier one.")
        return parts

    def read(self, part: str) -> Examples:
        return self.encoded(self.examples(part), held_out=part != "train")

    def _complete(self, problems: list[Problem], notation: Notation) -> list[Problem]:
        def is_complete(one: Problem) -> bool:
            return not (notation.is_blank(one.input) or notation.is_blank(one.target, answer=True))

        lacking = [one.where for one in problems if not is_complete(one)]
        if len(lacking) == len(problems):
            raise UsageError(f"No row has an input and a target, from {lacking[0]} on.")
        if lacking:
            what = f"row(s) without an input or a target, such as {lacking[0]}."
            self.report.leave_out(len(lacking), what)
        return list(filter(is_complete, problems))

    @cached_property
    def _problems(self) -> dict[str, list[Problem]]:
        files: dict[str, list[Path]] = {"train": [self.path]}
        if self.path.is_dir():
            files = part_files(self.path, self.report, shards=True)
        if "train" not in files and not (files and self.serves_trained):
            raise UsageError(f"{self.path} has no train file. --data.path must be {TABLES}.")
        return {
            part: [problem for path in paths for problem in self.problems_in(path)]
            for part, paths in files.items()
        }


class Puzzles(ProblemTable):
    """A table of inputs and targets, or a folder with train, valid and test tables.

    Without a valid file, about a tenth is held out, and at most 500 rows.

    Args:
        path: The file or folder.
        input_column: Its name, or its number from 1. Needed only where it is not plain.
        target_column: Likewise.
        symbols: characters, or words.
        grid: [rows, columns] if every input is such a grid; true if / divides an input's rows, or
            false if / is a symbol. By default true if most inputs hold a /.
        batch_size: Examples in a round, on each device; by default about 2,000 cells.
        target_symbols: As symbols, for the targets alone.
        workers: Processes that prepare batches ahead. They change no result.
    """

    @keywords_of(TableOptions)
    def __init__(
        self,
        path: str | None = None,
        input_column: int | str | None = None,
        target_column: int | str | None = None,
        symbols: str = "characters",
        grid: bool | list[int] | None = None,
        batch_size: int | None = None,
        *,
        target_symbols: str | None = None,
        workers: int = 0,
        **table: Any,
    ) -> None:
        super().__init__(batch_size, workers)
        self._use_table(path, input_column, target_column, TableOptions(**table))
        self.symbols, self.target_symbols = symbols, target_symbols or symbols
        checks.one_of("symbols", self.symbols, ("characters", "words"))
        checks.one_of("target_symbols", self.target_symbols, ("characters", "words"))
        if grid is not None:
            checks.grid_size("grid", grid)
        self.grid = grid

    @cached_property
    def unfitted(self) -> Notation:  # type: ignore[override]
        _, *columns = zip(*chain(*self._problems.values()), strict=True)
        words = self.symbols == "words", self.target_symbols == "words"
        return Notation.of(columns, words, self.grid)


def _turned_and_mirrored(board: Board) -> list[Board]:
    copies = []
    for rows in (board, [list(column) for column in zip(*board, strict=True)]):
        mirrored = [row[::-1] for row in rows]
        copies += [rows, rows[::-1], mirrored, mirrored[::-1]]
    return copies
