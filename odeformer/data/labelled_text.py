"""Texts with a label each, from a table."""

import warnings
from collections import Counter
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from odeformer.data.base import Examples, class_numbers, existing, hold_out, listed
from odeformer.data.text import TextData
from odeformer.errors import UsageError
from odeformer.inputs.labelled import read_labelled
from odeformer.inputs.spec import InputSpec
from odeformer.models.text import padded, sentence_ids

_LAYOUT = "a CSV, TSV or JSON Lines file, or a folder with such files named train, valid and test"


class LabelledText(TextData):
    """A CSV, TSV or JSON Lines file, or a folder with train, valid and test files.

    Without a valid file, a fixed tenth of each class is held out.

    Args:
        path: The file or folder.
        text_column: Its name, or its number from 1. Needed only where it is not plain.
        label_column: Likewise.
        tokenizer: bpe (the default), char, or a tokenizer's file or Hub name.
        vocab_size: The most tokens that bpe learns.
        context: A text is cut to this many tokens; by default 256, or those of --init.
        batch_size: Texts in a batch, on each device.
        encoding: Of the files.
    """

    def __init__(
        self,
        path: str | None = None,
        text_column: int | str | None = None,
        label_column: int | str | None = None,
        tokenizer: str | None = None,
        vocab_size: int = 8000,
        context: int | None = None,
        batch_size: int = 32,
        encoding: str = "utf-8",
    ) -> None:
        found = existing(path, _LAYOUT)
        super().__init__(found, batch_size, tokenizer, vocab_size, context, encoding)
        self.text_column, self.label_column = text_column, label_column

    @property
    def has_test(self) -> bool:
        return "test" in self._rows

    def texts(self, kind: str) -> list[str]:
        return [text for text, _ in self._rows["train"]]

    @property
    def spec(self) -> InputSpec:
        classes = self.class_names()
        return replace(super().spec, classes=classes)

    def class_names(self) -> list[str]:
        if self.given.classes is not None:
            return self.given.classes
        labels = [label for _, label in self._rows["train"]]
        names = sorted(set(labels))
        if len(names) < 2 or not self._rows["val"] or len(names) > max(20, len(labels) / 2):
            raise UsageError(
                f"{self.path} has {len(names)} label(s) in {len(labels)} training rows: "
                f"{listed([name[:30] for name in names])}. Training needs at least two "
                "classes, with several texts of each. If those are not the labels, pick the "
                "columns with --data.label_column and --data.text_column."
            )
        return names

    def read(self, part: str) -> Examples:
        if not self._rows.get(part):
            raise self.missing(part)
        texts, names = zip(*self._rows[part], strict=True)
        source = f"the {part} part of {self.path}"
        labels = torch.from_numpy(class_numbers(names, self.class_names(), f"T{source[1:]}"))
        rows = sentence_ids(self.tokenizer, texts, self.context, source)

        def batch(indices: list[int]) -> tuple[Tensor, Tensor]:
            return padded([rows[n] for n in indices]), labels[indices]

        return Examples(len(rows), batch, [len(row) for row in rows])

    @cached_property
    def _rows(self) -> dict[str, list[tuple[str, str]]]:
        parts = {
            part: read_labelled(path, self.encoding, self.text_column, self.label_column)
            for part, path in self.files(_LAYOUT).items()
        }
        usual = self._spellings(Counter(label for rows in parts.values() for _, label in rows))
        parts = {part: [(text, usual[name]) for text, name in parts[part]] for part in parts}
        if "train" in parts and "val" not in parts:
            every = parts["train"]
            held = hold_out(np.array([label.casefold() for _, label in every]))
            parts["train"] = [every[n] for n in np.flatnonzero(~held)]
            parts["val"] = [every[n] for n in np.flatnonzero(held)]
        return parts

    def _spellings(self, counts: Counter[str]) -> dict[str, str]:
        """Labels that differ only in letter case are one class, under its commonest spelling."""
        usual: dict[str, str] = {}
        for label in [*(self.given.classes or ()), *[label for label, _ in counts.most_common()]]:
            usual.setdefault(label.casefold(), label)
        if others := [label for label in counts if usual[label.casefold()] != label]:
            warnings.warn(
                f"Read the label(s) {listed(others)} of {self.path} as "
                f"{listed([usual[label.casefold()] for label in others])}.",
                stacklevel=2,
            )
        return {label: usual[label.casefold()] for label in counts}
