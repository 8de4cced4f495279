"""One right answer: each round improves the whole of it, and reads the last one's probabilities."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from odeformer import checks
from odeformer.settings import setting
from odeformer.tasks.problems.search import Each, Problems, Result, Search
from odeformer.tasks.problems.ways.base import (
    confidence_loss,
    doubts_setting,
    least_sure,
    verify_setting,
)
from odeformer.tasks.problems.ways.refining import Refining, calm_rounds, movement

_AT_REST, _STUCK = 8, 24  # rounds in a row that leave an answer as it is
_VERIFYING = 0.03  # the weight of the verifier's loss
_STILL = 0.1  # a state that moves by less than this and its noise gains nothing from more rounds


@dataclass(frozen=True, kw_only=True)
class One(Refining):
    by_cell: ClassVar[bool] = False
    tries_again: ClassVar[bool] = False

    doubts: int | None = doubts_setting()
    verify: bool = verify_setting()
    noise: float = setting(1.5, "The size of the noise that a restart adds.", checks.non_negative)
    boldness: float = setting(
        2.0, "After a restart, logits are fed back as this many times larger.", checks.positive
    )

    @property
    def has_verifier(self) -> bool:
        return self.verify

    def call(
        self, model: Any, problems: Problems, state: Tensor, fixed: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        state = model.advance(problems, state, model.head(state).softmax(-1))
        logits, log_confidence = self._outputs(model, state, problems.real)
        return logits, state, log_confidence

    def training_round(self, model: Any, problems: Problems, targets: Tensor, state: Any) -> dict:
        real, before = problems.real, torch.zeros_like(problems.inputs) if state is None else state
        noisy, noise_size = self.jittered(model, before)
        logits, after, log_confidence = self.call(model, problems, noisy)
        metrics, right = model.layout.scores(logits, targets, real)
        was_right = model.layout.wrong_cells(model.head(before), targets, real) == 0
        most_moved = (movement(before, after.detach()) * real).amax(1)
        stuck = (most_moved < noise_size + _STILL) & (self.settle is not None)
        solved = stuck | (right & (log_confidence.exp() > 0.5))
        penalty, solved = self.resting(before, after, real, right & was_right, solved)
        penalty = penalty + confidence_loss(log_confidence, right)
        if model.verifier is not None:
            penalty = penalty + _VERIFYING * model.verifier.loss(problems, targets)
        return metrics | {"penalty": penalty, "state": after, "solved": solved}

    def think(self, search: Search, each: Each) -> Result:
        result, model = super().think(search, each), search.model
        most = model.calibration.most_suspicion
        if model.verifier is not None and most is not None and search.passes is None:
            result.confidence[model.verifier(each.problems, result.logits.argmax(-1)) > most] = 0
        return result

    def start(self, search: Search, each: Each) -> None:
        super().start(search, each)
        each.boldness = each.state.new_ones(len(each.state), 1, 1)

    def feedback(self, model: Any, each: Each) -> Tensor:
        return (each.boldness * model.head(each.state)).softmax(-1)

    def read(self, search: Search, each: Each) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """In a large input a few states often swing for ever, while the answer stays as it is."""
        logits, log_confidence = self._outputs(search.model, each.state, each.problems.real)
        calm, still = calm_rounds(each, logits.argmax(-1)), ~each.moving.any(1)
        stuck = (still | (calm >= _STUCK)) & (self.settle is not None)
        return logits, log_confidence, still | (calm >= _AT_REST), stuck

    def restart(self, search: Search, each: Each, chosen: Tensor) -> None:
        super().restart(search, each, chosen)
        each.state[chosen] += self.noise * search.noise(each.state)
        each.boldness[chosen] = self.boldness

    def _outputs(self, model: Any, state: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
        logits = model.head(state)
        log_right = model.halting(state, logits.float().softmax(-1).amax(-1))
        return logits, least_sure(torch.where(real, log_right, 0), self.doubts)
