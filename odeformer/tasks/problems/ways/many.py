"""Many right answers: cells are fixed a few at a time, and the rest must agree with them.

`fixed` is (batch, cells): the symbol of each cell that is fixed, and otherwise -1.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from odeformer.tasks.problems.cells import marked
from odeformer.tasks.problems.search import Each, Problems, Result, Search
from odeformer.tasks.problems.ways.base import confidence_loss, least_sure
from odeformer.tasks.problems.ways.refining import Refining, calm_rounds

_STAGES = 8  # rounds in which training shows a whole target, on average
_ERRORS = 0.7  # shown in a target, on average, so that about half are shown without any
_PACE = 32  # rounds in which an answer is fixed, where no cell is certain
_CERTAIN = 0.95
_DOUBTED = 0.5
_SPREAD = 0.5  # of the noise on the logits when a cell's symbol is drawn
_AT_REST = 3  # rounds in a row in which no fixed cell is freed
_CAUTION = 4  # a further power of the confidence, which no target can test


@dataclass(frozen=True, kw_only=True)
class Many(Refining):
    """Any cell might have had another symbol, so the confidence is that of the least sure one."""

    one_answer: ClassVar[bool] = False
    takes_fixed: ClassVar[bool] = True

    def call(
        self, model: Any, problems: Problems, state: Tensor, fixed: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A cell that is not fixed is right with the probability of its likeliest symbol."""
        if fixed is None:
            fixed = torch.full_like(problems.real, -1, dtype=torch.long)
        state = model.advance(problems, state, _as_feedback(model, fixed))
        logits, log_right = _outputs(model, state, fixed)
        free = problems.real & (fixed < 0)
        log_right = torch.where(free, logits.float().log_softmax(-1).amax(-1), log_right)
        return logits, state, _CAUTION * least_sure(log_right, 1)

    def training_round(self, model: Any, problems: Problems, targets: Tensor, state: Any) -> dict:
        """The state holds the shown cells too, counted from 1, since a new example has zeros."""
        before, shown = state or (torch.zeros_like(problems.inputs), torch.zeros_like(targets))
        fixed = _shown_further(shown - 1, targets, model.config.num_classes)
        after = model.advance(problems, self.jittered(model, before)[0], _as_feedback(model, fixed))
        logits, log_right = _outputs(model, after, fixed)
        right, cells = ((fixed < 0) | (fixed == targets)).all(1), (targets >= 0).sum(1)
        was_whole, is_whole = (shown > 0).sum(1) == cells, (fixed >= 0).sum(1) == cells
        penalty, solved = self.resting(before, after, problems.real, was_whole, is_whole)
        penalty = penalty + confidence_loss(least_sure(log_right, 1), right)
        metrics, _ = model.layout.scores(logits, targets, problems.real)
        return metrics | {"penalty": penalty, "state": (after, fixed + 1), "solved": solved}

    def think(self, search: Search, each: Each) -> Result:
        """An input halts by the plain confidence, and is then held to a stricter one."""
        cautions, each.cautions = _CAUTION * each.cautions, torch.ones_like(each.cautions)
        result = search.run(each)
        return result._replace(confidence=result.confidence**cautions)

    def start(self, search: Search, each: Each) -> None:
        super().start(search, each)
        each.fixed = torch.full_like(each.answer, -1)

    def feedback(self, model: Any, each: Each) -> Tensor:
        return _as_feedback(model, each.fixed)

    def read(self, search: Search, each: Each) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The surest free cells are fixed, and fixed ones that the model doubts are freed."""
        real, fixed = each.problems.real, each.fixed
        logits, log_right = _outputs(search.model, each.state, fixed)
        free, surest, noise = real & (fixed < 0), logits.softmax(-1).amax(-1), search.noise(logits)
        count = real.sum(1, keepdim=True) / _PACE
        chosen = _highest(surest + 0.01 * noise[..., 0], free, count) | (free & (surest > _CERTAIN))
        kept = fixed.masked_fill(log_right.exp() < _DOUBTED, -1)
        each.fixed = torch.where(chosen, (logits + _SPREAD * noise).argmax(-1), kept)
        each.moving |= real & ((fixed < 0) | (each.fixed != fixed))
        rests = calm_rounds(each, each.fixed) >= _AT_REST
        said = logits + 1e3 * _as_feedback(search.model, fixed).to(logits.dtype)
        return said, least_sure(log_right, 1), rests, rests

    def restart(self, search: Search, each: Each, chosen: Tensor) -> None:
        super().restart(search, each, chosen)
        each.state[chosen], each.fixed[chosen] = 0, -1


def _as_feedback(model: Any, fixed: Tensor) -> Tensor:
    return marked(fixed, model.config.num_classes).to(model.feedback.weight.dtype)


def _outputs(model: Any, state: Tensor, fixed: Tensor) -> tuple[Tensor, Tensor]:
    """The logits, and for each fixed cell the log of its chance to be right."""
    logits = model.head(state)
    own = logits.float().softmax(-1).gather(-1, fixed.clamp(min=0)[..., None])[..., 0]
    return logits, torch.where(fixed >= 0, model.halting(state, own), 0)


def _shown_further(fixed: Tensor, targets: Tensor, classes: int) -> Tensor:
    """In training: some more of the target. A few errors teach the model to notice its own."""
    real = targets >= 0
    cells, chance = real.sum(1, keepdim=True), torch.rand(targets.shape, device=targets.device)
    count = 2 * cells / _STAGES * torch.rand_like(chance[:, :1]) - torch.rand_like(chance[:, :1])
    others = (targets + torch.randint_like(targets, 1, max(2, classes))) % classes
    shown = torch.where(torch.rand_like(chance) < _ERRORS / cells, others, targets)
    return torch.where(_highest(chance, real & (fixed < 0), count), shown, fixed)


def _highest(scores: Tensor, among: Tensor, count: Tensor) -> Tensor:
    ranks = scores.masked_fill(~among, -1).argsort(descending=True).argsort()
    return among & (ranks < count)
