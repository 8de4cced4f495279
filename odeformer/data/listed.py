"""Data that is a list of examples, and which of them count as held out."""

import hashlib
import warnings
from collections.abc import Hashable
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from odeformer.data.base import Data, Seen, scored_from
from odeformer.data.splitting import by_content, by_position, marks_of
from odeformer.errors import UsageError


class ListedData(Data):
    """A subclass finds its examples, each a pair of an input and its target."""

    path: Path
    can_change = True
    most_held_out: ClassVar[int | None] = None

    def find(self) -> dict[str, list[Any]]:
        """The examples of each part that has files. A lone file is `train`."""
        raise NotImplementedError

    def content(self, example: Any) -> str | bytes:
        """What decides its part: the input alone, since a corrected target must not move it."""
        return example[0]

    def class_of(self, example: Any) -> Hashable:
        """Each class is kept in both parts."""
        return None

    @cached_property
    def found(self) -> dict[str, list[Any]]:
        return self.find()

    @property
    def has_test(self) -> bool:
        return "test" in self.found

    @property
    def holds_out(self) -> bool:
        return "train" in self.found and "val" not in self.found

    def examples(self, part: str) -> list[Any]:
        if part not in self._chosen:
            self._chosen[part] = self._choose(part)
        source, chosen = self._chosen[part]
        return list(compress(self.found[source], chosen))

    def seen(self) -> Seen:
        return {part: self._marks_in(part) for part in ("train", "val", "test") if self._has(part)}

    def digest(self, part: str) -> str:
        targets = "\0".join(str(example[1]) for example in self.examples(part))
        marks = self._marks_in(part).tobytes()
        return hashlib.sha256(marks + targets.encode(errors="surrogatepass")).hexdigest()[:32]

    def validated_share(self, part: str) -> float:
        if self.run_saw is None:
            return super().validated_share(part)
        return float(np.isin(self._marks_in(part), self.run_saw.get("val", [])).mean())

    def _has(self, part: str) -> bool:
        return part in self.found or (part == "val" and self.holds_out)

    def _marks_in(self, part: str) -> np.ndarray:
        self.examples(part)
        source, chosen = self._chosen[part]
        return self._marks[source][chosen]

    def _choose(self, part: str) -> tuple[str, np.ndarray]:
        """The part of `found` that its examples come from, and which those are."""
        if self.run_saw is not None and part != "train":
            return self._unseen(scored_from(part, self.found), self.run_saw)
        if part != "test" and self.holds_out:
            source, chosen = "train", self._held == (part == "val")
        else:
            source, chosen = part, np.ones(len(self.found.get(part, ())), bool)
        if not chosen.any():
            raise UsageError(
                f"{self.path} has no examples for the {part} part. Give a --data.path that has "
                "some, with at least two of each class."
            )
        if part != "train" and "train" in self.found:
            self._warn_of_copies(part, self._marks[source][chosen], self._marks_in("train"))
        return source, chosen

    def _unseen(self, source: str, saw: Seen) -> tuple[str, np.ndarray]:
        marks, none = self._marks[source], np.empty(0, np.uint64)
        train, val, test = (saw.get(part, none) for part in ("train", "val", "test"))
        fresh = ~np.isin(marks, train)
        # The run's own held-out parts stay as they were, or their scores would not compare.
        if _same(marks, val) or _same(marks, test):
            chosen = np.ones(len(marks), bool)
        elif _same(marks, np.concatenate([train, val])):
            chosen = self._held if source == "train" and _same(marks[self._held], val) else fresh
        else:
            chosen = fresh
            if fresh.any() and not fresh.all():
                self.report.leave_out(
                    int((~fresh).sum()),
                    f"example(s) of {self.path} that the run trained on. The other "
                    f"{fresh.sum():,} are scored.",
                )
        if not chosen.any():
            raise UsageError(
                f"The run trained on all {len(marks):,} examples of {self.path}, so none can be "
                "scored as held out. Give other data, or see its answers with odeformer predict."
            )
        self._warn_of_copies("scored", marks[chosen], train)
        return source, chosen

    def _warn_of_copies(self, part: str, marks: np.ndarray, train: np.ndarray) -> None:
        if copies := int(np.isin(marks, train).sum()):
            warnings.warn(
                f"{copies:,} of the {len(marks):,} {part} examples of {self.path} are also "
                "training examples, which flatters the score.",
                stacklevel=2,
            )

    @cached_property
    def _chosen(self) -> dict[str, tuple[str, np.ndarray]]:
        return {}

    @cached_property
    def _marks(self) -> dict[str, np.ndarray]:
        return {part: marks_of(map(self.content, found)) for part, found in self.found.items()}

    @cached_property
    def _held(self) -> np.ndarray:
        classes, most = list(map(self.class_of, self.found["train"])), self.most_held_out
        if self.split == "content":
            held = by_content(self._marks["train"], classes, most)
            if held.any():  # or else each class is copies of one example
                return held
        return by_position(classes, min(0.1, most / len(classes)) if most else 0.1)


def _same(marks: np.ndarray, others: np.ndarray) -> bool:
    return np.array_equal(np.sort(marks), np.sort(others))
