"""What the data modules of `Reasoning` share."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader

from odeformer.errors import UsageError
from odeformer.tasks.common.data import Data, Examples
from odeformer.tasks.common.spec import InputSpec
from odeformer.tasks.problems.batches import CELLS_AT_ONCE, Written, collated
from odeformer.tasks.problems.notation.layouts import Cells, NoRoom
from odeformer.tasks.problems.notation.symbols import EMPTY, MOST_ATTENDED, Notation
from odeformer.tasks.problems.notation.table import Example

_EPOCH = 1000  # updates at least
_CELLS_IN_UPDATE = 2000
_UNWRITABLE = -2  # in a held-out target: a cell that no output gets right


class Choices(NamedTuple):
    """What the data leaves open for a model. The first of each list is the one that it suggests."""

    layouts: list[Cells]
    reaches: list[str]
    several_targets: bool


class ProblemData(Data):
    """A batch is (inputs, targets): ids with -1 as padding. Graphs add their edges.

    Attributes:
        own_notation: With the data's symbols.
        is_checked: Whether a checker verifies the answers. A held-out batch then ends in a
            `Written`, as it does where an input has several targets.
    """

    own_notation: Notation
    is_checked = False
    several_targets = False
    _layout: Cells | None = None

    def __init__(self, batch_size: int | None, workers: int) -> None:
        super().__init__(1 if batch_size is None else batch_size, workers)
        self._batch_size = batch_size

    @property
    def batch_size(self) -> int:
        if self._batch_size is not None:
            return self._batch_size
        cells = fmean((self.part("train").lengths or [1])[:1000])
        return min(64, max(8, int(_CELLS_IN_UPDATE / cells)))

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        self._batch_size = size

    @cached_property
    def layouts(self) -> list[Cells]:
        return [self.own_notation.layout]

    def use_layout(self, name: str, backwards: bool) -> None:
        for layout in self.choices().layouts:
            if (layout.name, layout.backwards) == (name, backwards):
                if layout != self.notation.layout:
                    self._layout, self._parts = layout, {}
                return
        raise UsageError(f"This data has no layout {name}. Build the task from data.describe().")

    @property
    def notation(self) -> Notation:
        if self.given.notation is not None:
            return self.given.notation
        return replace(self.own_notation, layout=self._layout or self.layouts[0])

    @property
    def spec(self) -> InputSpec:
        return replace(self.given, notation=self.notation)

    def check_spec(self, spec: InputSpec, trained: bool) -> None:
        if spec.notation is None or not self.reads(spec.notation):
            raise UsageError(
                f"The model was trained on another kind of data than this {type(self).__name__}. "
                "Use its own --data, with the same settings."
            )

    def reads(self, notation: Notation) -> bool:
        return notation.edge_kinds is None

    def choices(self) -> Choices:
        layouts = [self.given.notation.layout] if self.given.notation else self.layouts
        largest = max(max(self.part(part).lengths or [0]) for part in self.part_names)
        reaches = ["near", "all"] if largest <= MOST_ATTENDED else ["near"]
        return Choices(layouts, reaches, self.several_targets)

    def describe(self) -> dict[str, Any]:
        notation = self.notation
        size = notation.shape and np.add(notation.shape, notation.layout.spare).tolist()
        sizes = {"vocab_size": len(notation.inputs), "num_classes": len(notation.outputs)}
        graph = {"graph": True, "edge_kinds": notation.edge_kinds} if notation.edge_kinds else {}
        return sizes | graph | {"grid": size or notation.grid, "choices": self.choices()}

    def encoded(self, examples: Sequence[Example], held_out: bool = False) -> Examples:
        """A held-out example that the model has no room for is one that it gets wrong."""
        notation, rows, lacking = self.notation, [], []
        for one in examples:
            given = None
            try:
                given = notation.encoded(one.input, f"The input in {one.where}")
                wanted = notation.target_ids(one.target, given.size, f"The target in {one.where}")
            except NoRoom as error:
                if not held_out:
                    raise
                lacking.append(error)
                empty = [[EMPTY] * len(row) for row in notation.cells_of(one.input)]
                given = given or notation.encoded(empty, f"The input in {one.where}")
                wanted = np.full(given.size if notation.grid else given.size[1:], _UNWRITABLE)
            rows.append((given.ids, wanted, given.edges))
        if lacking:
            self.report.note(
                f"{len(lacking):,} of {len(rows):,} held-out example(s) count as wrong, since "
                f"training had none like them. {lacking[0]}"
            )
        written = _written(examples) if held_out else None
        return Examples(
            len(rows), partial(self._collated, rows, written), [row[1].size for row in rows]
        )

    def _collated(self, rows: list[Any], written: Written | None, indices: list[int]) -> Any:
        batch = collated([rows[n] for n in indices])
        if written and (self.is_checked or self.several_targets):
            return (*batch, Written._make([part[n] for n in indices] for part in written))
        return batch

    def train_dataloader(self) -> DataLoader[Any]:
        """An update has room for few new examples, so a small set is offered many times over."""
        examples = self.part("train")
        count = len(examples) * -(-_EPOCH * self.batch_size // len(examples))
        return self.shuffled(Examples(count, partial(_repeated, examples)))

    def in_order(self, examples: Examples, batch_size: int | None = None) -> DataLoader[Any]:
        """In large batches, since they shrink as their inputs halt."""
        size = max(1, CELLS_AT_ONCE // max(examples.lengths or [CELLS_AT_ONCE]))
        return super().in_order(examples, batch_size or max(size, self._batch_size or 1))


def _written(examples: Sequence[Example]) -> Written:
    by_input = defaultdict(list)
    for one in examples:
        by_input[str(one.input)].append(one.target)
    texts, targets = [one.text for one in examples], [by_input[str(one.input)] for one in examples]
    return Written(texts, targets)


def _repeated(examples: Examples, indices: list[int]) -> Any:
    return examples.batch([n % len(examples) for n in indices])
