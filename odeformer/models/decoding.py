"""Running a causal transformer one token at a time, and choosing the tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.fields.cache import Cache
from odeformer.fields.call import Call
from odeformer.fields.masks import sliding
from odeformer.models.text import Embedding
from odeformer.models.transformer import ODETransformer


class Decoder:
    """Gives the state of the last token of sequences that grow by one token between calls.

    On a fixed grid it keeps each evaluation's keys and values. An adaptive method would choose
    other times for each token, so there, and for a user's own block, all is computed again.
    With a `window`, a token sees that many, itself included, and the cache drops the rest.
    """

    def __init__(
        self,
        transformer: ODETransformer,
        embedding: Embedding,
        cache: bool,
        context: Tensor | None = None,
        context_mask: Tensor | None = None,
        window: int | None = None,
    ) -> None:
        self.transformer, self.embedding = transformer, embedding
        self.context, self.context_mask, self.window = context, context_mask, window
        repeats = not transformer.solver.adaptive and not callable(transformer.config.block)
        self.cache = Cache(window) if cache and repeats else None

    def forget(self) -> None:
        if self.cache is not None:
            self.cache.clear()

    def reorder(self, rows: Tensor) -> None:
        if self.cache is not None:
            self.cache.reorder(rows)

    def last(self, ids: Tensor, keep: Tensor | None = None) -> Tensor:
        """(batch, dim), for ids (batch, tokens) whose padding is on the left."""
        config, cache, tokens = self.transformer.config, self.cache, ids.shape[1]
        mask, keywords = keep, {}
        if cache is not None and cache.slots:
            count = ids.new_full((1, 1), tokens) if keep is None else keep.sum(1, True)
            x = self.embedding.at(ids[:, -1:], count - 1)
            mask = None if keep is None else keep[:, -1 - cache.length :]
            keywords = {} if config.rotary is None else {"positions": count - 1}
        else:
            x = self.embedding(ids, keep)
            if self.window is not None and tokens > self.window:
                mask = sliding(tokens, self.window, keep, ids.device)
        call = Call(config, mask, self.context, self.context_mask, keywords, cache)
        state = self.transformer._run(x, call)
        if cache is not None:
            cache.advance(x.shape[1])
        return state[:, -1]


@dataclass(frozen=True)
class Sampling:
    """How a token is drawn from logits."""

    temperature: float
    top_k: int | None
    top_p: float | None

    def __post_init__(self) -> None:
        checks.non_negative("temperature", self.temperature)
        if self.top_k is not None:
            checks.whole("top_k", self.top_k)
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UsageError(f"top_p must be above 0 and at most 1, not {self.top_p!r}.")

    def draw(self, logits: Tensor, generator: torch.Generator | None) -> Tensor:
        """(batch,) from (batch, vocabulary). `top_p` applies to what `top_k` leaves."""
        if self.temperature == 0:
            return logits.argmax(-1)
        logits = (logits - logits.amax(-1, keepdim=True)).double() / self.temperature
        if self.top_k is None and self.top_p is None:
            return torch.multinomial(logits.softmax(-1), 1, generator=generator)[:, 0]
        logits, order = logits.topk(min(self.top_k or logits.shape[-1], logits.shape[-1]))
        chances = logits.softmax(-1)
        if self.top_p is not None:
            chances = chances * (chances.cumsum(-1) - chances < self.top_p)
        return order.gather(1, torch.multinomial(chances, 1, generator=generator))[:, 0]


def seeded(seed: int | None) -> torch.Generator | None:
    """Tokens are drawn on the CPU, so a seed means the same on every device."""
    if seed is None:
        return None
    checks.whole("seed", seed, 0)
    return torch.Generator().manual_seed(seed % 2**64)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    training = [part for part in module.modules() if part.training]
    try:
        for part in training:
            part.training = False
        with torch.inference_mode():
            yield
    finally:
        for part in training:
            part.training = True
