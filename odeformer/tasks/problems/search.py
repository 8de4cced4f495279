"""A reasoner's rounds in use: when an input stops, when it restarts, and which answer it keeps."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from odeformer.tasks.problems.config import ReasonerConfig
from odeformer.tasks.problems.deciding import fixed_further
from odeformer.transformer.loop import run_rounds

Passes = Callable[[int, Tensor], bool]  # from an input's row in the batch, and its answer's cells

SHAKEN_ROUNDS = 16
_SHAKE = 0.4  # less than the most noise of training
_PATIENCE = 64  # where an input must try again, and the config has none
# Rounds in a row that leave an answer as it is: of fixed cells, and of any other.
_UNDOUBTED, _AT_REST, _STUCK = 3, 8, 24
_PATTERNS = 4099  # a prime


class Thought(NamedTuple):
    logits: Tensor  # of each cell
    rounds: Tensor
    confidence: Tensor


@dataclass
class Search:
    """One batch's way to its answers. Each tensor has a row for each input.

    Attributes:
        model: A `Reasoner`.
        config: The model's, with the confidence at which an input halts.
        bar: The confidence that counts as sure, even with halting off.
        cautions: The power to which each input's confidence is raised.
        limits: The most rounds of each input.
        seed: Any but 0 takes another way, by noise in the first rounds.
    """

    model: Any
    config: ReasonerConfig
    bar: float
    cautions: Tensor
    limits: Tensor
    seed: int = 0
    passes: Passes | None = None
    watch: Callable[[Tensor, Tensor], None] | None = None

    def run(self, inputs: Tensor, real: Tensor, shape: Sequence[int], **keywords: Any) -> Thought:
        """`inputs` and `keywords` are those of the model's rounds, for cells of that shape."""
        self.real, self.shape, self.made = real, shape, 0
        self.rows = torch.arange(len(real), device=real.device)  # of those that still run
        self.age = torch.zeros_like(self.rows)  # rounds since the latest restart
        self.restarts = torch.zeros_like(self.rows, dtype=torch.bool)  # before the next round
        self.restarted = torch.zeros_like(self.restarts)
        self.moving = real.clone()
        self.fixed = torch.full_like(real, -1, dtype=torch.long)
        self.calm = torch.zeros_like(self.rows)  # rounds since the answer last changed
        self.latest = torch.full_like(self.fixed, -2)
        self.checked = torch.full_like(self.fixed, -2)
        self.attempts = Attempts()
        own = [name for name in ("edges", "attention_mask") if name in keywords]
        most = int(self.limits.max())
        _, counts = run_rounds(self._advance, inputs, most, self._halt, keywords, per_sample=own)
        return Thought(self.attempts.logits, counts, self.attempts.confidence)

    @property
    def _decides_in_turn(self) -> bool:
        return self.config.answers == "many"

    def _advance(self, inputs: Tensor, state: Tensor | None, **keywords: Any) -> Tensor:
        model, config, rows = self.model, self.config, self.rows
        state = torch.zeros_like(inputs) if state is None else state
        real, moving, restarts = self.real[rows], self.moving[rows], self.restarts[rows]
        if restarts.any():
            shaken = state + config.noise * self._noise(state)
            state = torch.where(
                restarts[:, None, None], 0 if self._decides_in_turn else shaken, state
            )
        if self.seed and self.made < SHAKEN_ROUNDS:
            state, moving = state + _SHAKE * self._noise(state), real
        if self._decides_in_turn:
            answer = model.so_far(state, self.fixed[rows])
        else:
            boldness = torch.where(self.restarted[rows], config.boldness, 1)[:, None, None]
            answer = model.so_far(state, None, boldness.to(inputs.dtype))
        may_rest = config.settle is not None and config.confidence < 1
        new = model.advance(inputs, state, answer, keywords, moving if may_rest else None)
        self.made += 1
        self.age[rows] += 1
        self.moving[rows] = real & (movement(state, new) >= (config.settle or math.inf))
        return new

    def _halt(self, state: Tensor, rows: Tensor) -> Tensor:
        config, real = self.config, self.real[rows]
        fixed = self.fixed[rows] if self._decides_in_turn else None
        logits, log_right = self.model.read(state, real, fixed)
        rank = (self.cautions[rows] * self.model.log_sure(log_right)).exp()
        if fixed is not None:
            logits = self._decide(rows, fixed, logits, log_right)
        rests, stuck = self._at_rest(rows, logits)
        confidence = torch.where(rests, rank, 0)
        if self.passes is not None:
            confidence = self._passing(rows, logits).to(rank.dtype)
        self.attempts.note(rows, logits, confidence, rank + 2 * confidence)
        if self.watch is not None:
            self.watch(self.attempts.logits[rows].unflatten(1, self.shape), rank)

        tries_again = config.patience or self.passes is not None or self._decides_in_turn
        if tries_again:
            waited = self.age[rows] % (config.patience or self._patience(real)) == 0
            self._restart(rows, (stuck | waited) & (confidence < self.bar))
        stops = (confidence >= config.confidence) | (stuck & (not tries_again))
        stops = (stops & (config.confidence < 1)) | (self.made >= self.limits[rows])
        self.rows = rows[~stops]
        return stops

    def _at_rest(self, rows: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Whether each answer has come to rest, and whether more rounds would add nothing.

        In a large input a few states often swing for ever, while the answer stays as it is.
        """
        real = self.real[rows]
        answer = self.fixed[rows] if self._decides_in_turn else logits.argmax(-1)
        changed = (real & ((answer != self.latest[rows]) | (answer < 0))).any(1)
        shaken = bool(self.seed) and self.made <= SHAKEN_ROUNDS
        self.latest[rows] = answer
        self.calm[rows] = calm = (self.calm[rows] + 1) * ~(changed | self.restarts[rows] | shaken)
        if self._decides_in_turn:
            return calm >= _UNDOUBTED, calm >= _UNDOUBTED
        still = ~self.moving[rows].any(1)
        stuck = (still | (calm >= _STUCK)) & (self.config.settle is not None)
        return still | (calm >= _AT_REST), stuck

    def _patience(self, real: Tensor) -> Tensor:
        return _PATIENCE + real.sum(1) // 4

    def _decide(self, rows: Tensor, fixed: Tensor, logits: Tensor, log_right: Tensor) -> Tensor:
        """The logits, in which each fixed cell says its symbol."""
        real = self.real[rows]
        self.fixed[rows] = fixed_further(fixed, logits, log_right, real, self._noise(logits))
        self.moving[rows] |= real & ((fixed < 0) | (self.fixed[rows] != fixed))
        said = 1e3 * self.model.so_far(logits, fixed)
        return logits + said

    def _passing(self, rows: Tensor, logits: Tensor) -> Tensor:
        """The checker sees an answer only when it has changed."""
        assert self.passes is not None
        answers = self.model.layout.answer(logits, self.real[rows])
        passed = (self.attempts.confidence[rows] == 1) if self.made > 1 else rows < 0
        for n in ((answers != self.checked[rows]).any(1) & ~passed).nonzero()[:, 0].tolist():
            passed[n] = self.passes(int(rows[n]), answers[n].view(*self.shape))
        self.checked[rows] = answers
        return passed

    def _restart(self, rows: Tensor, chosen: Tensor) -> None:
        self.restarts[rows] = chosen
        rows = rows[chosen]
        self.attempts.end(rows)
        self.restarted[rows], self.age[rows], self.fixed[rows] = True, 0, -1
        self.moving[rows] = self.real[rows]

    def _noise(self, like: Tensor) -> Tensor:
        """(cells, width). It depends on the round and the cell's place alone, not on the batch."""
        cells, columns = torch.arange(math.prod(self.shape)), self.shape[-1]
        places = cells // columns * 67 + cells % columns + 1
        stride = 1 + (self.made + 1009 * self.seed) * 2654435761 % (_PATTERNS - 1)
        return _patterns(like.shape[-1])[places * stride % _PATTERNS].to(like)


class Attempts:
    """Each input's answer: that of its latest round, unless an attempt that has ended was surer."""

    logits: Tensor
    confidence: Tensor

    def __init__(self) -> None:
        self._kept: list[Tensor] = []  # the logits, the confidence, and the rank that compares them
        self._ended: list[Tensor] = []

    def note(self, rows: Tensor, logits: Tensor, confidence: Tensor, rank: Tensor) -> None:
        """The first round has all the rows."""
        if not self._kept:
            self._kept = [logits.clone(), confidence.clone(), rank.clone()]
            self._ended = [logits.clone(), confidence.clone(), torch.full_like(rank, -1)]
            self.logits, self.confidence, _ = self._kept
        worse = rows[self._ended[2][rows] > rank]
        for kept, ended, now in zip(
            self._kept, self._ended, (logits, confidence, rank), strict=True
        ):
            kept[rows] = now
            kept[worse] = ended[worse]

    def end(self, rows: Tensor) -> None:
        for kept, ended in zip(self._kept, self._ended, strict=True):
            ended[rows] = kept[rows]


def movement(before: Tensor, after: Tensor) -> Tensor:
    """Of each cell's state, as a root mean square."""
    return torch.linalg.vector_norm(after - before, dim=-1) / math.sqrt(after.shape[-1])


@cache
def _patterns(width: int) -> Tensor:
    return torch.randn(_PATTERNS, width, generator=torch.Generator().manual_seed(0))
