"""Continuing prompts: from texts to ids, token by token, and back to texts."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.integrate.solver import Solver
from odeformer.tasks.text.decoding import Decoder, Sampling, evaluating, seeded
from odeformer.tasks.text.looping import Rounds
from odeformer.tasks.text.model import TokenModel, ids_and_mask, padded
from odeformer.tasks.text.tokens.chat import render

_LONGEST_PASS = 4096  # tokens through a sliding window at once, whose mask grows with their square
Prompt = str | Sequence[Mapping[str, Any]]  # a text, or in a chat the messages so far


class Piece(NamedTuple):
    """The text of a new token, and the rounds that it took to choose it."""

    text: str
    rounds: int


class NewTokens(NamedTuple):
    """One for each row."""

    ids: list[int]
    rounds: list[int]


def sampling_for(model: TokenModel, chat: bool, **given: Any) -> Sampling:
    """The caller's choices go before a converted model's own, and those before ours."""
    chosen: dict[str, Any] = {"temperature": 0.0 if chat else 1.0, "top_k": None, "top_p": None}
    chosen |= model.conventions.sampling if model.conventions else {}
    chosen |= {name: value for name, value in given.items() if value is not None}
    return Sampling(**chosen)


def prompt_ids(model: TokenModel, prompt: Prompt, chat: bool) -> list[int]:
    tokenizer, conventions = model.require_tokenizer(), model.conventions
    if chat:  # the template writes all the special tokens itself
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return tokenizer.encode(render(messages, conventions))
    if not isinstance(prompt, str):
        raise UsageError(
            "A prompt must be a text, a list of texts or a tensor of ids. Messages need chat."
        )
    if conventions is None:  # a corpus has only one kind of line end
        return tokenizer.encode(prompt.replace("\r\n", "\n") or "\n")
    ids = tokenizer.framed(tokenizer.encode(prompt))
    return ids or [tokenizer.end_id if conventions.start_id is None else conventions.start_id]


def longest_prompt(model: TokenModel) -> int:
    """Of a longer one, only so many of the last tokens are read."""
    return model.context if model.window is None else max(model.longest, _LONGEST_PASS)


@dataclass(frozen=True)
class Generation:
    """One call of a causal model's `generate` or `stream`. Bad input is refused at once."""

    model: TokenModel
    max_new_tokens: int
    sampling: Sampling
    seed: int | None = None
    chat: bool = False
    solver: Solver | None = None
    rounds: Rounds | None = None
    cache: bool = True

    def pieces(self, prompts: Sequence[Prompt]) -> Iterator[list[Piece]]:
        """For each step, the text that it adds to each prompt."""
        rows = [prompt_ids(self.model, prompt, self.chat) for prompt in prompts]
        return self._spelled(rows, self.tokens(rows))

    def tokens(self, rows: list[list[int]]) -> Iterator[NewTokens]:
        """For each step, the token that it adds to each row of ids."""
        checks.whole("max_new_tokens", self.max_new_tokens, 0)
        if not rows or not all(rows):
            raise UsageError("A prompt has no tokens to start from. Give it a text.")
        model, most = self.model, longest_prompt(self.model)
        if cut := [len(row) for row in rows if len(row) > most]:
            warnings.warn(
                f"{len(cut)} prompt(s) of up to {max(cut)} tokens are longer than the context, so "
                f"the model reads only the last {most} tokens.",
                stacklevel=4,
            )
        rows = [row[-most:] for row in rows]
        decoder = Decoder(
            model.encoder,
            model.embedding,
            self.cache,
            window=model.window,
            most=min(most, max(map(len, rows)) + self.max_new_tokens),
            solver=self.solver,
            rounds=self.rounds,
        )
        return self._drawn(rows, most, decoder, seeded(self.seed, model.embedding.tokens.device))

    @property
    def _stop_ids(self) -> Sequence[int]:
        return self.model.conventions.stop_ids if self.model.conventions else ()

    def _drawn(
        self, rows: list[list[int]], most: int, decoder: Decoder, generator: torch.Generator | None
    ) -> Iterator[NewTokens]:
        model, sampling = self.model, self.sampling
        cache_slides = model.window is not None and decoder.caches
        modules, ids, keep = list(model.modules()), None, None
        ended: dict[int, int] = {}  # by row, the token that ended it and now pads it
        for _ in range(self.max_new_tokens):
            for row in rows:
                if len(row) > most and not cache_slides:
                    del row[: max(1, most // 4)]  # seldom, since it spoils the cache
                    ids = None
            if ids is None:
                decoder.forget()
                ids, keep = ids_and_mask(padded(rows, "left").to(model.embedding.tokens.device))
                keep = None if keep.all() else keep
            with evaluating(model, modules):  # not round the yield, where the caller takes over
                logits = model.text_logits(model.norm(decoder.last(ids, keep)))
                if sampling.repetition_penalty != 1:
                    logits = sampling.penalised(logits, _seen(rows, logits))
                drawn = sampling.draw(logits, generator).tolist()
            chosen = [ended.get(n, token) for n, token in enumerate(drawn)]
            ended = {n: token for n, token in enumerate(chosen) if token in self._stop_ids}
            for row, token in zip(rows, chosen, strict=True):
                row.append(token)
            ids = torch.cat([ids, ids.new_tensor(chosen)[:, None]], 1)
            keep = None if keep is None else torch.cat([keep, keep[:, -1:]], 1)
            counts = decoder.rounds_taken
            yield NewTokens(chosen, [1] * len(rows) if counts is None else counts.tolist())
            if len(ended) == len(rows):
                return

    def _spelled(self, rows: list[list[int]], steps: Iterator[NewTokens]) -> Iterator[list[Piece]]:
        """A reply stands on its own; a continuation joins on to its prompt."""
        model = self.model
        starts = [[] if self.chat else row[-model.context :] for row in rows]
        streams = [model.tokenizer.stream(start) for start in starts]
        ended: set[int] = set()
        for ids, counts in steps:
            texts = ["" if row in ended else streams[row](token) for row, token in enumerate(ids)]
            yield list(map(Piece, texts, counts))
            ended = {row for row, token in enumerate(ids) if token in self._stop_ids}
        rest = [stream.rest() for stream in streams]
        if model.conventions is None:  # transformers keeps the marks of a cut-off character
            rest = [text.rstrip("\ufffd") for text in rest]
        if any(rest):
            yield [Piece(text, 0) for text in rest]


def _seen(rows: list[list[int]], logits: Tensor) -> Tensor:
    """(batch, vocabulary), true for each row's tokens."""
    seen = torch.zeros_like(logits, dtype=torch.bool)
    for marks, row in zip(seen, rows, strict=True):
        marks[row] = True
    return seen
