"""Language models: one that continues a text, and one that fills its gaps."""

import math
import unicodedata
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.inputs.tokenizer import MASK
from odeformer.models.config import MaskedConfig, TokenConfig
from odeformer.models.decoding import Decoder, Sampling, evaluating, seeded
from odeformer.models.text import TextModel, TokenHead, ids_and_mask, padded

_LONGEST_PASS = 4096  # tokens through a sliding window at once, whose mask grows with their square
Prompt = str | Sequence[Mapping[str, Any]]  # a text, or in a chat the messages so far


class _TokenModel(TextModel):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.head = TokenHead(self.config, self.encoder.config.dim)

    def forward(self, ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Logits (batch, tokens, vocabulary) for token ids (batch, tokens)."""
        return self.head(self.encode(ids, attention_mask), self.embedding)

    def _text_logits(self, states: Tensor) -> Tensor:
        """With no chance for a token that stands for no text, unless pretrained."""
        logits = self.head(states, self.embedding)
        if self.tokenizer is not None and not self.tokenizer.pretrained:
            logits[:, self.tokenizer.special_ids] = -math.inf
        return logits

    def _known_ids(self, text: str) -> list[int]:
        tokenizer = self._tokenizer()
        if not tokenizer.pretrained and (unknown := tokenizer.unknown(text)):
            warnings.warn(
                f"The model never saw the characters {''.join(unknown)!r}, so it reads the prompt "
                "without them. A model with the tokenizer bpe reads any text.",
                stacklevel=4,
            )
            text = "".join(c for c in unicodedata.normalize("NFC", text) if c not in unknown)
        return tokenizer.encode(text)


class LanguageModel(_TokenModel):
    """Predicts each token's successor."""

    task, pipeline = "LanguageModeling", "text-generation"
    config_class = TokenConfig
    fixed: ClassVar[Mapping[str, Any]] = {"causal": True, "cross_attention": False}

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
    ) -> Any:
        """The prompt with its continuation, in the form that the prompt has.

        A converted model brings its own defaults for the draws.

        Args:
            prompt: A text, a list of texts, or ids (batch, tokens) in which -1 is padding. An
                empty text starts a new line.
            max_new_tokens: How many tokens to add. A pretrained model may end its text sooner.
            temperature: Divides the logits. 0 takes the likeliest token. By default 1, or
                in a chat 0.
            top_k: Draw from this many of the likeliest tokens.
            top_p: Draw from the likeliest tokens that hold this share of the probability.
            seed: Gives the same text each time, and leaves torch's random state alone.
            cache: Whether to keep keys and values, where the solver has a fixed grid.
            chat: Give only the model's reply, through its chat template. The prompt is then the
                user's message, or a list of dicts with a `role` and a `content`.
        """
        sampling = self._sampling(temperature, top_k, top_p, chat)
        if isinstance(prompt, Tensor) and not chat:
            self.embedding._check(prompt[..., :0], None)
            rows = [row[row >= 0].tolist() for row in prompt]
            new = self._tokens(rows, max_new_tokens, sampling, seed, cache)
            return torch.cat([prompt, *[prompt.new_tensor(ids)[:, None] for ids in new]], 1)
        prompts: list[Any] = [prompt] if isinstance(prompt, str) else list(prompt)
        one = isinstance(prompt, str) or any(isinstance(each, Mapping) for each in prompts)
        prompts = [prompt] if one else prompts
        steps = self._texts(prompts, max_new_tokens, sampling, seed, cache, chat)
        starts = [""] * len(prompts) if chat else prompts
        texts = ["".join(parts) for parts in zip(starts, *steps, strict=True)]
        return texts[0] if one else texts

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
    ) -> Iterator[str]:
        """As `generate` for one text, but yields the continuation piece by piece."""
        sampling = self._sampling(temperature, top_k, top_p, chat)
        steps = self._texts([prompt], max_new_tokens, sampling, seed, True, chat)
        return (step[0] for step in steps)

    def _sampling(
        self, temperature: float | None, top_k: int | None, top_p: float | None, chat: bool
    ) -> Sampling:
        own = self.tokenizer and self.tokenizer.conventions
        given: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        usual: dict[str, Any] = {**given, "temperature": 0.0 if chat else 1.0}
        usual |= own.sampling if own else {}
        return Sampling(**usual | {name: v for name, v in given.items() if v is not None})

    def _texts(
        self,
        prompts: list[Any],
        count: int,
        sampling: Sampling,
        seed: int | None,
        cache: bool,
        chat: bool,
    ) -> Iterator[list[str]]:
        rows = [self._chat_ids(prompt) if chat else self._prompt_ids(prompt) for prompt in prompts]
        steps = self._tokens(rows, count, sampling, seed, cache)
        return self._decoded([[] if chat else row for row in rows], steps)

    def _prompt_ids(self, prompt: str) -> list[int]:
        tokenizer = self._tokenizer()
        if not isinstance(prompt, str):
            raise UsageError(
                "A prompt must be a text, a list of texts or a tensor of ids. Messages need chat."
            )
        if (own := tokenizer.conventions) is not None:
            start = tokenizer.end_id if own.start_id is None else own.start_id
            return tokenizer.framed(tokenizer.encode(prompt)) or [start]
        if ids := self._known_ids(prompt.replace("\r\n", "\n")):
            return ids
        if tokenizer.pretrained:
            return [tokenizer.end_id]
        return [] if tokenizer.unknown("\n") else tokenizer.encode("\n")

    def _chat_ids(self, prompt: Prompt) -> list[int]:
        """The template writes all the special tokens itself."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return self._tokenizer().encode(self._tokenizer().chat(messages))

    def _decoded(self, rows: list[list[int]], steps: Iterator[list[int]]) -> Iterator[list[str]]:
        streams = [self.tokenizer.decoder(row[-self.context :]) for row in rows]
        stops, ended = self.tokenizer.stop_ids or (), set[int]()
        for ids in steps:
            yield ["" if row in ended else streams[row](n) for row, n in enumerate(ids)]
            ended = {row for row, n in enumerate(ids) if n in stops}
        rest = [stream.rest() for stream in streams]
        if not self.tokenizer.pretrained:  # transformers keeps the marks of a cut-off character
            rest = [text.rstrip("\ufffd") for text in rest]
        if any(rest):
            yield rest

    def _tokens(
        self, rows: list[list[int]], count: int, sampling: Sampling, seed: int | None, cache: bool
    ) -> Iterator[list[int]]:
        checks.whole("max_new_tokens", count, 0)
        if not rows or not all(rows):
            raise UsageError(
                "A prompt is empty, and the model knows no line end to start from. Give it a text."
            )
        most = self.context if self.window is None else max(self.context, _LONGEST_PASS)
        if cut := [len(row) for row in rows if len(row) > most]:
            warnings.warn(
                f"{len(cut)} prompt(s) of up to {max(cut)} tokens are longer than the context, so "
                f"the model reads only the last {most} tokens.",
                stacklevel=4,
            )
        windows = [row[-most:] for row in rows]
        generator = seeded(seed, self.embedding.tokens.device)
        return self._continue(windows, most, count, sampling, generator, cache)

    def _continue(
        self,
        windows: list[list[int]],
        most: int,
        count: int,
        sampling: Sampling,
        generator: torch.Generator | None,
        cache: bool,
    ) -> Iterator[list[int]]:
        needed = min(most, max(map(len, windows)) + count)
        decoder = Decoder(self.encoder, self.embedding, cache, window=self.window, most=needed)
        parts, ids, keep = list(self.modules()), None, None
        stops = (self.tokenizer and self.tokenizer.stop_ids) or ()
        ended: dict[int, int] = {}  # by row, the token that ended it and now pads it
        seen = None if sampling.repetition_penalty == 1 else self._seen(windows)
        for _ in range(count):
            # Where positions are absolute, moving the window spoils the cache. Hence it moves
            # seldom, by a quarter.
            for window in () if self.window is not None and decoder.caches else windows:
                if len(window) > most:
                    del window[: max(1, most // 4)]
                    ids = None
            if ids is None:
                decoder.forget()
                ids, keep = ids_and_mask(padded(windows, "left").to(self.embedding.tokens.device))
                keep = None if len({len(window) for window in windows}) == 1 else keep
            with evaluating(self, parts):  # not around the yield, which hands control to the caller
                logits = self._text_logits(self.norm(decoder.last(ids, keep)))
                logits = logits if seen is None else sampling.penalised(logits, seen)
                chosen = sampling.draw(logits, generator).tolist()
            chosen = [ended.get(row, token) for row, token in enumerate(chosen)]
            ended = {row: token for row, token in enumerate(chosen) if token in stops}
            for window, token in zip(windows, chosen, strict=True):
                window.append(token)
            ids = torch.cat([ids, ids.new_tensor(chosen)[:, None]], 1)
            keep = None if keep is None else torch.cat([keep, keep[:, -1:]], 1)
            if seen is not None:
                seen = seen.scatter(1, ids[:, -1:], True)
            yield chosen
            if len(ended) == len(windows):
                return

    def _seen(self, rows: list[list[int]]) -> Tensor:
        """(batch, vocabulary), true for each row's tokens."""
        seen = torch.zeros(len(rows), self.config.vocab_size, dtype=torch.bool)
        for marks, row in zip(seen, rows, strict=True):
            marks[row] = True
        return seen.to(self.embedding.tokens.device)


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
    ) -> Any:
        """The prompt, or each of a list, with a token for each `[MASK]`, from left to right."""
        sampling = Sampling(temperature, top_k, top_p)
        generator = seeded(seed, self.embedding.tokens.device)
        if isinstance(prompt, str):
            return self._fill(prompt, sampling, generator)
        return [self._fill(text, sampling, generator) for text in prompt]

    def _fill(self, prompt: str, sampling: Sampling, generator: torch.Generator | None) -> str:
        tokenizer = self._tokenizer()
        own = tokenizer.conventions and tokenizer.conventions.tokens.get("mask_token")
        prompt = prompt.replace(own, MASK) if own else prompt
        if MASK not in prompt:
            raise UsageError(
                f"A masked language model fills gaps, and the prompt has none. Write {MASK} for "
                "each missing token. To continue a text, train --model LanguageModeling."
            )
        prompt = prompt.replace(f" {MASK}", MASK) if tokenizer.joins_spaces else prompt
        row = [n for part in prompt.split(MASK) for n in (*self._known_ids(part), self.mask_id)]
        ids = torch.tensor([tokenizer.framed(row[:-1])], device=self.embedding.tokens.device)
        with evaluating(self):
            for gap in (ids[0] == self.mask_id).nonzero()[:, 0].tolist():
                first = max(0, min(gap - self.context // 2, ids.shape[1] - self.context))
                state = self.encode(ids[:, first : first + self.context])[:, gap - first]
                ids[0, gap] = int(sampling.draw(self._text_logits(state), generator))
        return tokenizer.decode(ids[0].tolist())
