"""What the ways share whose rounds refine a state: it comes to rest, or else it restarts."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from odeformer import checks
from odeformer.settings import setting
from odeformer.tasks.problems.search import SHAKEN_ROUNDS, Each, Search
from odeformer.tasks.problems.ways.base import Way

_SHAKE = 0.4  # less than the most noise of training
_PATIENCE = 64  # where an input must try again, and no patience is set


@dataclass(frozen=True, kw_only=True)
class Refining(Way):
    """An input's answer is that of its latest round, unless an attempt that has ended was surer."""

    linger: float = setting(
        0.5, "The chance that a solved or stuck example stays, to learn to rest.", checks.fraction
    )
    hold: float = setting(
        1.0, "The weight of a loss on how far a solved state moves.", checks.non_negative
    )
    jitter: float = setting(
        0.5, "The most noise that training adds to a state before a round.", checks.non_negative
    )
    settle: float | None = setting(
        0.05,
        "An input is at rest when no cell's state moves by this much; null never waits for that.",
        lambda name, value: None if value is None else checks.positive(name, value),
    )
    patience: int | None = setting(
        None, "In use, an input restarts after so many rounds without being sure.", checks.whole
    )

    def jittered(self, model: Any, state: Tensor) -> tuple[Tensor, Tensor]:
        """With the noise's size. Only signals that renew themselves survive, and they carry far."""
        if not (model.training and self.jitter):
            return state, state.new_zeros(len(state))
        size = self.jitter * torch.rand(len(state), device=state.device)
        return state + size[:, None, None] * torch.randn_like(state), size

    def resting(
        self, before: Tensor, after: Tensor, real: Tensor, should_rest: Tensor, solved: Tensor
    ) -> tuple[Tensor, Tensor]:
        """How training teaches a state to rest: a penalty, and the examples that don't linger."""
        moved = ((after - before).square().mean(-1) * real).sum(1) / real.sum(1).clamp(min=1)
        if self.linger:
            solved = solved & (torch.rand(len(solved), device=solved.device) >= self.linger)
        return self.hold * (should_rest * moved).mean(), solved

    def start(self, search: Search, each: Each) -> None:
        each.state, each.moving = torch.zeros_like(each.problems.inputs), each.problems.real
        each.age = torch.zeros_like(each.rows)  # rounds since the latest restart
        each.calm = torch.zeros_like(each.rows)  # rounds since the answer last changed
        each.answer = torch.full_like(each.moving, -1, dtype=torch.long)
        each.to_beat = torch.full_like(each.cautions, -1)  # the rank of the best ended attempt
        each.ended_logits, each.ended_confidence = search.model.head(each.state), each.to_beat

    def feedback(self, model: Any, each: Each) -> Tensor:
        """The answer that a round starts from."""
        raise NotImplementedError

    def read(self, search: Search, each: Each) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The logits, the log of the confidence, and which answers are at rest, and which stuck."""
        raise NotImplementedError

    def restart(self, search: Search, each: Each, chosen: Tensor) -> None:
        each.age[chosen], each.answer[chosen] = 0, -1
        each.moving[chosen] = each.problems.real[chosen]

    def round_in_use(self, search: Search, each: Each) -> Tensor:
        real = each.problems.real
        if search.seed and search.made <= SHAKEN_ROUNDS:
            each.state, each.moving = each.state + _SHAKE * search.noise(each.state, -1), real
            each.answer.fill_(-1)  # so that it counts as changed
        moving = each.moving if self.settle is not None and search.halts else None
        before, feedback = each.state, self.feedback(search.model, each)
        each.state = search.model.advance(each.problems, before, feedback, moving)
        each.moving = real & (movement(before, each.state) >= (self.settle or math.inf))
        each.age += 1

        logits, log_confidence, rests, stuck = self.read(search, each)
        estimate = (each.cautions * log_confidence).exp()
        confidence = search.verified(each, logits, torch.where(rests, estimate, 0))
        rank = estimate + 2 * confidence
        worse, sure = rank < each.to_beat, confidence >= search.bar
        each.logits = torch.where(worse[:, None, None], each.ended_logits, logits)
        each.confidence = torch.where(worse, each.ended_confidence, confidence)
        search.show(each.logits, estimate)
        if not (self.tries_again or self.patience or search.passes):
            return sure | stuck

        waited = each.age % (self.patience or _PATIENCE + real.sum(1) // 4) == 0
        if (ends := (stuck | waited) & ~sure).any():
            each.ended_logits = torch.where(ends[:, None, None], each.logits, each.ended_logits)
            each.ended_confidence = torch.where(ends, each.confidence, each.ended_confidence)
            each.to_beat = torch.where(ends & ~worse, rank, each.to_beat)
            self.restart(search, each, ends)
        return sure


def calm_rounds(each: Each, answer: Tensor) -> Tensor:
    """For how many rounds each answer has been whole and the same."""
    changed = (each.problems.real & ((answer != each.answer) | (answer < 0))).any(1)
    each.answer, each.calm = answer.clone(), torch.where(changed, 0, each.calm + 1)
    return each.calm


def movement(before: Tensor, after: Tensor) -> Tensor:
    """Of each cell's state, as a root mean square."""
    return torch.linalg.vector_norm(after - before, dim=-1) / math.sqrt(after.shape[-1])
