"""Running a causal transformer one token at a time, and choosing the tokens."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.integrate.solver import Solver
from odeformer.tasks.text.looping import Rounds
from odeformer.tasks.text.model import Embedding
from odeformer.tasks.text.stepping import Stepper
from odeformer.transformer.call import Call
from odeformer.transformer.masks import sliding
from odeformer.transformer.model import ODETransformer
from odeformer.transformer.modes import without_dropout
from odeformer.transformer.parts import Parts


class Decoder:
    """Gives the state of the last token of sequences that grow by one token between calls.

    On a fixed grid it keeps each evaluation's keys and values. An adaptive method would choose
    other times for each token, so there, and for a user's own block, all is computed again.
    With a `window`, a token sees that many, itself included, and the cache drops the rest.
    The cache is allocated for `most` tokens, and built anew if more come. With `rounds`, one cache
    serves them all: a token keeps the keys and values of its last.

    Attributes:
        rounds_taken: (batch,), by the last token of the latest call.
    """

    def __init__(
        self,
        transformer: ODETransformer,
        embedding: Embedding,
        cache: bool,
        context: Tensor | None = None,
        context_mask: Tensor | None = None,
        window: int | None = None,
        most: int | None = None,
        solver: Solver | None = None,
        rounds: Rounds | None = None,
    ) -> None:
        self.solver, self.rounds = transformer.checked(solver), rounds
        self.rounds_taken: Tensor | None = None
        self.transformer, self.embedding = transformer, embedding
        self.context, self.context_mask, self.window = context, context_mask, window
        repeats = not self.solver.adaptive and not callable(transformer.config.block)
        self.caches = cache and repeats
        self.most = most or window
        self.stepper: Stepper | None = None

    def forget(self) -> None:
        self.stepper = None

    def reorder(self, rows: Tensor) -> None:
        if self.stepper is not None:
            self.stepper.reorder(rows)

    def last(self, ids: Tensor, keep: Tensor | None = None) -> Tensor:
        """(batch, dim), for ids (batch, tokens) whose padding is on the left."""
        tokens = ids.shape[1]
        if self.stepper is not None and self.stepper.ring.has_room:
            positions = ids.new_full((1, 1), tokens - 1) if keep is None else keep.sum(1, True) - 1
            self.stepper.advance(positions)
            return self._through(self.stepper, self.embedding.at(ids[:, -1:], positions), None)
        x, mask, self.stepper = self.embedding(ids, keep), keep, None
        if self.window is not None and tokens > self.window:
            mask = sliding(tokens, self.window, keep, ids.device)
        call = Call(self.transformer.config, mask, self.context, self.context_mask, {})
        if not self.caches:
            return self._through(Parts(self.transformer, x, call, self.solver), x, keep)
        capacity = self.most if self.most and self.most >= tokens else 2 * tokens
        capacity = min(capacity, self.window or capacity)
        self.stepper = Stepper(self.transformer, self.solver, x, keep, call, capacity, self.window)
        return self._through(self.stepper, x, keep)

    def _through(self, parts: Parts | Stepper, x: Tensor, keep: Tensor | None) -> Tensor:
        if self.rounds is None:
            return parts.after(parts.solve(parts.before(x)))[:, -1]
        states, counts = self.rounds.run(parts, x, keep)
        self.rounds_taken = counts[:, -1]
        return states[:, -1]


@dataclass(frozen=True)
class Sampling:
    """How a token is drawn from logits."""

    temperature: float
    top_k: int | None
    top_p: float | None
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        checks.non_negative("temperature", self.temperature)
        checks.positive("repetition_penalty", self.repetition_penalty)
        if self.top_k is not None:
            checks.whole("top_k", self.top_k)
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UsageError(f"top_p must be above 0 and at most 1, not {self.top_p!r}.")

    def penalised(self, logits: Tensor, seen: Tensor) -> Tensor:
        """With less chance for the tokens that are true in `seen` (batch, vocabulary)."""
        penalty = self.repetition_penalty
        return torch.where(
            seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits
        )

    def draw(self, logits: Tensor, generator: torch.Generator | None) -> Tensor:
        """(batch,) from (batch, vocabulary). `top_p` applies to what `top_k` leaves."""
        if self.temperature == 0:
            return logits.argmax(-1)
        logits = logits - logits.amax(-1, keepdim=True)
        if logits.is_mps:  # which has no float64
            logits = logits.float() / max(self.temperature, 1e-30)
        else:
            logits = logits.double() / self.temperature
        if self.top_k is None and self.top_p is None:
            return torch.multinomial(logits.softmax(-1), 1, generator=generator)[:, 0]
        logits, order = logits.topk(min(self.top_k or logits.shape[-1], logits.shape[-1]))
        chances = logits.softmax(-1)
        if self.top_p is not None:
            chances = chances * (chances.cumsum(-1) - chances < self.top_p)
        return order.gather(1, torch.multinomial(chances, 1, generator=generator))[:, 0]


def seeded(seed: int | None, device: torch.device) -> torch.Generator | None:
    """Tokens are drawn on the model's device, so a seed's text differs between kinds of device."""
    if seed is None:
        return None
    checks.whole("seed", seed, 0)
    return torch.Generator(device).manual_seed(seed % 2**64)


@contextmanager
def evaluating(module: nn.Module, parts: Sequence[nn.Module] = ()) -> Iterator[None]:
    """A loop can list the module's `parts` once."""
    with without_dropout(parts or module.modules()), torch.inference_mode():
        yield
