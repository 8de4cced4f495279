"""Answers that take guessing: a round rules symbols out, and where it stalls, one is tried.

After Lattice Deduction Transformers. The state, `out`, marks each symbol of a cell that is ruled
out, and the confidence is that the answer is among the others.
"""

from bisect import insort
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from odeformer.tasks.problems.cells import marked
from odeformer.tasks.problems.search import Each, Problems, Search
from odeformer.tasks.problems.ways.base import (
    Way,
    confidence_loss,
    doubts_setting,
    least_sure,
    verify_setting,
)

_UNLIKELY = 0.002  # a symbol is ruled out when it has less than this of its cell's best chance
_STALLED = 0.1  # symbols ruled out in a round, for each cell
_GUESSED_RIGHT = 0.6  # the share of training's guesses that are taken from the target
_SLIPS, _SLIPS_AT_END = 0.03, 0.6  # the chance that training spoils a cell before a round
_POSSIBLE, _FINISHED = 0.99, 0.9999  # what the confidence of a cell's candidates starts from
_SPOILED = 0.6  # the share of those finished answers that are wrong
_VERIFIED = 4  # examples of a round for each finished answer that training adds
_DOOMED = 0.2  # candidates are given up when they hold the answer with a lower chance
_SPREAD = 0.3  # of the noise on the logits when a guess is drawn


@dataclass
class _Branches:
    """Of one input. A branch's chance is the product of those of the guesses that lead to it."""

    chance: float = 1.0  # of the one that it is on
    untried: list[tuple[float, Tensor]] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Searched(Way):
    """After a failure it goes on with the likeliest branch that is left, and with none, afresh."""

    guesses: ClassVar[bool] = True

    doubts: int | None = doubts_setting()
    verify: bool = verify_setting()

    def state_width(self, model: Any) -> int:
        return model.config.num_classes

    def call(
        self, model: Any, problems: Problems, state: Tensor, fixed: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        logits, log_right = self.deduce(model, problems, state > 0)
        return logits, _narrowed(logits).to(state.dtype), least_sure(log_right, self.doubts)

    def deduce(self, model: Any, problems: Problems, out: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and for each cell the log of the chance that its symbol is not ruled out."""
        left = (~out).to(problems.inputs.dtype)
        left = 3 * left * left.sum(-1, keepdim=True).clamp(min=1).rsqrt()
        state = model.advance(problems, torch.zeros_like(problems.inputs), left)
        prior = torch.full_like(problems.real, _POSSIBLE, dtype=torch.float32)
        if self.verify:  # which tells the head that no guess is left that could be wrong unseen
            prior = torch.where(_decided(out, problems.real)[:, None], _FINISHED, prior)
        log_right = torch.where(problems.real, model.halting(state, prior), 0)
        return _among(model.head(state), out), log_right

    def training_round(self, model: Any, problems: Problems, targets: Tensor, state: Any) -> dict:
        """After a wrong guess no symbol is right, so only the confidence learns from that round."""
        out = _nothing_out(model, problems) if state is None else state > 0
        if self.verify:
            logits, log_right, penalty = self._with_finished(model, problems, out, targets)
        else:
            (logits, log_right), penalty = self.deduce(model, problems, out), torch.zeros(())
        possible, log_possible = _holds(out, targets), least_sure(log_right, self.doubts)
        taught = targets.masked_fill(~possible[:, None], -1)
        noticed = ~possible & (log_possible.exp() < _DOOMED)
        return {
            "loss": model.layout.scores(logits, taught, problems.real)[0]["loss"],
            "penalty": penalty + 2 * confidence_loss(log_possible, possible),
            "state": _next_in_training(logits.detach(), out, targets).float(),
            "solved": noticed | _decided(out, targets >= 0),
        }

    def _with_finished(
        self, model: Any, problems: Problems, out: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`deduce`, in one batch with some finished answers, and the loss of their confidence."""
        count, edges = len(out), problems.edges
        rows = torch.randperm(count, device=out.device)[: -(-count // _VERIFIED)]
        ids, answers = _spoiled(problems.ids, targets, rows)
        ids = torch.cat([problems.ids, ids]).unflatten(1, problems.shape)
        both = model.embed(ids, None if edges is None else torch.cat([edges, edges[rows]]))
        finished = ~marked(answers, out.shape[-1]) & (answers >= 0)[..., None]
        logits, log_right = self.deduce(model, both, torch.cat([out, finished]))
        # A spoiled cell must notice by itself, which teaches far more than a verdict on the whole.
        spoiled = answers != targets[rows]
        right = ~spoiled.any(1)
        blamed = least_sure(log_right[count:] * (spoiled | right[:, None]), self.doubts)
        return logits[:count], log_right[:count], 2 * confidence_loss(blamed, right)

    def start(self, search: Search, each: Each) -> None:
        each.out = _nothing_out(search.model, each.problems)
        each.branches = [_Branches() for _ in each.rows]  # by `rows`, so it keeps its length
        # A search that ends halfway knows no better than before its first guess, or than the
        # likeliest answer that it finished.
        each.fallback, each.to_beat = each.out.float(), torch.full_like(each.cautions, _DOOMED)
        each.has_guessed = torch.zeros_like(each.rows, dtype=torch.bool)

    def round_in_use(self, search: Search, each: Each) -> Tensor:
        logits, log_right = self.deduce(search.model, each.problems, each.out)
        log_possible = least_sure(log_right, self.doubts)
        decided, possible = _decided(each.out, each.problems.real), log_possible.exp()
        confidence = torch.where(decided, (each.cautions * log_possible).exp(), 0)
        each.confidence = search.verified(each, logits, confidence)
        sure, spent = each.confidence >= search.bar, search.made >= each.limits

        better = decided & (possible > each.to_beat)
        kept = better | ~each.has_guessed
        each.fallback[kept], each.to_beat = logits[kept], possible.where(better, each.to_beat)
        each.has_guessed |= better
        each.logits = torch.where((spent & ~sure)[:, None, None], each.fallback, logits)
        search.show(each.logits, each.confidence)
        _move_on(each, logits, search.noise(logits), ~sure, decided | (possible < _DOOMED))
        return sure


def _spoiled(ids: Tensor, targets: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Those rows' inputs and answers, in most of which one cell has the answer of another.

    It also gets the other's input if the batch shows that its own input leaves that answer open.
    So a blank gets a wrong clue, with which the problem has no solution.
    """
    own_ids, answers, known = ids[rows], targets[rows], targets[rows] >= 0
    each = torch.arange(len(rows), device=rows.device)
    cell = (torch.rand(known.shape, device=rows.device) + known).argmax(1)
    differs = known & (answers != answers[each, cell, None])
    unlike = (own_ids != own_ids[each, cell, None]).view(*known.shape, -1).any(2)
    unlike &= torch.rand(len(rows), 1, device=rows.device) < 0.5  # then a blank picks a clue
    other = (torch.rand(known.shape, device=rows.device) + 2 * differs + unlike).argmax(1)
    chance, symbol = torch.rand(len(rows), device=rows.device), answers[each, other]
    spoils = differs.any(1) & (chance < _SPOILED)
    answers[each, cell] = torch.where(spoils, symbol, answers[each, cell])
    if ids.ndim == 2:  # with several tracks, a cell is more than one symbol
        same = ids == own_ids[each, cell][:, None, None]
        is_open = (same & (targets == symbol[:, None, None])).flatten(1).any(1)
        own_ids[each, cell] = torch.where(
            spoils & is_open, own_ids[each, other], own_ids[each, cell]
        )
    return own_ids, answers


def _nothing_out(model: Any, problems: Problems) -> Tensor:
    return problems.real.new_zeros(*problems.real.shape, model.config.num_classes)


def _move_on(each: Each, logits: Tensor, noise: Tensor, moves: Tensor, failed: Tensor) -> None:
    """Those that have failed take another branch, and those that have stalled guess."""
    out, real = _narrowed(logits), each.problems.real
    symbols = (logits + _SPREAD * noise).masked_fill(out, -torch.inf).argmax(-1)
    taken, other = _guessed(each.out, out, logits, symbols, real, noise[..., 0])
    shares = (logits.exp() * (other & ~out)).sum((1, 2))  # 0 without a guess
    each.out[moves] = taken[moves]
    each.has_guessed |= moves & ~failed & (shares > 0)
    for n in moves.nonzero()[:, 0].tolist():
        own, share = each.branches[each.rows[n]], float(shares[n])
        if failed[n]:
            own.chance, each.out[n] = own.untried.pop() if own.untried else (1.0, False)
        elif share:
            insort(own.untried, (own.chance * (1 - share), other[n].clone()), key=itemgetter(0))
            own.chance *= share


def _among(logits: Tensor, out: Tensor) -> Tensor:
    """Logarithms of chances, with next to none for what is ruled out."""
    return logits.float().masked_fill(out, -1e4).log_softmax(-1).clamp(min=-20)


def _narrowed(logits: Tensor) -> Tensor:
    return (logits - logits.amax(-1, keepdim=True)).exp() < _UNLIKELY


def _decided(out: Tensor, real: Tensor) -> Tensor:
    """Whether each input has one symbol left in every cell."""
    return (((~out).sum(-1) == 1) | ~real).all(1)


def _holds(out: Tensor, targets: Tensor) -> Tensor:
    """Whether each target is still among the candidates."""
    return ~(out & marked(targets, out.shape[-1])).flatten(1).any(1)


def _guessed(
    before: Tensor, out: Tensor, logits: Tensor, symbols: Tensor, real: Tensor, noise: Tensor
) -> tuple[Tensor, Tensor]:
    """`out` with one cell set to its entry of `symbols`, and with that symbol ruled out there.

    Of the cells with the fewest candidates it takes the least clear, whose every branch tells
    something. An input that made progress since `before` stays as it is in both.
    """
    left, entropy = (~out).sum(-1), -(logits.exp() * logits).sum(-1)
    is_open = real & (left > 1)
    cell = torch.where(is_open, left - entropy + 0.02 * noise, torch.inf).argmin(1)
    stalled = ((out & ~before).sum(-1) * real).sum(1) <= _STALLED * real.sum(1)
    chosen = (F.one_hot(cell, real.shape[1]).bool() & is_open & stalled[:, None])[..., None]
    tried = marked(symbols, out.shape[-1])
    return out | (chosen & ~tried), out | (chosen & tried)


def _next_in_training(logits: Tensor, before: Tensor, targets: Tensor) -> Tensor:
    """Training's next `out`: as in use, but with luckier guesses and a few slips to notice."""
    out, real, noise = _narrowed(logits), targets >= 0, torch.randn_like(logits[..., 0])
    drawn = torch.distributions.Categorical(logits=logits.masked_fill(out, -torch.inf)).sample()
    helped = _holds(out, targets) & (torch.rand_like(noise[:, 0]) < _GUESSED_RIGHT)
    out, _ = _guessed(
        before, out, logits, torch.where(helped[:, None], targets, drawn), real, noise
    )

    slips = torch.rand_like(noise[:, 0]) < torch.where(_decided(out, real), _SLIPS_AT_END, _SLIPS)
    cell = torch.where(real, (~out).sum(-1) + torch.rand_like(noise), torch.inf).argmin(1)
    spoiled = F.one_hot(cell, real.shape[1]).bool() & slips[:, None]
    symbols = torch.randint_like(targets, out.shape[-1])
    return torch.where(spoiled[..., None], ~marked(symbols, out.shape[-1]), out)
