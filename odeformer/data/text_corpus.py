"""Running text, for language models."""

import itertools
import re
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from odeformer.data.base import Examples, existing
from odeformer.data.text import TextData
from odeformer.data.token_cache import cached_tokenizer, cached_tokens, fingerprint
from odeformer.errors import UsageError
from odeformer.inputs.text import pieces
from odeformer.inputs.tokenizer import Tokenizer

_LAYOUT = "a text file, or a folder with files named train, valid and test"
_BPE_BYTES = 20_000_000  # of a larger corpus, bpe learns from an even sample of this size
_VALIDATION_TOKENS = 250_000  # the same for validation during training


class Span(NamedTuple):
    path: Path
    start: int = 0  # in characters
    stop: int | None = None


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
    """

    default_tokenizer = "char"
    default_context = 64

    def __init__(
        self,
        path: str | None = None,
        tokenizer: str | None = None,
        vocab_size: int = 4000,
        context: int | None = None,
        batch_size: int = 12,
        encoding: str = "utf-8",
    ) -> None:
        found = existing(path, _LAYOUT)
        super().__init__(found, batch_size, tokenizer, vocab_size, context, encoding)
        self._tokens: dict[str, np.ndarray] = {}
        self._words: dict[str, int] = {}

    @property
    def has_test(self) -> bool:
        return "test" in self._spans

    def texts(self, kind: str) -> Iterator[str]:
        if kind == "char":
            return itertools.chain(*[self._pieces(part) for part in self._spans])
        stride = self._spans["train"].path.stat().st_size // _BPE_BYTES + 1
        return itertools.islice(self._pieces("train"), 0, None, stride)

    def train_tokenizer(self, kind: str) -> Tokenizer:
        key = (kind, self.vocab_size, [self._key(part) for part in self._spans])
        return cached_tokenizer(key, partial(super().train_tokenizer, kind))

    def read(self, part: str) -> Examples:
        tokens = cached_tokens(self._key(part), self.tokenizer, self._pieces(part))
        self._tokens[part] = tokens
        if len(tokens) <= (self.context if part == "train" else 1):
            raise UsageError(
                f"The {part} part of {self.path} is too short: it has {len(tokens)} token(s), and "
                f"the context is {self.context}. Give more text, or a shorter --data.context."
            )
        if part == "train":
            return Examples((len(tokens) - 1) // self.context, self._shifted)
        return self._evenly(tokens, 1)

    def val_dataloader(self) -> DataLoader[Any]:
        self.part("val")
        fitting = self.trainer is not None and self.trainer.state.fn == "fit"
        stride = len(self._tokens["val"]) // _VALIDATION_TOKENS + 1 if fitting else 1
        return self.in_order(self._evenly(self._tokens["val"], stride))

    def tokens_per_word(self, part: str) -> float:
        """Words are what lies between white space, and each line's end counts as one more."""
        part = part if part in self._spans else "val"
        if part not in self._words:
            self._words[part] = sum(len(re.findall(r"\S+|\n", text)) for text in self._pieces(part))
        return len(self._tokens[part]) / max(1, self._words[part])

    def _shifted(self, indices: list[int]) -> Tensor:
        """Each window starts anywhere in its own stretch, so an epoch covers the text."""
        tokens = self._tokens["train"]
        starts = self.context * np.array(indices)
        room = np.minimum(self.context, len(tokens) - self.context - starts)
        shifts = torch.rand(len(indices), dtype=torch.float64).numpy() * room
        return _windows(tokens, starts + shifts.astype(np.int64), self.context)

    def _evenly(self, tokens: np.ndarray, stride: int) -> Examples:
        starts = np.arange(0, len(tokens) - 1, stride * self.context)
        return Examples(
            len(starts), lambda indices: _windows(tokens, starts[indices], self.context)
        )

    def _pieces(self, part: str) -> Iterator[str]:
        path, start, stop = self._spans[part]
        return pieces(path, self.encoding, start, stop)

    def _key(self, part: str) -> tuple[object, ...]:
        if part not in self._spans:
            raise self.missing(part)
        path, start, stop = self._spans[part]
        return self._fingerprints[path], self.encoding, start, stop

    @cached_property
    def _fingerprints(self) -> dict[Path, str]:
        return {path: fingerprint(path) for path in {span.path for span in self._spans.values()}}

    @cached_property
    def _spans(self) -> dict[str, Span]:
        files = self.files(_LAYOUT)
        # Reading each file through also finds a wrong encoding before any work is done.
        sizes = {part: sum(map(len, pieces(path, self.encoding))) for part, path in files.items()}
        spans = {part: Span(path) for part, path in files.items()}
        if "train" in files and "val" not in files:
            cut = sizes["train"] * 9 // 10
            spans |= {"train": Span(files["train"], 0, cut), "val": Span(files["train"], cut)}
        return spans


def _windows(tokens: np.ndarray, starts: np.ndarray, context: int) -> Tensor:
    places = starts[:, None] + np.arange(context + 1)
    ids = np.asarray(tokens[np.minimum(places, len(tokens) - 1)], dtype=np.int64)
    return torch.from_numpy(np.where(places < len(tokens), ids, -1))
