"""What the data modules of `Reasoning` share."""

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
from odeformer.tasks.problems.batches import CELLS_AT_ONCE
from odeformer.tasks.problems.data.encoding import EncodedExamples
from odeformer.tasks.problems.notation.layouts import Cells
from odeformer.tasks.problems.notation.symbols import Notation
from odeformer.tasks.problems.notation.table import Example

_EPOCH = 1000  # updates at least
_CELLS_IN_UPDATE = 2000


class Choices(NamedTuple):
    """What the data leaves open for a model. The first of each list is the one that it suggests."""

    layouts: list[Cells]
    cells: list[tuple[float, float]]  # of an input under each layout: the mean and the most
    reaches: list[str]
    many: bool


class ProblemData(Data):
    """A batch is (inputs, targets): ids with -1 as padding. Graphs add their edges.

    Attributes:
        own_notation: With the data's symbols.
        is_checked: Whether a checker verifies the answers. A held-out batch then ends in a
            `Written`, as it does where an input has several targets.
    """

    own_notation: Notation
    is_checked = False
    several_targets = has_many_answers = False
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
        for part in self.part_names:  # to fail before training
            self.part(part)
        cells = [self.cells_under(layout) for layout in layouts]
        return Choices(layouts, cells, ["near", "all"], self.has_many_answers)

    def cells_under(self, layout: Cells) -> tuple[float, float]:
        """The mean and the most."""
        lengths = [n for part in self.part_names for n in self.part(part).lengths or [0]]
        return fmean(lengths), max(lengths)

    def describe(self) -> dict[str, Any]:
        notation = self.notation
        size = notation.shape and np.add(notation.shape, notation.layout.spare).tolist()
        sizes = {"vocab_size": len(notation.inputs), "num_classes": len(notation.outputs)}
        graph = {"graph": True, "edge_kinds": notation.edge_kinds} if notation.edge_kinds else {}
        return sizes | graph | {"grid": size or notation.grid, "choices": self.choices()}

    def encoded(self, examples: Sequence[Example], held_out: bool = False) -> Examples:
        """A held-out example that the model has no room for is one that it gets wrong."""
        encoded = EncodedExamples(examples, self.notation, held_out)
        if lacking := encoded.lacking:
            self.report.note(
                f"{len(lacking):,} of {len(examples):,} held-out example(s) count as wrong, since "
                f"training had none like them. {lacking[0]}"
            )
        return Examples(len(examples), encoded, [row[1].size for row in encoded.rows])

    def train_dataloader(self) -> DataLoader[Any]:
        """An update has room for few new examples, so a small set is offered many times over."""
        examples = self.part("train")
        count = len(examples) * -(-_EPOCH * self.batch_size // len(examples))
        return self.shuffled(Examples(count, partial(_repeated, examples)))

    def in_order(self, examples: Examples, batch_size: int | None = None) -> DataLoader[Any]:
        """In large batches, since they shrink as their inputs halt."""
        lengths, given = examples.lengths or [CELLS_AT_ONCE], batch_size or self._batch_size
        size = max(1, int(CELLS_AT_ONCE / min(max(lengths), 2 * fmean(lengths))))
        options: dict[str, Any] = {"with_texts": self.is_checked or self.several_targets}
        options |= {} if given else {"most": CELLS_AT_ONCE}
        examples = Examples(len(examples), partial(examples.batch, **options), lengths)
        return super().in_order(examples, batch_size or max(size, given or 1))


def _repeated(examples: Examples, indices: list[int]) -> Any:
    return examples.batch([n % len(examples) for n in indices])
