"""A batch's rounds in use, and what every way of answering needs for them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from odeformer.integrate.solver import Solver
from odeformer.transformer.halting import until_halted

Passes = Callable[[int, Tensor], bool]  # from an input's row in the batch, and its answer's cells
Watch = Callable[[Tensor, Tensor], None]

SHAKEN_ROUNDS = 16
_PATTERNS = 4099  # a prime


class Problems(NamedTuple):
    """A batch as each round reads it. The cells, of that `shape`, lie along one axis."""

    ids: Tensor
    inputs: Tensor  # (batch, cells, dim)
    real: Tensor  # (batch, cells): false for padding
    edges: Tensor | None
    shape: tuple[int, ...]
    solver: Solver | None = None  # in place of the model's own


class Result(NamedTuple):
    logits: Tensor  # of each cell
    rounds: Tensor
    confidence: Tensor


class Each(SimpleNamespace):
    """What a search keeps between rounds. Each tensor has a row for each input that still runs.

    It starts with their `problems`, their `places` in the caller's batch, the `limits` of their
    rounds, and the `cautions`, the powers to which their confidences are raised.
    """


@dataclass
class Search:
    """One batch's way to its answers.

    Attributes:
        model: A `Reasoner`.
        bar: The confidence that counts as sure.
        halts: Whether an input that is done leaves.
        seed: Any but 0 takes another way, by noise in the first rounds.
        made: The number of the round, from 1.
    """

    model: Any
    bar: float
    halts: bool
    seed: int
    passes: Passes | None
    watch: Watch | None
    made: int = field(default=0, init=False)

    def run(self, given: Each) -> Result:
        real, self.shape = given.problems.real, given.problems.shape
        first = Each(**vars(given), rows=torch.arange(len(real), device=real.device))
        first.checked = torch.full_like(real, -2, dtype=torch.long)  # which is no answer
        first.passed = torch.zeros_like(first.rows, dtype=torch.bool)
        self.model.way.start(self, first)

        def next_round(state: dict[str, Any], _: Tensor) -> tuple[dict[str, Any], Tensor]:
            self.made += 1
            done = self.model.way.round_in_use(self, each := Each(**state))
            return vars(each), (done & self.halts) | (self.made >= each.limits)

        most = int(first.limits.max())
        last, counts = until_halted(next_round, first.rows, most, vars(first), whole=False)
        return Result(last["logits"], counts, last["confidence"])

    def verified(self, each: Each, logits: Tensor, confidence: Tensor) -> Tensor:
        """With a checker, 1 or 0 in place of the confidence. It sees only answers that changed."""
        if self.passes is None:
            return confidence
        answers = self.model.layout.answer(logits, each.problems.real)
        for n in (answers != each.checked).any(1).nonzero()[:, 0].tolist():
            each.passed[n] = self.passes(int(each.places[n]), answers[n].view(self.shape))
        each.checked = answers
        return each.passed.to(confidence.dtype)

    def show(self, logits: Tensor, confidence: Tensor) -> None:
        if self.watch is not None:
            self.watch(logits.unflatten(1, self.shape), confidence)

    def noise(self, like: Tensor, offset: int = 0) -> Tensor:
        """(cells, width). It depends on the round and the cell's place alone, not on the batch."""
        cells, columns = torch.arange(math.prod(self.shape)), self.shape[-1]
        places = cells // columns * 67 + cells % columns + 1
        stride = 1 + (self.made + offset + 1009 * self.seed) * 2654435761 % (_PATTERNS - 1)
        return _patterns(like.shape[-1])[places * stride % _PATTERNS].to(like)


@cache
def _patterns(width: int) -> Tensor:
    return torch.randn(_PATTERNS, width, generator=torch.Generator().manual_seed(0))
