"""Generated mazes."""

import math
import random
from functools import partial
from typing import Any

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.tasks.common.data import Examples
from odeformer.tasks.problems.data.base import ProblemData
from odeformer.tasks.problems.data.encoding import EncodedExamples
from odeformer.tasks.problems.data.maze_grids import PATH, SQUARES, fingerprint, random_maze
from odeformer.tasks.problems.notation.symbols import EMPTY, MOST_CELLS, Notation
from odeformer.tasks.problems.notation.table import Example

_COUNTS = {"train": 100_000, "val": 200, "test": 500}
_HELD_OUT = {0: "val", 1: "test"}  # an eighth of all walls each, whatever the seed


class Mazes(ProblemData):
    """Mazes with one way from S to E, which the target marks with o. # is a wall and . is floor.

    No training maze has the walls of a held-out one, even turned or mirrored. Many wind in
    long corridors, or have S far from E, since the ways through a larger maze are long.

    Args:
        size: The squares on a side, walls included: an odd number from 5.
        seed: Of the generator.
        batch_size: Mazes in a round, on each device; by default about 2,000 squares.
        workers: Processes that prepare batches ahead. They change no result.
    """

    own_notation = Notation(inputs=(EMPTY, *SQUARES), outputs=(*SQUARES, PATH), grid=True)

    def __init__(
        self, size: int = 9, seed: int = 0, batch_size: int | None = None, workers: int = 0
    ) -> None:
        super().__init__(batch_size, workers)
        checks.whole("size", size, 5)
        if size % 2 == 0 or size**2 > MOST_CELLS:
            raise UsageError(
                f"size counts rooms and the walls around them, so it is odd, from 5 to "
                f"{math.isqrt(MOST_CELLS) - 1}, not {size}."
            )
        self.size, self.seed = size, seed

    def read(self, part: str) -> Examples:
        batch = partial(_batch, partial(_example, self.size, self.seed, part), self.notation)
        return Examples(_COUNTS[part], batch, [self.size**2] * _COUNTS[part])

    def example(self, part: str, index: int) -> Example:
        return _example(self.size, self.seed, part, index)


def _example(size: int, seed: int, part: str, index: int) -> Example:
    rng = random.Random(f"maze {seed} {part} {index}")
    winding, far = (index % 4 > 0, index % 5 < 2) if part == "train" else (False, False)
    while True:
        maze, marked = random_maze(size, rng, winding, far)
        if _HELD_OUT.get(fingerprint(maze) % 8, "train") == part:
            given, target = list(map(list, maze)), list(map(list, marked))
            return Example(given, target, "a generated maze", "/".join(maze))


def _batch(example: Any, notation: Notation, indices: list[int], **options: Any) -> Any:
    examples = EncodedExamples(list(map(example, indices)), notation, held_out=bool(options))
    if examples.lacking:
        raise UsageError(examples.lacking[0])
    return examples(list(range(len(indices))), **options)
