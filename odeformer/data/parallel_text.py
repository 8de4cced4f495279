"""Sentences and their translations, in files that match line by line."""

import warnings
from functools import cached_property
from pathlib import Path

import numpy as np
from torch import Tensor

from odeformer.data.base import PARTS, Examples, existing, hold_out, listed
from odeformer.data.text import TextData, name_words, part_of
from odeformer.errors import UsageError
from odeformer.inputs.images import entries
from odeformer.inputs.text import read_lines
from odeformer.models.text import padded, sentence_ids

_LAYOUT = "a folder with a file for each language, such as train.en and train.de"
_SOURCES = ("src", "source", "en")  # in the order that they are taken for the source
_MOST_HELD_OUT = 1000  # each validation translates them all


class ParallelText(TextData):
    """A folder with files such as train.en, train.de, valid.en, valid.de, test.en and test.de.

    Without valid files, a fixed tenth of the pairs is held out, 1,000 at most. A batch is the
    source ids, the target ids, in both of which -1 is padding, and the targets as text.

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
    """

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
    ) -> None:
        found = existing(path, _LAYOUT)
        super().__init__(found, batch_size, tokenizer, vocab_size, context, encoding)
        self.source, self.target = (name and name.lower().lstrip(".") for name in (source, target))

    @property
    def has_test(self) -> bool:
        return "test" in self._pairs

    def texts(self, kind: str) -> list[str]:
        return [text for pair in self._pairs["train"] for text in pair]

    def read(self, part: str) -> Examples:
        if not self._pairs.get(part):
            raise self.missing(part)
        pairs = self._pairs[part]
        if part != "train":  # a search runs until its longest sentence ends
            pairs = sorted(pairs, key=lambda pair: len(pair[0]))
        texts = [text for pair in pairs for text in pair]
        rows = sentence_ids(self.tokenizer, texts, self.context, f"the {part} part of {self.path}")

        def batch(indices: list[int]) -> tuple[Tensor, Tensor, list[str]]:
            source, target = (padded([rows[2 * n + side] for n in indices]) for side in (0, 1))
            return source, target, [pairs[n][1] for n in indices]

        lengths = [len(rows[2 * n]) + len(rows[2 * n + 1]) for n in range(len(pairs))]
        return Examples(len(pairs), batch, lengths)

    @cached_property
    def _pairs(self) -> dict[str, list[tuple[str, str]]]:
        files = self._files()
        languages = self._languages(sorted(files.get("train") or next(iter(files.values()))))
        parts = {}
        for part, found in files.items():
            if lacking := [name for name in languages if name not in found]:
                raise UsageError(
                    f"{self.path} has no {part} file for {lacking[0]!r}, only for "
                    f"{listed(sorted(found))}. Add it, or check --data.source and --data.target."
                )
            parts[part] = self._aligned(*[found[name] for name in languages])
        if "train" in parts and "val" not in parts:
            every = parts["train"]
            held = hold_out(np.zeros(len(every)), min(0.1, _MOST_HELD_OUT / len(every)))
            parts["train"] = [every[n] for n in np.flatnonzero(~held)]
            parts["val"] = [every[n] for n in np.flatnonzero(held)]
        return parts

    def _files(self) -> dict[str, dict[str, Path]]:
        """By part, then by language."""
        if not self.path.is_dir():
            raise UsageError(f"{self.path} is a file. --data.path must be {_LAYOUT}.")
        every = [path for path in entries(self.path) if path.is_file()]
        every = [path for path in every if name_words(path)[:1] not in (["readme"], ["license"])]
        if any(part_of(path) == "train" for path in every) or (
            self.serves_trained and all(map(part_of, every))
        ):
            every = [path for path in every if part_of(path)]
        files: dict[str, dict[str, Path]] = {}
        for path in every:
            words = [word for word in name_words(path) if word != "txt" and word not in PARTS]
            found = files.setdefault(part_of(path) or "train", {})
            if words and found.setdefault(words[-1], path) != path:
                raise UsageError(
                    f"{self.path} has two files for one part and language, "
                    f"{found[words[-1]].name} and {path.name}. Join them, or move one away."
                )
        if not files or ("train" not in files and not self.serves_trained):
            raise UsageError(f"{self.path} has no train files. --data.path must be {_LAYOUT}.")
        return files

    def _languages(self, found: list[str]) -> tuple[str, str]:
        source, target = self.source, self.target
        if len(found) == 2 and not source and not target:
            source = next((name for name in _SOURCES if name in found), None)
            if source == "en" and not self.serves_trained:
                warnings.warn(
                    "Translating from en. For the other direction, give --data.target en.",
                    stacklevel=2,
                )
        if len(found) == 2 and bool(source) != bool(target) and (source or target) in found:
            (other,) = set(found) - {source, target}
            source, target = source or other, target or other
        if not source or not target or source == target:
            raise UsageError(
                f"{self.path} has files for the language(s) {listed(found)}. Pick two of them "
                f"with --data.source and --data.target. --data.path must be {_LAYOUT}."
            )
        return source, target

    def _aligned(self, source: Path, target: Path) -> list[tuple[str, str]]:
        sources, targets = read_lines(source, self.encoding), read_lines(target, self.encoding)
        if len(sources) != len(targets):
            raise UsageError(
                f"{source} has {len(sources)} lines, but {target} has {len(targets)}. Each line of "
                "one must be the translation of the same line of the other."
            )
        pairs = list(zip(sources, targets, strict=True))
        if halves := [n for n, pair in enumerate(pairs, 1) if any(pair) and not all(pair)]:
            warnings.warn(
                f"Left out {len(halves)} line(s) that only one of {source} and {target} fills, "
                f"such as line {halves[0]}.",
                stacklevel=2,
            )
        if not any(map(all, pairs)):
            raise UsageError(f"{source} and {target} hold no pair of sentences.")
        return [pair for pair in pairs if all(pair)]
