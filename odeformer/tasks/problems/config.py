"""The settings of a reasoner, beside those of its transformer."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.settings import Check, setting
from odeformer.tasks.common.config import ModelConfig
from odeformer.tasks.problems.notation.layouts import LAYOUTS

_FROM_DATA = " The command takes it from the data."
_FROM_TRAINING = " Training sets it."


def _unless_none(check: Check, name: str, value: Any) -> None:
    if value is not None:
        check(name, value)


def _probability(name: str, value: Any) -> None:
    checks.non_negative(name, value)
    if value > 1:
        raise UsageError(f"{name} is a probability from 0 to 1, such as 0.9, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class ReasonerConfig(ModelConfig):
    vocab_size: int = setting(None, f"The number of input ids.{_FROM_DATA}", checks.whole)
    num_classes: int = setting(
        None, f"The number of target ids; by default as many.{_FROM_DATA}", checks.whole
    )
    grid: bool | list[int] = setting(
        False,
        f"false for sequences, true for grids, or all grids' size.{_FROM_DATA}",
        checks.grid_size,
    )
    box: list[int] | None = setting(
        None,
        f"Heads then look along rows, columns and boxes of this size.{_FROM_DATA}",
        checks.grid_size,
    )
    graph: bool = setting(False, f"Whether cells are nodes, with edges in the call.{_FROM_DATA}")
    layout: str = setting(
        "cells",
        "cells: the answer stands under the input. free: it follows the input at its own pace. "
        "ends: the input's parts are read from both ends.",
        partial(checks.one_of, valid=LAYOUTS),
    )
    backwards: bool = setting(False, "Under ends, whether the answer is written from its end.")
    tracks: int = setting(1, f"The ids that a cell reads.{_FROM_DATA}", checks.whole)
    reach: str = setting(
        "all",
        "near: a cell sees only its neighbours, so any size will do. all: it attends too.",
        partial(checks.one_of, valid=("near", "all")),
    )
    answers: str = setting(
        "one",
        "one; many if an input has several right answers; or searched if its one answer takes "
        "guessing and backtracking to find.",
        partial(checks.one_of, valid=("one", "many", "searched")),
    )
    test_rounds: int | None = setting(
        None, "The most rounds in validation and use; by default they grow with size.", checks.whole
    )
    settle: float | None = setting(
        0.05,
        "An input is at rest when no cell's state moves by this much; null never waits for that.",
        partial(_unless_none, checks.positive),
    )
    doubts: int | None = setting(
        8,
        "The confidence is a product over so many of the least sure cells; null for all.",
        partial(_unless_none, checks.whole),
    )
    caution: float = setting(
        1.0, f"In use, the confidence is raised to this power.{_FROM_TRAINING}", checks.positive
    )
    caution_when_larger: float = setting(
        4.0, f"A further power, beyond trained_cells.{_FROM_TRAINING}", checks.positive
    )
    trained_cells: int | None = setting(
        None, f"An input with more cells needs a second opinion.{_FROM_TRAINING}", checks.whole
    )
    confidence: float = setting(
        0.9, "An input halts when the model is this sure of it; 1 for never.", _probability
    )
    patience: int | None = setting(
        None, "In use, an input restarts after so many rounds without being sure.", checks.whole
    )
    noise: float = setting(1.5, "The size of the noise that a restart adds.", checks.non_negative)
    boldness: float = setting(
        2.0, "After a restart, logits are fed back as this many times larger.", checks.positive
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
        if self.layout == "free" and self.answers != "one":
            raise UsageError(
                f"answers={self.answers} decides cell by cell, and layout=free gives a symbol no "
                "cell of its own. Give --model.layout cells or ends, or --model.answers one."
            )
        for name in ("patience", "noise", "boldness") if self.answers == "searched" else ():
            if getattr(self, name) != getattr(ReasonerConfig, name):
                raise UsageError(f"answers=searched backtracks without restarts. Leave {name} out.")
