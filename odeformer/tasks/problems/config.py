"""The settings of a reasoner, beside those of its transformer and of its way of answering."""

from dataclasses import dataclass
from functools import partial

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.settings import setting
from odeformer.tasks.common.config import FROM_DATA, ModelConfig
from odeformer.tasks.problems.notation.layouts import LAYOUTS
from odeformer.tasks.problems.ways import WAYS


def probability(name: str, value: float) -> None:
    checks.non_negative(name, value)
    if value > 1:
        raise UsageError(f"{name} is a probability from 0 to 1, such as 0.9, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class ReasonerConfig(ModelConfig):
    vocab_size: int = setting(None, f"The number of input ids.{FROM_DATA}", checks.whole)
    num_classes: int = setting(
        None, f"The number of target ids; by default as many.{FROM_DATA}", checks.whole
    )
    grid: bool | list[int] = setting(
        False,
        f"false for sequences, true for grids, or all grids' size.{FROM_DATA}",
        checks.grid_size,
    )
    box: list[int] | None = setting(
        None,
        f"Heads then look along rows, columns and boxes of this size.{FROM_DATA}",
        checks.grid_size,
    )
    graph: bool = setting(False, f"Whether cells are nodes, with edges in the call.{FROM_DATA}")
    layout: str = setting(
        "cells",
        "cells: the answer stands under the input. free: it follows the input at its own pace. "
        "ends: the input's parts are read from both ends.",
        partial(checks.one_of, valid=LAYOUTS),
    )
    backwards: bool = setting(False, "Under ends, whether the answer is written from its end.")
    tracks: int = setting(1, f"The ids that a cell reads.{FROM_DATA}", checks.whole)
    reach: str = setting(
        "all",
        "near: a cell sees only its neighbours, so any size will do. all: it attends too.",
        partial(checks.one_of, valid=("near", "all")),
    )
    answers: str = setting(
        "one",
        "one; many if an input has several right answers; or searched if its one answer takes "
        "guessing and backtracking to find.",
        partial(checks.one_of, valid=WAYS),
    )
    test_rounds: int | None = setting(
        None, "The most rounds in validation and use; by default they grow with size.", checks.whole
    )
    base_rounds: int | None = setting(
        None, "Without test_rounds, the most at the size of training; more beyond.", checks.whole
    )
    confidence: float = setting(
        0.9, "An input halts when the model is this sure of it; 1 for never.", probability
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.whole("vocab_size", self.vocab_size)
        object.__setattr__(self, "num_classes", self.num_classes or self.vocab_size)
        if not isinstance(self.grid, bool):
            object.__setattr__(self, "grid", list(self.grid))
        if self.box is not None and (isinstance(self.grid, bool) or isinstance(self.box, bool)):
            raise UsageError("box is [rows, columns], and needs a grid of one size, such as [9,9].")
        if self.layout != "cells" and (self.grid or self.graph):
            raise UsageError(f"layout={self.layout} is for sequences. Give --model.layout cells.")
        if self.layout == "free" and WAYS[self.answers].by_cell:
            raise UsageError(
                f"answers={self.answers} decides cell by cell, and layout=free gives a symbol no "
                "cell of its own. Give --model.layout cells or ends, or --model.answers one."
            )
