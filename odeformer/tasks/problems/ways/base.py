"""What a way of answering defines. Cells lie along one axis here, even those of a grid."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from odeformer import checks
from odeformer.settings import check_settings, setting
from odeformer.tasks.problems.search import SHAKEN_ROUNDS, Each, Problems, Result, Search
from odeformer.transformer.halting import rows_of

_USUAL_ROUNDS = 64
_CONFIDENCE_WEIGHT = 0.03


@dataclass(frozen=True, kw_only=True)
class Way:
    """Its fields are its settings, which become keywords of `Reasoning`. `model` is a `Reasoner`.

    Attributes:
        one_answer: Whether the target is the only right answer, so that it can test a confidence.
        by_cell: Whether it decides cell by cell, so that each symbol needs a cell of its own.
        takes_fixed: Whether the model's call takes `fixed`.
        tries_again: Whether an input goes on after a failure, even without a checker.
        guesses: Whether it puts many answers to its confidence, and so would find any gap in it.
    """

    one_answer: ClassVar[bool] = True
    by_cell: ClassVar[bool] = True
    takes_fixed: ClassVar[bool] = False
    tries_again: ClassVar[bool] = True
    guesses: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_settings(self)

    @property
    def has_verifier(self) -> bool:
        return False

    def state_width(self, model: Any) -> int:
        return model.encoder.config.dim

    def call(
        self, model: Any, problems: Problems, state: Tensor, fixed: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The model's call: the logits, the next state, and the logarithm of the confidence."""
        raise NotImplementedError

    def training_round(self, model: Any, problems: Problems, targets: Tensor, state: Any) -> dict:
        """As `RoundTask.round`. Its `penalty` is minimised beside the loss."""
        raise NotImplementedError

    def start(self, search: Search, each: Each) -> None:
        """In use: give `each` the state that this way keeps between rounds."""
        raise NotImplementedError

    def round_in_use(self, search: Search, each: Each) -> Tensor:
        """Set `each.logits` and `each.confidence`, and return which inputs are done."""
        raise NotImplementedError

    def most_rounds(self, more_cells: Tensor, base: int | None, checked: bool) -> Tensor:
        """For inputs with so many more cells than any in training, which get `base` rounds."""
        tries = 4 if self.tries_again or checked else 1
        return (base or tries * _USUAL_ROUNDS) + tries * (more_cells // 4)

    def think(self, search: Search, each: Each) -> Result:
        """On a larger input than in training, a second run, shaken by noise, must agree."""
        result, model, real = search.run(each), search.model, each.problems.real
        rows = model.calibration.is_larger(real.sum(1)) & (result.confidence >= search.bar)
        if search.passes is None and rows.any():
            same = Each(**rows_of(vars(each), rows))
            same.limits += SHAKEN_ROUNDS
            again = replace(search, halts=True, seed=search.seed + 1, watch=None).run(same)
            first = model.layout.answer(result.logits[rows], real[rows])
            second = model.layout.answer(again.logits, real[rows])
            result.confidence[rows] *= (first == second).all(1)
        return result


def doubts_setting() -> Any:
    text = "The confidence is a product over so many of the least sure cells; null for all."
    return setting(8, text, lambda name, v: None if v is None else checks.whole(name, v))


def verify_setting() -> Any:
    return setting(True, "Whether training spoils answers, so that a wrong one is recognised.")


def least_sure(log_right: Tensor, count: int | None) -> Tensor:
    """The log of the confidence. A product over all cells would never be high on a large input."""
    if count is None:
        return log_right.sum(1)
    return F.pad(log_right, (0, count)).topk(count, largest=False).values.sum(1)


def confidence_loss(log_confidence: Tensor, right: Tensor) -> Tensor:
    """The binary cross-entropy, weighed for the penalty."""
    log_doubt = torch.log(-torch.expm1(log_confidence.clamp(max=-1e-6)))
    return -_CONFIDENCE_WEIGHT * torch.where(right, log_confidence, log_doubt).mean()
