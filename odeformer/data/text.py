"""What the text data modules share: their files, their tokenizer and their context."""

import re
import warnings
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from odeformer import checks
from odeformer.data.base import PARTS, Data, require_kind
from odeformer.errors import UsageError
from odeformer.inputs.images import entries
from odeformer.inputs.tokenizer import TRAINED, Tokenizer
from odeformer.models.base import Model


class TextData(Data):
    """`tokenizer` and `context` are None where the user left them to a trained model or to us."""

    default_tokenizer: ClassVar[str] = "bpe"
    default_context: ClassVar[int] = 256

    def __init__(
        self,
        path: Path,
        batch_size: int,
        tokenizer: str | None,
        vocab_size: int,
        context: int | None,
        encoding: str,
    ) -> None:
        super().__init__(batch_size)
        checks.whole("vocab_size", vocab_size)
        if context is not None:
            checks.whole("context", context, 2)
        self.path, self.vocab_size, self.encoding = path, vocab_size, encoding
        self._tokenizer_name, self._context = tokenizer, context
        self._vectors: int | None = None  # a model's, which may be more than it has tokens
        self._positions = 0  # a pretrained model's, which it keeps when it trains on fewer
        self._trained = False  # whether it serves a trained model

    def texts(self, kind: str) -> Iterable[str]:
        """What a tokenizer of that kind learns from."""
        raise NotImplementedError

    def train_tokenizer(self, kind: str) -> Tokenizer:
        if kind == "char":
            return Tokenizer.characters(self.texts(kind))
        return Tokenizer.bpe(self.texts(kind), self.vocab_size)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        name = self._tokenizer_name or self.default_tokenizer
        if name.lower() in TRAINED:
            return self.train_tokenizer(name.lower())
        return Tokenizer.named(name)

    @property
    def context(self) -> int:
        return self._context or self.default_context

    def describe(self) -> dict[str, Any]:
        for part in ("train", "val", "test")[: 2 + self.has_test]:  # to fail before training
            self.part(part)
        special = {"mask_id": self.tokenizer.mask_id, "end_id": self.tokenizer.end_id}
        vocab_size = self._vectors or self.tokenizer.vocab_size
        return {"vocab_size": vocab_size, "context": max(self.context, self._positions), **special}

    def equip(self, model: Model) -> None:
        if model.tokenizer is None:
            model.tokenizer = self.tokenizer

    def adopt(self, model: Model, *, classes: bool = True) -> None:
        require_kind(self, model, "vocab_size")
        if model.tokenizer is None:
            raise UsageError("The model was trained on ids and has no tokenizer to read text with.")
        if self._tokenizer_name and not classes:
            warnings.warn(
                f"--init brings its own tokenizer, so --data.tokenizer {self._tokenizer_name} is "
                "not used.",
                stacklevel=2,
            )
        self.tokenizer, self._trained = model.tokenizer, classes
        self._vectors = model.settings["vocab_size"]
        self._positions = model.settings["context"] if model.settings["plain"] else 0
        self._context = self._context or model.settings["context"]

    def files(self, layout: str) -> dict[str, Path]:
        """One file for each part. A lone file is `train`, or to a trained model maybe `test`."""
        if self.path.is_file():
            return {
                "test" if self._trained and part_of(self.path) == "test" else "train": self.path
            }
        every = [path for path in entries(self.path) if path.is_file()]
        found: dict[str, Path] = {}
        for path in every:
            if part := part_of(path):
                if part in found:
                    raise UsageError(
                        f"{self.path} has two files for the {part} part, {found[part].name} and "
                        f"{path.name}. Join them, or move one away."
                    )
                found[part] = path
        if not found and len(every) == 1:
            return {"train": every[0]}
        if "train" not in found and not (found and self._trained):
            raise UsageError(f"{self.path} has no train file. --data.path must be {layout}.")
        return found

    def missing(self, part: str) -> UsageError:
        return UsageError(f"{self.path} has no {part} part. Give a --data.path that has one.")


def name_words(path: Path) -> list[str]:
    return re.findall(r"[^\W_]+", path.name.lower())


def part_of(path: Path) -> str | None:
    """Such as `val` for `ptb.valid.txt`."""
    return next((PARTS[word] for word in reversed(name_words(path)) if word in PARTS), None)
