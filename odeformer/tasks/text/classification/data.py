"""Texts with a label each, from a table."""

import itertools
import statistics
import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, partial
from operator import getitem
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.files.labels import KINDS, refuse_twins, spellings, tags, warn_unless_classes
from odeformer.files.mapped import SharedArray, SharedRows
from odeformer.files.report import listed
from odeformer.files.rows import TableOptions
from odeformer.settings import keywords_of
from odeformer.tasks.common.data import Examples, class_numbers, existing
from odeformer.tasks.common.listed import ListedData
from odeformer.tasks.common.spec import InputSpec
from odeformer.tasks.text.classification.table import read_labelled, wanted_columns
from odeformer.tasks.text.data import TextData
from odeformer.tasks.text.model import padded
from odeformer.tasks.text.tokens.tokenizer import visible_start

_TABLES = "a table, or a folder with tables named train, valid and test"
_PICK = "If those are not the labels, pick others with --data.label_column and --data.text_column."

Example = tuple[str, Any]  # a text, and its class, its number or a tuple of its tags


class LabelledText(TextData, ListedData):
    """A CSV, TSV, JSON Lines, Parquet or .xlsx file, or a folder with train, valid and test files.

    Without a valid file, about a tenth is held out, chosen by each row's text.

    Args:
        path: The file or folder.
        text_column: Its name, or its number from 1. Needed only where it is not plain.
        label_column: Likewise.
        tokenizer: bpe (the default), char, or a tokenizer's file or Hub name.
        vocab_size: The most tokens that bpe learns.
        context: A text is cut to this many tokens; by default 256, or those of --init.
        batch_size: Texts in a batch, on each device.
        labels: classes, numbers, or tags: any number in a cell, joined by commas, ; or |.
        case_sensitive: Whether C and c are two labels. Needed only where both are common.
        workers: Processes that prepare batches ahead. They change no result.
    """

    @keywords_of(TableOptions)
    def __init__(
        self,
        path: str | None = None,
        text_column: int | str | None = None,
        label_column: int | str | None = None,
        tokenizer: str | None = None,
        vocab_size: int = 8000,
        context: int | None = None,
        batch_size: int = 32,
        *,
        labels: str = "classes",
        case_sensitive: bool | None = None,
        workers: int = 0,
        **table: Any,
    ) -> None:
        self.options = TableOptions(**table)
        found, encoding = existing(path, _TABLES), self.options.encoding
        super().__init__(found, batch_size, tokenizer, vocab_size, context, encoding, workers)
        checks.one_of("labels", labels, KINDS)
        self.columns = {"text": text_column, "label": label_column}
        self.labels, self.case_sensitive = labels, case_sensitive

    def follow(self, spec: InputSpec, *, trained: bool = True) -> None:
        super().follow(spec, trained=trained)
        if trained or spec.classes is not None:
            if self.labels not in ("classes", spec.labels):
                raise UsageError(f"The model predicts {spec.labels}. Leave --data.labels out.")
            self.labels = spec.labels

    def texts(self, kind: str) -> list[str]:
        return [visible_start(text, self.context) for text, _ in self.examples("train")]

    def class_of(self, example: Example) -> str | None:
        return example[1] if self.labels == "classes" else None

    @property
    def spec(self) -> InputSpec:
        spec = replace(super().spec, classes=self.class_names(), labels=self.labels)
        if self.labels != "numbers" or self.given.classes is not None:
            return spec
        values = [value for _, value in self.examples("train")]
        scale = statistics.pstdev(values) or 1.0
        return replace(spec, label_mean=statistics.fmean(values), label_scale=scale)

    def class_names(self) -> list[str]:
        """Those of the model's outputs."""
        return self.given.classes or self._own_names

    def class_counts(self, part: str) -> dict[str, int] | None:
        if self.labels == "numbers":
            return None
        counts = Counter(self._names_in(self.examples(part)))
        return {name: counts[name] for name in self.class_names()}

    def read(self, part: str) -> Examples:
        names = self.class_names()
        texts, labels = zip(*self.examples(part), strict=True)
        source = f"the {part} part of {self.path}"
        if self.labels == "tags":
            tag_numbers = SharedRows(self._tag_numbers(labels, source))
            targets = partial(_tag_marks, tag_numbers, len(names))
        elif self.labels == "numbers":
            targets = partial(getitem, SharedArray(np.array(labels, np.float32)))
        else:
            numbers = class_numbers(labels, names, f"The {part} part of {self.path}")
            targets = partial(getitem, SharedArray(numbers))
        rows = self.text_ids(texts, source)
        batch = partial(_batch, SharedRows(rows), targets)
        return Examples(len(rows), batch, [len(row) for row in rows])

    def find(self) -> dict[str, list[Example]]:
        files, classes = self.files(_TABLES, shards=True), set(self.given.classes or ())
        parts: dict[str, list[Example]] = {}
        for part in sorted(files, key=lambda part: part != "train"):
            for path in files[part]:
                wanted = wanted_columns(self.columns, self.labels, self.run_columns, classes)
                pairs = read_labelled(path, self.options, wanted, self.labels, self.report)
                parts.setdefault(part, []).extend(pairs)
                if self.labels != "numbers":
                    classes.update(label for _, label in pairs)
        if self.labels == "numbers":
            return _relabelled(parts, float)
        if self.labels == "tags":
            parts = _relabelled(parts, tags)
        counts = Counter(self._names_in(itertools.chain(*parts.values())))
        known = self.given.classes or ()
        for examples in parts.values() if self.case_sensitive is None else ():
            refuse_twins(Counter(self._names_in(examples)), known, self.path)
        usual = spellings(counts, known, self.path, bool(self.case_sensitive))
        if self.labels == "tags":
            return _relabelled(parts, lambda names: tuple(sorted({usual[n] for n in names})))
        return _relabelled(parts, usual.get)

    def _names_in(self, examples: Iterable[Example]) -> list[str]:
        if self.labels == "tags":
            return [name for _, names in examples for name in names]
        return [name for _, name in examples]

    @cached_property
    def _own_names(self) -> list[str]:
        examples = self.found.get("train") or self.examples("train")  # which says what is missing
        if self.labels == "numbers":
            if len({value for _, value in examples}) == 1:
                raise UsageError(f"Every label of {self.path} is {examples[0][1]:g}. {_PICK}")
            return [self.report.columns.get("label") or "value"]
        counts = Counter(self._names_in(examples))
        if self.labels == "tags":
            if not counts:
                raise UsageError(f"No row of {self.path} has a tag. {_PICK}")
            # A tag that only held-out rows have gets an output too, so that missing it counts.
            return sorted(set(self._names_in(itertools.chain(*self.found.values()))))
        names = sorted(counts)
        warn_unless_classes(names, self.path)
        none_to_hold_out = self.holds_out and len(names) == len(examples)
        if len(names) < 2 or none_to_hold_out or len(names) > max(20, len(examples) / 2):
            raise UsageError(
                f"{self.path} has {len(names):,} label(s) in {len(examples):,} rows: "
                f"{listed(names)}. Training needs at least two classes, with several texts of "
                f"each. {_PICK} If they are numbers or sets of tags, say so with --data.labels."
            )
        if single := [name for name in names if counts[name] == 1]:
            warnings.warn(
                f"{len(single):,} class(es) have just one example to train on: {listed(single)}. "
                "Check them for a slip of the pen, or a row that is no example.",
                stacklevel=2,
            )
        return names

    def _tag_numbers(self, labels: tuple[tuple[str, ...], ...], source: str) -> list[list[int]]:
        number = {name: n for n, name in enumerate(self.class_names())}
        unknown = sorted({name for names in labels for name in names} - set(number))
        if unknown and not self.is_runs_own:
            raise UsageError(
                f"The model has no output for {len(unknown)} tag(s) of {source}: "
                f"{listed(unknown)}. Rename or remove them, or train with them."
            )
        return [[number[name] for name in names if name in number] for names in labels]


def _relabelled(parts: dict[str, list[Example]], change: Any) -> dict[str, list[Example]]:
    return {part: [(text, change(label)) for text, label in parts[part]] for part in parts}


def _tag_marks(numbers: SharedRows, count: int, indices: list[int]) -> np.ndarray:
    marks = np.zeros((len(indices), count), np.float32)
    for row, held in enumerate(numbers.take(indices)):
        marks[row, held] = 1
    return marks


def _batch(rows: SharedRows, targets: Any, indices: list[int]) -> tuple[Tensor, Tensor]:
    return padded(rows.take(indices)), torch.from_numpy(targets(indices))
