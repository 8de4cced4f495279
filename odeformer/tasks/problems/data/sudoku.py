"""Sudokus: generated, or the user's."""

import random
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.files.rows import TableOptions
from odeformer.settings import keywords_of
from odeformer.tasks.common.data import Examples
from odeformer.tasks.problems.data import sudoku_grids as grids
from odeformer.tasks.problems.data.base import Choices
from odeformer.tasks.problems.data.puzzles import ProblemTable
from odeformer.tasks.problems.notation.sudoku import SudokuNotation, check_solution
from odeformer.tasks.problems.notation.symbols import Notation
from odeformer.tasks.problems.notation.table import Example, Problem

_GENERATED = {"val": 200, "test": 500}
_TRAINING_CLUES = 28  # at most; fewer take long to find


class Sudoku(ProblemTable):
    """Generated puzzles with one solution each, or a table of puzzles and their solutions.

    Training sees each under a random symmetry of the game, with some of its answer shown. No
    symmetry turns a training solution into a held-out one.

    Args:
        path: A table, or a folder with train, valid and test tables. 0 or . is a blank.
        clues: Of a generated puzzle, where it can spare the rest. Training's have 28 at most.
        count: The training puzzles to generate.
        seed: Of the generator.
        shown: A training puzzle shows a random share of its blanks, up to this.
        boxes: Whether the model is told which cells share a row, a column or a box.
        batch_size: Puzzles in a round, on each device.
        input_column: The table's puzzles, by name or number. Needed only where it is not plain.
        target_column: Likewise, its solutions.
        workers: Processes that prepare batches ahead. They change no result.
    """

    unfitted = own_notation = SudokuNotation()

    @keywords_of(TableOptions)
    def __init__(
        self,
        path: str | None = None,
        clues: int = 36,
        count: int = 1000,
        seed: int = 0,
        shown: float = 0.4,
        boxes: bool = True,
        batch_size: int = 16,
        input_column: int | str | None = None,
        target_column: int | str | None = None,
        *,
        workers: int = 0,
        **table: Any,
    ) -> None:
        super().__init__(batch_size, workers)
        checks.whole("clues", clues, 17)
        checks.whole("count", count)
        checks.fraction("shown", shown)
        if clues > 80:
            raise UsageError(f"A Sudoku has from 17 to 80 clues, not {clues}.")
        self.clues, self.count, self.seed, self.shown, self.boxes = clues, count, seed, shown, boxes
        self.generated = path is None
        self.path = Path("the generated Sudokus")  # for messages
        options = TableOptions(**table)
        if path is not None:
            self._use_table(path, input_column, target_column, options)

    def reads(self, notation: Notation) -> bool:
        return isinstance(notation, SudokuNotation)

    def choices(self) -> Choices:
        """A cell depends on its whole row and column."""
        return super().choices()._replace(reaches=["all"])

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"box": [3, 3] if self.boxes else None}

    def parse(self, problem: Problem, notation: Notation) -> Example:
        example = super().parse(problem, notation)
        check_solution(example.input, example.target, f"The input in {problem.where}")
        return example

    def find(self) -> dict[str, list[Example]]:
        if not self.generated:
            return super().find()
        counts = {"train": self.count, **_GENERATED}
        return {part: self._generate(part, count) for part, count in counts.items()}

    def content(self, example: Any) -> bytes:
        """Puzzles with like solutions are one problem, since training shows some of the answer."""
        return b"%d" % grids.fingerprints(np.array(example.target, np.int8))[0]

    def read(self, part: str) -> Examples:
        examples = super().read(part)
        if part != "train":
            return examples
        batch = partial(_varied, examples, self.shown)
        return Examples(len(examples), batch, examples.lengths)

    def _generate(self, part: str, count: int) -> list[Example]:
        rng = random.Random(f"sudoku {self.seed} {part}")
        clues = min(self.clues, _TRAINING_CLUES) if part == "train" else self.clues
        solutions = [grids.random_solution(rng) for _ in range(count)]
        pairs = [(grids.dug(solution, clues, rng), solution) for solution in solutions]
        boards = np.reshape(pairs, (count, 2, 9, 9)).astype(str).tolist()
        return [
            Example(puzzle, solution, "a generated Sudoku", "".join(map("".join, puzzle)))
            for puzzle, solution in boards
        ]


def _varied(examples: Examples, shown: float, indices: list[int]) -> tuple[Tensor, Tensor]:
    rng = np.random.default_rng(int(torch.randint(2**62, ())))
    ids, targets = examples.batch(indices)
    pairs = torch.stack([ids, targets + 1], 1).flatten(2).numpy()  # as digits
    puzzles, solutions = grids.transformed(pairs, rng).reshape(-1, 2, 9, 9).swapaxes(0, 1)
    given = rng.random(puzzles.shape) < shown * rng.random((len(puzzles), 1, 1))
    return torch.from_numpy(np.where(given, solutions, puzzles)), torch.from_numpy(solutions - 1)
