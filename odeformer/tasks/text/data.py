"""What the text data modules share: their files, their tokenizer and their context."""

import copy
import inspect
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.files.naming import part_files
from odeformer.tasks.common.data import Data
from odeformer.tasks.common.spec import InputSpec
from odeformer.tasks.text.model import sentence_ids
from odeformer.tasks.text.tokens.tokenizer import Tokenizer
from odeformer.transformer.hub import locate
from odeformer.transformer.saving import TOKENIZER

_CONVERTED_CONTEXT = 1024  # by default: a batch of all that today's models can see fills any memory
_UNKNOWN_SHARE = 0.05  # of the tokens, up to which a converted model reads as its original does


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
        workers: int = 0,
    ) -> None:
        super().__init__(batch_size, workers)
        checks.whole("vocab_size", vocab_size)
        if context is not None:
            checks.whole("context", context, 2)
        self.path, self.vocab_size, self.encoding = path, vocab_size, encoding
        self._tokenizer_name, self._context = tokenizer, context

    def texts(self, kind: str) -> Iterable[str]:
        """What a tokenizer of that kind learns from."""
        raise NotImplementedError

    def train_tokenizer(self, kind: str) -> Tokenizer:
        if kind == "char":
            return Tokenizer.characters(self.texts(kind))
        return Tokenizer.bpe(self.texts(kind), self.vocab_size)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.given.tokenizer or self._chosen_tokenizer

    @cached_property
    def _chosen_tokenizer(self) -> Tokenizer:
        name = self._tokenizer_name or self.default_tokenizer
        if name.lower() in ("char", "bpe"):
            return self.train_tokenizer(name.lower())
        path = Path(name).expanduser()
        if path.is_file() or path.suffix == ".json":
            return Tokenizer.stored(path)
        try:
            return Tokenizer.stored(locate(name, [TOKENIZER], None) / TOKENIZER)
        except FileNotFoundError as error:
            raise UsageError(
                f"The tokenizer {name!r} is not char, bpe or a file. {error}"
            ) from None

    @property
    def context(self) -> int:
        usual = self.given.context or self.default_context
        if conventions := self.given.tokenizer and self.given.tokenizer.conventions:
            usual = min(usual, conventions.longest or usual, _CONVERTED_CONTEXT)
        return self._context or usual

    @property
    def spec(self) -> InputSpec:
        given, tokenizer, context = self.given, self.tokenizer, self.context
        conventions = tokenizer.conventions
        if conventions and conventions.longest and conventions.longest < context:
            tokenizer = copy.copy(tokenizer)  # in use, it must read as much as it did in training
            tokenizer.conventions = replace(conventions, longest=context)
        if given.keeps_context:
            context = given.window or max(context, given.context or 0)
        vocab_size = given.vocab_size or tokenizer.vocab_size
        return replace(given, tokenizer=tokenizer, vocab_size=vocab_size, context=context)

    def require_known(self, texts: Iterable[str], source: str) -> None:
        """An unknown token is easy to predict, and hides what a text says."""
        if not self.is_runs_own:
            allowed = _UNKNOWN_SHARE if self.tokenizer.conventions else 0
            self.tokenizer.require_known(texts, source, allowed)

    def text_ids(self, texts: Sequence[str], source: str, ended: bool = False) -> list[list[int]]:
        self.require_known(texts, source)
        return sentence_ids(self.tokenizer, texts, self.context, source, ended=ended).rows

    def describe(self) -> dict[str, Any]:
        sizes = super().describe()
        if not self.serves_trained:
            self._check_vocab_size()
        return sizes

    def check_spec(self, spec: InputSpec, trained: bool) -> None:
        if spec.vocab_size is None:
            raise UsageError(f"{type(self).__name__} cannot feed a picture model. Change --data.")
        if spec.tokenizer is None:
            raise UsageError("The model was trained on ids and has no tokenizer to read text with.")
        if self._tokenizer_name and not trained and not self._names(spec.tokenizer):
            raise UsageError(
                f"The earlier model brings its own tokenizer, which is not {self._tokenizer_name}. "
                "Leave --data.tokenizer out."
            )

    def _names(self, tokenizer: Tokenizer) -> bool:
        """Whether --data.tokenizer means that one."""
        if (name := str(self._tokenizer_name).lower()) in ("char", "bpe"):
            return name == tokenizer.kind
        return self._chosen_tokenizer.to_json() == tokenizer.to_json()

    def _check_vocab_size(self) -> None:
        holds = self.tokenizer.kind == "bpe" and self.tokenizer.vocab_size <= self.vocab_size
        declared = inspect.signature(type(self)).parameters.get("vocab_size")
        if declared and self.vocab_size != declared.default and not holds:
            raise UsageError(
                "--data.vocab_size limits only a new --data.tokenizer bpe. Leave it out, or give "
                "that without --init."
            )

    def files(self, layout: str, *, shards: bool = False) -> dict[str, list[Path]]:
        """Those of each part. A lone file is `train`, whatever its name."""
        if not self.path.is_dir():
            return {"train": [self.path]}
        found = part_files(self.path, self.report, shards=shards, candidate=self.may_name_a_part)
        if "train" not in found and not (found and self.serves_trained):
            raise UsageError(
                f"{self.path} has no train file. --data.path must be {layout}. To use several "
                "files, join them into one."
            )
        return found
