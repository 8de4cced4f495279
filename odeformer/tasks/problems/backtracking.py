"""A reasoner's rounds in use, for answers that are searched: a guess that fails is taken back."""

from bisect import insort
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from odeformer.tasks.problems import candidates
from odeformer.tasks.problems.search import Search

_SPREAD = 0.3  # of the noise on the logits when a guess is drawn


class Backtracking(Search):
    """After a failure it goes on with the likeliest branch that is left, and with none, afresh.

    A branch's chance is the product of those of the guesses that lead to it.
    """

    def _advance(self, inputs: Tensor, state: Tensor | None, **keywords: Any) -> Tensor:
        if state is None:
            self.out = self.real.new_zeros(*self.real.shape, self.config.num_classes)
            self.chances = [1.0 for _ in self.rows]
            self.untried: list[list[tuple[float, Tensor]]] = [[] for _ in self.rows]
            # What an input answers if it is never sure, and the chance that another must beat.
            self.fallback = torch.zeros_like(self.out, dtype=torch.float32)
            self.to_beat = torch.zeros_like(self.rows, dtype=torch.float32)
        self.made += 1
        return self.model.deduce(inputs, self.out[self.rows], keywords)

    def _halt(self, state: Tensor, rows: Tensor) -> Tensor:
        real, out = self.real[rows], self.out[rows]
        logits, log_right = self.model.read_among(state, real, out)
        log_possible, decided = self.model.log_sure(log_right), candidates.decided(out, real)
        confidence = torch.where(decided, (self.cautions[rows] * log_possible).exp(), 0)
        if self.passes is not None:
            confidence = self._passing(rows, logits).to(confidence.dtype)
        sure, spent = confidence >= self.bar, self.made >= self.limits[rows]

        # A search that ends halfway knows no better than before its first guess, or than the
        # likeliest answer that it finished.
        possible, to_beat = log_possible.exp().float(), self.to_beat[rows]
        better = decided & (possible > to_beat.clamp(min=candidates.DOOMED))
        kept = better | (to_beat == 0)  # it is 0 until the first guess
        self.fallback[rows[kept]] = logits[kept]
        self.to_beat[rows[better]] = possible[better]
        answer = torch.where((spent & ~sure)[:, None, None], self.fallback[rows], logits)
        self.attempts.note(rows, answer, confidence, confidence)
        if self.watch is not None:
            self.watch(answer.unflatten(1, self.shape), confidence)

        failed = decided | (possible < candidates.DOOMED)
        self._move(rows[~sure], logits[~sure], failed[~sure])
        stops = (sure & (self.config.confidence < 1)) | spent
        self.rows = rows[~stops]
        return stops

    def _move(self, rows: Tensor, logits: Tensor, failed: Tensor) -> None:
        noise, out = self._noise(logits), candidates.narrowed(logits)
        symbols = (logits + _SPREAD * noise).masked_fill(out, -torch.inf).argmax(-1)
        taken, other = candidates.guessed(
            self.out[rows], out, logits, symbols, self.real[rows], noise[..., 0]
        )
        self.out[rows] = taken
        shares = (logits.exp() * (other & ~out)).sum((1, 2)).tolist()  # 0 without a guess
        for n, row in enumerate(rows.tolist()):
            untried, chance = self.untried[row], self.chances[row]
            if failed[n]:
                self.chances[row], self.out[row] = untried.pop() if untried else (1.0, False)
            elif shares[n]:
                insort(untried, (chance * (1 - shares[n]), other[n].clone()), key=itemgetter(0))
                self.chances[row] = chance * shares[n]
                self.to_beat[row].clamp_(min=candidates.DOOMED)
