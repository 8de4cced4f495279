"""Running text, for language models."""

import itertools
import re
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from odeformer.errors import UsageError
from odeformer.files.mapped import SharedArray
from odeformer.files.text import pieces
from odeformer.tasks.common.data import Examples, Seen, existing, scored_from
from odeformer.tasks.text.data import TextData
from odeformer.tasks.text.language.corpus_parts import Span, seen_in, unseen
from odeformer.tasks.text.language.token_cache import cached_tokenizer, cached_tokens, fingerprint
from odeformer.tasks.text.tokens.tokenizer import Tokenizer

_LAYOUT = "a text file, or a folder with files named train, valid and test"
_BPE_BYTES = 20_000_000  # of a larger corpus, bpe learns from an even sample of this size
_VALIDATION_TOKENS = 250_000  # the same for validation during training


class TextCorpus(TextData):
    """A text file, or a folder with train, valid and test files.

    Without a valid file, the last tenth of the training text is held out. A batch is token ids
    (batch, context + 1), in which -1 is padding.

    Args:
        path: The file or folder.
        tokenizer: char (the default), bpe, or a tokenizer's file or Hub name.
        vocab_size: The most tokens that bpe learns.
        context: The tokens that the model sees at once; by default 64, or those of --init.
        batch_size: Windows of text in a batch, on each device.
        encoding: Of the files.
        workers: Processes that prepare batches ahead. They change no result.
    """

    default_tokenizer = "char"
    default_context = 64
    can_change = True
    unit = "windows of text"

    def __init__(
        self,
        path: str | None = None,
        tokenizer: str | None = None,
        vocab_size: int = 4000,
        context: int | None = None,
        batch_size: int = 12,
        encoding: str = "utf-8",
        workers: int = 0,
    ) -> None:
        found = existing(path, _LAYOUT)
        super().__init__(found, batch_size, tokenizer, vocab_size, context, encoding, workers)
        self._tokens: dict[str, SharedArray] = {}
        self._words: dict[str, int] = {}
        self._chosen: dict[str, Span] = {}

    @property
    def has_test(self) -> bool:
        return "test" in self._spans

    def seen(self) -> Seen:
        return self._seen

    def digest(self, part: str) -> str:
        return self._seen[part].tobytes().hex()

    def is_within(self, saw: Seen) -> bool:
        parts = [saw.get(part) for part in ("train", "val", "test")]
        return any(
            all(any(map(span.matches, parts)) for span in spans.values())
            for spans in (self._spans, self._wholes)
        )

    def validated_share(self, part: str) -> float:
        if self.run_saw is None:
            return super().validated_share(part)
        span, val = self._span(part), self.run_saw.get("val")
        if val is None or span.length < int(val[0]):
            return 0
        return int(val[0]) / span.length * span._replace(stop=span.start + int(val[0])).matches(val)

    def texts(self, kind: str) -> Iterator[str]:
        if kind == "char":
            return itertools.chain(*[self._pieces(part) for part in self._spans])
        stride = self._spans["train"].path.stat().st_size // _BPE_BYTES + 1
        return itertools.islice(self._pieces("train"), 0, None, stride)

    def train_tokenizer(self, kind: str) -> Tokenizer:
        key = (kind, self.vocab_size, [self._key(part) for part in self._spans])
        return cached_tokenizer(key, partial(super().train_tokenizer, kind))

    def read(self, part: str) -> Examples:
        self.require_known(self._pieces(part), f"the {part} part of {self.path}")
        tokens = cached_tokens(self._key(part), self.tokenizer, self._pieces(part))
        self._tokens[part] = tokens
        if len(tokens) <= (self.context if part == "train" else 1):
            raise UsageError(
                f"The {part} part of {self.path} is too short: it has {len(tokens)} token(s), and "
                f"the context is {self.context}. Give more text, or a shorter --data.context."
            )
        if part == "train":
            batch = partial(_shifted_windows, tokens, self.context)
            return Examples((len(tokens) - 1) // self.context, batch)
        return self._evenly(tokens, 1)

    def val_dataloader(self) -> DataLoader[Any]:
        self.part("val")
        fitting = self.trainer is not None and self.trainer.state.fn == "fit"
        stride = len(self._tokens["val"]) // _VALIDATION_TOKENS + 1 if fitting else 1
        return self.in_order(self._evenly(self._tokens["val"], stride))

    def tokens_per_word(self, part: str) -> float:
        """Words are what lies between white space, and each line's end counts as one more."""
        part = part if self.has_test else "val"
        if part not in self._words:
            self._words[part] = sum(len(re.findall(r"\S+|\n", text)) for text in self._pieces(part))
        return len(self._tokens[part]) / max(1, self._words[part])

    def _evenly(self, tokens: SharedArray, stride: int) -> Examples:
        starts = range(0, len(tokens) - 1, stride * self.context)
        return Examples(len(starts), partial(_windows_at, tokens, starts.step, self.context))

    def _pieces(self, part: str) -> Iterator[str]:
        return self._span(part).pieces()

    def _key(self, part: str) -> tuple[object, ...]:
        path, *rest = self._span(part)
        return self._fingerprints[path], *rest

    def _span(self, part: str) -> Span:
        if part not in self._chosen:
            if self.run_saw is not None and part != "train":
                span = unseen(self._wholes[scored_from(part, self._wholes)], self.run_saw)
            elif part in self._spans:
                span = self._spans[part]
            else:
                raise UsageError(f"{self.path} has no {part} part. Give a --data.path with one.")
            for saw in self.ancestors_saw if part != "train" else ():
                span = unseen(span, saw)
            self._chosen[part] = span
        return self._chosen[part]

    @cached_property
    def _seen(self) -> Seen:
        return seen_in(self._spans)

    @cached_property
    def _fingerprints(self) -> dict[Path, str]:
        return {path: fingerprint(path) for path in {span.path for span in self._spans.values()}}

    @cached_property
    def _wholes(self) -> dict[str, Span]:
        # Reading each file through also finds a wrong encoding before any work is done.
        return {
            part: Span(path, self.encoding, 0, sum(map(len, pieces(path, self.encoding))))
            for part, (path,) in self.files(_LAYOUT).items()
        }

    @cached_property
    def _spans(self) -> dict[str, Span]:
        if "train" not in self._wholes or "val" in self._wholes:
            return self._wholes
        whole = self._wholes["train"]
        cut = whole.stop * 9 // 10
        return self._wholes | {"train": whole._replace(stop=cut), "val": whole._replace(start=cut)}


def _shifted_windows(tokens: SharedArray, context: int, indices: list[int]) -> Tensor:
    """Each window starts anywhere in its own stretch, so an epoch covers the text."""
    stretches = context * np.array(indices)
    room = np.minimum(context, len(tokens) - context - stretches)
    return _windows(tokens, stretches + np.random.randint(room), context)


def _windows_at(tokens: SharedArray, spacing: int, context: int, indices: list[int]) -> Tensor:
    return _windows(tokens, spacing * np.array(indices), context)


def _windows(tokens: SharedArray, starts: np.ndarray, context: int) -> Tensor:
    places = starts[:, None] + np.arange(context + 1)
    ids = tokens[np.minimum(places, len(tokens) - 1)].astype(np.int64)
    return torch.from_numpy(np.where(places < len(tokens), ids, -1))
