"""Language models: one that continues a text, and one that fills its gaps."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.fields.call import Call
from odeformer.inputs.chat import render
from odeformer.inputs.tokenizer import MASK
from odeformer.integrate.solver import Solver
from odeformer.models.config import LanguageConfig, MaskedConfig
from odeformer.models.decoding import Decoder, Sampling, evaluating, seeded
from odeformer.models.looping import Rounds
from odeformer.models.parts import Parts
from odeformer.models.text import TextModel, TokenHead, ids_and_mask, padded

_LONGEST_PASS = 4096  # tokens through a sliding window at once, whose mask grows with their square
Prompt = str | Sequence[Mapping[str, Any]]  # a text, or in a chat the messages so far


class Piece(NamedTuple):
    """The text of a new token, and the rounds that it took to choose it."""

    text: str
    rounds: int


class _Step(NamedTuple):
    """A new token for each row."""

    ids: list[int]
    rounds: list[int]


class _TokenModel(TextModel):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.head = TokenHead(self.config, self.encoder.config.dim)

    def forward(self, ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Logits (batch, tokens, vocabulary) for token ids (batch, tokens)."""
        return self.head(self.encode(ids, attention_mask), self.embedding)

    def _text_logits(self, states: Tensor) -> Tensor:
        """With no chance for a token that stands for no text, unless the model is converted."""
        logits = self.head(states, self.embedding)
        if self.tokenizer is not None and self.conventions is None:
            logits[:, self.tokenizer.special_ids] = -math.inf
        return logits


class LanguageModel(_TokenModel):
    """Predicts each token's successor. With `rounds` in its config, it is looped."""

    task, pipeline = "LanguageModeling", "text-generation"
    config_class = LanguageConfig
    fixed: ClassVar[Mapping[str, Any]] = {"causal": True, "cross_attention": False}

    def forward(
        self,
        ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        rounds: int | None = None,
        settle: float = 0.0,
    ) -> Tensor:
        """Logits (batch, tokens, vocabulary) for token ids (batch, tokens)."""
        states, _ = self.read(ids, attention_mask, self._parallel(rounds, settle))
        return self.head(states, self.embedding)

    def encode(
        self, ids: Tensor, attention_mask: Tensor | None = None, *, solver: Solver | None = None
    ) -> Tensor:
        return self.read(ids, attention_mask, self._parallel(None, 0.0), solver)[0]

    def _parallel(self, rounds: int | None, settle: float) -> Rounds | None:
        """A call settles only if it is asked to, whatever the config says of generation."""
        return self.rounds_for(rounds, settle if self.config.rounds else settle or None)

    def rounds_for(self, rounds: int | None = None, settle: float | None = None) -> Rounds | None:
        """The model's own, but for what is given. None if it is not looped."""
        config = self.config
        if config.rounds is None:
            if rounds is not None or settle is not None:
                raise UsageError(
                    "This model has no rounds, so it takes neither rounds nor settle. Train one "
                    "that has, with --model.rounds 6."
                )
            return None
        settle = config.settle if settle is None else settle
        most = (config.test_rounds or config.rounds) if rounds is None else rounds
        return Rounds(most, settle, config.graded_rounds if self.training else None)

    def read(
        self,
        ids: Tensor,
        attention_mask: Tensor | None,
        rounds: Rounds | None,
        solver: Solver | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The tokens' final states and their counts of rounds.

        Where tokens may settle, they pass one by one, as they do in generation.
        """
        counts = torch.ones_like(ids)
        if rounds is None:
            return super().encode(ids, attention_mask, solver=solver), counts
        decoder = Decoder(
            self.encoder,
            self.embedding,
            True,
            None,
            None,
            self.window,
            ids.shape[1],
            solver,
            rounds,
        )
        if rounds.settle and decoder.caches:
            states, counts = self._one_by_one(decoder, ids, attention_mask)
            return self.norm(states), counts

        def loop(x: Tensor, visible: Tensor | None) -> Tensor:
            nonlocal counts
            parts = Parts(
                self.encoder, x, Call(self.encoder.config, visible, None, None, {}), solver
            )
            x, counts = rounds.run(parts, x, None)
            return x

        return self.norm(self._states(loop, ids, attention_mask)), counts

    def _one_by_one(
        self, decoder: Decoder, ids: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        self.embedding(ids, mask)  # which checks them
        real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
        # With its padding moved to the end, a row's real tokens never meet it.
        order = real.argsort(dim=1, descending=True, stable=True)
        packed, states, counts = (ids * real).gather(1, order), [], []
        with evaluating(self):
            for n in range(max(1, int(real.sum(1).max()))):
                states.append(decoder.last(packed[:, : n + 1]))
                counts.append(decoder.rounds_taken)
        rows = torch.arange(len(ids), device=ids.device)[:, None]
        places = (real.cumsum(1) - 1).clamp(min=0)
        return torch.stack(states, 1)[rows, places], torch.stack(counts, 1)[rows, places]

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt] | Tensor = "",
        max_new_tokens: int = 200,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        cache: bool = True,
        chat: bool = False,
        solver: Solver | None = None,
        rounds: int | None = None,
        settle: float | None = None,
        with_rounds: bool = False,
    ) -> Any:
        """The prompt with its continuation, in the form that the prompt has.

        A converted model brings its own defaults for the draws.

        Args:
            prompt: A text, a list of texts, or ids (batch, tokens) in which -1 is padding. An
                empty text starts a new line.
            max_new_tokens: How many tokens to add. A converted model may end its text sooner.
            temperature: Divides the logits. 0 takes the likeliest token. By default 1, or
                in a chat 0.
            top_k: Draw from this many of the likeliest tokens.
            top_p: Draw from the likeliest tokens that hold this share of the probability.
            seed: Gives the same text each time, and leaves torch's random state alone.
            cache: Whether to keep keys and values, where the solver has a fixed grid.
            chat: Give only the model's reply, through its chat template. The prompt is then the
                user's message, or a list of dicts with a `role` and a `content`.
            solver: For this call alone, so that threads with different ones may share the model.
            rounds: For a looped model, the most that a token gets.
            settle: A token leaves its rounds once one moves it by less; 0 for never.
            with_rounds: Give in place of a text its new tokens, each with its `text` and its
                `rounds`; and beside ids, the new ones' rounds.
        """
        sampling = self._sampling(chat, temperature=temperature, top_k=top_k, top_p=top_p)
        how = {"cache": cache, "solver": solver, "rounds": self.rounds_for(rounds, settle)}
        if isinstance(prompt, Tensor) and not chat:
            self.embedding.check_shapes(prompt)
            rows = [row[row >= 0].tolist() for row in prompt]
            new = list(self._new_tokens(rows, max_new_tokens, sampling, seed, **how))
            ids, counts = prompt.new_tensor(new).view(-1, 2, len(rows)).permute(1, 2, 0)
            ids = torch.cat([prompt, ids], 1)
            return (ids, counts) if with_rounds else ids
        prompts: list[Any] = [prompt] if isinstance(prompt, str) else list(prompt)
        single = isinstance(prompt, str) or any(isinstance(each, Mapping) for each in prompts)
        prompts = [prompt] if single else prompts
        rows = [self._prompt_ids(each, chat) for each in prompts]
        steps = self._new_tokens(rows, max_new_tokens, sampling, seed, **how)
        pieces = list(self._new_text(rows, steps, chat))
        results: list[Any] = [[step[n] for step in pieces] for n in range(len(rows))]
        if not with_rounds:
            starts = [""] * len(prompts) if chat else prompts
            pairs = zip(starts, results, strict=True)
            results = [start + "".join(piece.text for piece in row) for start, row in pairs]
        return results[0] if single else results

    def stream(
        self,
        prompt: Prompt = "",
        max_new_tokens: int = 200,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        chat: bool = False,
        solver: Solver | None = None,
        rounds: int | None = None,
        settle: float | None = None,
        with_rounds: bool = False,
    ) -> Iterator[Any]:
        """As `generate` for one text, but yields the continuation piece by piece."""
        sampling = self._sampling(chat, temperature=temperature, top_k=top_k, top_p=top_p)
        rows = [self._prompt_ids(prompt, chat)]
        how = {"cache": True, "solver": solver, "rounds": self.rounds_for(rounds, settle)}
        steps = self._new_tokens(rows, max_new_tokens, sampling, seed, **how)
        pieces = self._new_text(rows, steps, chat)
        return (piece if with_rounds else piece.text for (piece,) in pieces)

    @property
    def _stop_ids(self) -> Sequence[int]:
        return self.conventions.stop_ids if self.conventions else ()

    def _sampling(self, chat: bool, **given: Any) -> Sampling:
        """The caller's choices go before a converted model's own, and those before ours."""
        chosen: dict[str, Any] = {"temperature": 0.0 if chat else 1.0, "top_k": None, "top_p": None}
        chosen |= self.conventions.sampling if self.conventions else {}
        chosen |= {name: value for name, value in given.items() if value is not None}
        return Sampling(**chosen)

    def _prompt_ids(self, prompt: Prompt, chat: bool) -> list[int]:
        tokenizer = self.require_tokenizer()
        if chat:  # the template writes all the special tokens itself
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            return tokenizer.encode(render(messages, self.conventions))
        if not isinstance(prompt, str):
            raise UsageError(
                "A prompt must be a text, a list of texts or a tensor of ids. Messages need chat."
            )
        if self.conventions is None:  # a corpus has only one kind of line end
            return tokenizer.encode(prompt.replace("\r\n", "\n") or "\n")
        start_id = self.conventions.start_id
        ids = tokenizer.framed(tokenizer.encode(prompt))
        return ids or [tokenizer.end_id if start_id is None else start_id]

    def _new_text(
        self, rows: list[list[int]], steps: Iterator[_Step], chat: bool
    ) -> Iterator[list[Piece]]:
        """For each step, the text that it adds to each row. A reply stands on its own."""
        streams = [self.tokenizer.stream([] if chat else row[-self.context :]) for row in rows]
        ended: set[int] = set()
        for ids, counts in steps:
            texts = ["" if row in ended else streams[row](token) for row, token in enumerate(ids)]
            yield list(map(Piece, texts, counts))
            ended = {row for row, token in enumerate(ids) if token in self._stop_ids}
        rest = [stream.rest() for stream in streams]
        if self.conventions is None:  # transformers keeps the marks of a cut-off character
            rest = [text.rstrip("\ufffd") for text in rest]
        if any(rest):
            yield [Piece(text, 0) for text in rest]

    def _new_tokens(
        self, rows: list[list[int]], count: int, sampling: Sampling, seed: int | None, **how: Any
    ) -> Iterator[_Step]:
        """`how` is for the `Decoder`."""
        checks.whole("max_new_tokens", count, 0)
        if not rows or not all(rows):
            raise UsageError("A prompt has no tokens to start from. Give it a text.")
        most = self.context if self.window is None else max(self.longest, _LONGEST_PASS)
        if cut := [len(row) for row in rows if len(row) > most]:
            warnings.warn(
                f"{len(cut)} prompt(s) of up to {max(cut)} tokens are longer than the context, so "
                f"the model reads only the last {most} tokens.",
                stacklevel=3,
            )
        rows = [row[-most:] for row in rows]
        needed = min(most, max(map(len, rows)) + count)
        decoder = Decoder(self.encoder, self.embedding, window=self.window, most=needed, **how)
        generator = seeded(seed, self.embedding.tokens.device)
        return self._continue(rows, most, count, decoder, sampling, generator)

    def _continue(
        self,
        rows: list[list[int]],
        most: int,
        count: int,
        decoder: Decoder,
        sampling: Sampling,
        generator: torch.Generator | None,
    ) -> Iterator[_Step]:
        """Apart from `_new_tokens`, so that `stream` refuses bad input at once."""
        cache_slides = self.window is not None and decoder.caches
        modules, ids, keep = list(self.modules()), None, None
        ended: dict[int, int] = {}  # by row, the token that ended it and now pads it
        for _ in range(count):
            for row in rows:
                if len(row) > most and not cache_slides:
                    del row[: max(1, most // 4)]  # seldom, since it spoils the cache
                    ids = None
            if ids is None:
                decoder.forget()
                ids, keep = ids_and_mask(padded(rows, "left").to(self.embedding.tokens.device))
                keep = None if keep.all() else keep
            with evaluating(self, modules):  # not round the yield, where the caller takes over
                logits = self._text_logits(self.norm(decoder.last(ids, keep)))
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
            yield _Step(chosen, [1] * len(rows) if counts is None else counts.tolist())
            if len(ended) == len(rows):
                return


def _seen(rows: list[list[int]], logits: Tensor) -> Tensor:
    """(batch, vocabulary), true for each row's tokens."""
    seen = torch.zeros_like(logits, dtype=torch.bool)
    for marks, row in zip(seen, rows, strict=True):
        marks[row] = True
    return seen


class MaskedLanguageModel(_TokenModel):
    """Predicts hidden tokens from both sides."""

    task, pipeline = "MaskedLanguageModeling", "fill-mask"
    config_class = MaskedConfig

    @property
    def mask_id(self) -> int:
        return self.config.mask_id

    def generate(
        self,
        prompt: str | Sequence[str],
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        solver: Solver | None = None,
    ) -> Any:
        """The prompt, or each of a list, with a token for each `[MASK]`, from left to right."""
        sampling = Sampling(temperature, top_k, top_p)
        generator = seeded(seed, self.embedding.tokens.device)
        texts = []
        for text in [prompt] if isinstance(prompt, str) else prompt:
            ids = self._ids_with_gaps(text)
            for gap in (ids[0] == self.mask_id).nonzero()[:, 0].tolist():
                first = max(0, min(gap - self.context // 2, ids.shape[1] - self.context))
                with evaluating(self):
                    states = self.encode(ids[:, first : first + self.context], solver=solver)
                    token = sampling.draw(self._text_logits(states[:, gap - first]), generator)
                ids[0, gap] = int(token)
            texts.append(self.tokenizer.decode(ids[0].tolist()))
        return texts[0] if isinstance(prompt, str) else texts

    def _ids_with_gaps(self, prompt: str) -> Tensor:
        tokenizer = self.require_tokenizer()
        if self.conventions:
            prompt = prompt.replace(self.conventions.tokens.get("mask_token", MASK), MASK)
        if MASK not in prompt:
            raise UsageError(
                f"A masked language model fills gaps, and the prompt has none. Write {MASK} for "
                "each missing token. To continue a text, train --model LanguageModeling."
            )
        if tokenizer.joins_spaces:
            prompt = prompt.replace(f" {MASK}", MASK)
        parts = prompt.split(MASK)
        tokenizer.require_known(parts, "the prompt")  # or the answer would lack what is unknown
        row = [token for ids in tokenizer.encode_batch(parts) for token in (*ids, self.mask_id)]
        return torch.tensor([tokenizer.framed(row[:-1])], device=self.embedding.tokens.device)
