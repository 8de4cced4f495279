"""Sentences and their translations, in files that match line by line."""

import re
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from odeformer.errors import UsageError
from odeformer.files.mapped import SharedRows
from odeformer.files.naming import (
    by_part,
    data_files,
    name_words,
    only_a_part,
    part_word,
    report_unused,
)
from odeformer.files.report import listed
from odeformer.files.text import read_lines
from odeformer.tasks.common.data import Examples, existing
from odeformer.tasks.common.listed import ListedData
from odeformer.tasks.text.data import TextData
from odeformer.tasks.text.model import padded
from odeformer.tasks.text.tokens.tokenizer import visible_start
from odeformer.tasks.text.translation.model import SPARE_TOKENS

_FOLDER = "a folder with a file for each language, such as train.en and train.de"
_SOURCES = ("src", "source", "en")  # in the order that they are taken for the source
# A language with its script or region: after a dot in any letter case, elsewhere as in en-US.
_REGIONAL = re.compile(
    r"(?i:(?<=\.)[a-z]{2,3}(?:[-_][a-z]{4})?[-_](?:[a-z]{2}|[a-z]{4}|\d{3}))$"
    r"|(?<![^\W_])[a-z]{2,3}[-_](?:[A-Z]{2}|[A-Z][a-z]{3})$"
)


class ParallelText(TextData, ListedData):
    """A folder with files such as train.en, train.de, valid.en, valid.de, test.en and test.de.

    Without valid files, about a tenth of the pairs is held out, 1,000 at most, chosen by their
    source. A batch is the source ids, the target ids, in both of which -1 is padding, and the
    targets as text.

    Args:
        path: The folder.
        source: The language to translate from, as the files' names have it. By default src,
            source or en.
        target: The language to translate into. By default the other one.
        tokenizer: bpe (the default), char, or a tokenizer's file or Hub name. It serves both.
        vocab_size: The most tokens that bpe learns.
        context: A sentence is cut to this many tokens; by default 256, or those of --init.
        batch_size: Pairs in a batch, on each device.
        encoding: Of the files.
        workers: Processes that prepare batches ahead. They change no result.
    """

    unit = "pairs"
    most_held_out = 1000  # each validation translates them all

    def __init__(
        self,
        path: str | None = None,
        source: str | None = None,
        target: str | None = None,
        tokenizer: str | None = None,
        vocab_size: int = 6000,
        context: int | None = None,
        batch_size: int = 64,
        encoding: str = "utf-8",
        workers: int = 0,
    ) -> None:
        found = existing(path, _FOLDER)
        super().__init__(found, batch_size, tokenizer, vocab_size, context, encoding, workers)
        self.source = source and "-".join(name_words(source))
        self.target = target and "-".join(name_words(target))

    def texts(self, kind: str) -> list[str]:
        pairs = self.examples("train")
        return [visible_start(text, self.context) for pair in pairs for text in pair]

    def describe(self) -> dict[str, Any]:
        sizes = super().describe()
        return sizes if self.serves_trained else sizes | {"length_ratio": self._length_ratio}

    def read(self, part: str) -> Examples:
        pairs = self.examples(part)
        if part != "train":  # a search runs until its longest sentence ends
            pairs = sorted(pairs, key=lambda pair: len(pair[0]))
        texts = [text for pair in pairs for text in pair]
        source = f"the {part} part of {self.path}"
        rows = self.text_ids(texts, source, ended=True)
        if part == "train":
            sides = zip(rows[::2], rows[1::2], strict=True)
            needed = max((len(target) - SPARE_TOKENS) / len(source) for source, target in sides)
            self._length_ratio = max(2.0, needed)
        lengths = [len(rows[2 * n]) + len(rows[2 * n + 1]) for n in range(len(pairs))]
        references = SharedRows([text.encode() for text in texts[1::2]], np.uint8)
        batch = partial(_batch, SharedRows(rows[::2]), SharedRows(rows[1::2]), references)
        return Examples(len(pairs), batch, lengths)

    def find(self) -> dict[str, list[tuple[str, str]]]:
        files = self._files()
        languages = self._languages(sorted(files.get("train") or next(iter(files.values()))))
        parts, used = {}, []
        for part, found in files.items():
            names = [_meant(name, list(found)) for name in languages]
            if None in names:
                raise UsageError(
                    f"{self.path} has no {part} file for {languages[names.index(None)]!r}, only "
                    f"for {listed(sorted(found))}. Add it, or check --data.source and "
                    "--data.target."
                )
            source, target = (found[str(name)] for name in names)
            if source == target:
                raise UsageError(f"--data.source and --data.target both mean {source}.")
            parts[part] = self._aligned(source, target)
            used += [source, target]
        advice = f"Only train, valid and test files for {' and '.join(languages)} are read."
        report_unused(self.path, used, self.report, advice)
        return parts

    def _files(self) -> dict[str, dict[str, Path]]:
        """By part, then by language."""
        if not self.path.is_dir():
            raise UsageError(f"{self.path} is a file. --data.path must be {_FOLDER}.")
        every = data_files(self.path)
        parts = by_part(filter(self.may_name_a_part, every))
        named = [path for paths in parts.values() for path in paths]
        if "train" not in parts and (rest := [path for path in every if path not in named]):
            parts["train"] = rest
        files: dict[str, dict[str, Path]] = {}
        for part, paths in parts.items():
            found = files.setdefault(part, {})
            for path in paths:
                if (language := _language(path)) and found.setdefault(language, path) != path:
                    raise UsageError(
                        f"{self.path} has two files for one part and language, "
                        f"{found[language].name} and {path.name}. Join them, or move one away."
                    )
        if not files or ("train" not in files and not self.serves_trained):
            raise UsageError(f"{self.path} has no train files. --data.path must be {_FOLDER}.")
        return files

    def _languages(self, found: list[str]) -> tuple[str, str]:
        """The source and the target. Of two languages, one need not be named."""
        source = self.source and (_meant(self.source, found) or self.source)
        target = self.target and (_meant(self.target, found) or self.target)
        if len(found) == 2:
            if not source and not target:
                source = self._usual_source(found)
            other = dict(zip(found, reversed(found), strict=True))
            source = source or other.get(target or "")
            target = target or other.get(source or "")
        if not source or not target or source == target:
            raise UsageError(
                f"{self.path} has files for the language(s) {listed(found)}. Pick two of them "
                f"with --data.source and --data.target. --data.path must be {_FOLDER}."
            )
        return source, target

    def _usual_source(self, found: list[str]) -> str | None:
        source = next(filter(None, (_meant(name, found) for name in _SOURCES)), None)
        if source not in (None, "src", "source") and not self.serves_trained:
            warnings.warn(
                f"Translating from {source}. For the other direction, give --data.target {source}.",
                stacklevel=2,
            )
        return source

    def _aligned(self, source: Path, target: Path) -> list[tuple[str, str]]:
        sources, targets = read_lines(source, self.encoding), read_lines(target, self.encoding)
        if len(sources) != len(targets):
            raise UsageError(
                f"{source} has {len(sources)} lines, but {target} has {len(targets)}. Each line of "
                "one must be the translation of the same line of the other."
            )
        pairs = list(zip(map(str.strip, sources), map(str.strip, targets), strict=True))
        if halves := [n for n, pair in enumerate(pairs, 1) if any(pair) and not all(pair)]:
            self.report.leave_out(
                len(halves),
                f"line(s) that only one of {source} and {target} fills, such as line {halves[0]}.",
            )
        if not any(map(all, pairs)):
            raise UsageError(f"{source} and {target} hold no pair of sentences.")
        return [pair for pair in pairs if all(pair)]


def _language(path: Path) -> str | None:
    """Such as `de` for `train.de.txt`, and `en-us` for `train.en-US`."""
    pieces = [piece for piece in path.name.split(".") if piece.lower() != "txt"]
    if len(pieces) > 1 and only_a_part(pieces[-1]):  # as in en-US.train
        pieces.pop()
    name = ".".join(pieces)
    words = [word for word in name_words(name) if not part_word(word)]
    if found := _REGIONAL.search(name):
        regional = name_words(found[0])
        if words[-len(regional) :] == regional:
            return "-".join(regional)
    return words[-1] if words else None


def _meant(name: str, found: list[str]) -> str | None:
    """`en` and `us` both mean `en-us`, unless another language could be meant."""
    if name in found:
        return name
    for end in (-1, 0):
        if len(fitting := [other for other in found if other.split("-")[end] == name]) == 1:
            return fitting[0]
    return None


def _batch(
    sources: SharedRows, targets: SharedRows, references: SharedRows, indices: list[int]
) -> tuple[Tensor, Tensor, list[str]]:
    texts = [bytes(row).decode() for row in references.take(indices)]
    return padded(sources.take(indices)), padded(targets.take(indices)), texts
