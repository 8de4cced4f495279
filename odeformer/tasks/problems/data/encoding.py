"""Examples as ids. A worker gets these alone, and not their data module."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from odeformer.tasks.problems.batches import CELLS_AT_ONCE, Written, collated
from odeformer.tasks.problems.notation.layouts import NoRoom
from odeformer.tasks.problems.notation.symbols import EMPTY, Notation
from odeformer.tasks.problems.notation.table import Example
from odeformer.tasks.problems.shapes import box_of, cost, like_shaped

_UNWRITABLE = -2  # in a held-out target: a cell that no output gets right
_MOST_PADDED = 4 * CELLS_AT_ONCE  # cells of a batch that a loader pads, whatever their shapes


class EncodedExamples:
    """Called with indices, it gives their batch.

    Attributes:
        lacking: Why each held-out example that the model has no room for counts as wrong.
    """

    def __init__(self, examples: Sequence[Example], notation: Notation, held_out: bool) -> None:
        self.rows, self.shapes, self.lacking = [], [], list[str]()
        for one in examples:
            given = None
            try:
                given = notation.encoded(one.input, f"The input in {one.where}")
                wanted = notation.target_ids(one.target, given.size, f"The target in {one.where}")
            except NoRoom as error:
                if not held_out:
                    raise
                self.lacking.append(str(error))
                empty = [[EMPTY] * len(row) for row in notation.cells_of(one.input)]
                given = given or notation.encoded(empty, f"The input in {one.where}")
                wanted = np.full(given.size if notation.grid else given.size[1:], _UNWRITABLE)
            self.rows.append((given.ids, wanted, given.edges))
            self.shapes.append(given.shape)
        self.written = _written(examples if held_out else ())

    def __call__(self, indices: list[int], with_texts: bool = False, most: float = np.inf) -> Any:
        shapes, parts = [self.shapes[n] for n in indices], [indices]
        if len(shapes) * cost(box_of(shapes)) > _MOST_PADDED:
            parts = [[indices[n] for n in own] for own in like_shaped(shapes, most, in_order=True)]
        batches: list[Any] = [collated([self.rows[n] for n in own]) for own in parts]
        if with_texts:
            batches = [
                (*one, self.written.among(own)) for one, own in zip(batches, parts, strict=True)
            ]
        return batches if len(batches) > 1 else batches[0]


def _written(examples: Sequence[Example]) -> Written:
    by_input = defaultdict(list)
    for one in examples:
        by_input[str(one.input)].append(one.target)
    return Written([one.text for one in examples], [by_input[str(one.input)] for one in examples])
