"""Data that is a list of examples, and which of them count as held out."""

import hashlib
import warnings
from collections.abc import Hashable
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from odeformer import migrations
from odeformer.data.base import Data, Seen, scored_from
from odeformer.data.splitting import by_content, by_position, marks_of
from odeformer.errors import UsageError

_NO_MARKS = np.empty(0, np.uint64)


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

    def is_within(self, saw: Seen) -> bool:
        known = np.concatenate([*saw.values(), self._inherited])
        return all(np.isin(marks, known).all() for marks in self._marks.values())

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
            source = scored_from(part, self.found)
            return source, self._without_inherited(source, self._unseen(source, self.run_saw))
        if part != "test" and self.holds_out:
            source, chosen = "train", self._held == (part == "val")
        else:
            source, chosen = part, np.ones(len(self.found.get(part, ())), bool)
        if not chosen.any():
            raise UsageError(
                f"{self.path} has no examples for the {part} part. Give a --data.path that has "
                "some, with at least two of each class."
            )
        if (recorded := self._recorded(source, part, chosen)) is not None:
            return source, recorded
        if part == "train":
            return source, self._without_held_out(chosen)
        return source, self._without_inherited(source, chosen)

    def _recorded(self, source: str, part: str, chosen: np.ndarray) -> np.ndarray | None:
        """A resumed run keeps its parts, by whatever rule they came, if no example is new to it."""
        saw, marks = self.resumed_saw or {}, self._marks[source]
        if part not in saw or not self.is_within(saw):
            return None
        return chosen if _same(marks[chosen], saw[part]) else np.isin(marks, saw[part])

    def _without_held_out(self, chosen: np.ndarray) -> np.ndarray:
        held_out = [marks for part, marks in self._marks.items() if part != "train"]
        shared = chosen & np.isin(self._marks["train"], np.concatenate([_NO_MARKS, *held_out]))
        if shared.sum() == chosen.sum():
            raise UsageError(
                f"Every training example of {self.path} is also in a held-out part. Give those "
                "parts other examples, or leave them out."
            )
        if shared.any():
            what = f"training example(s) of {self.path} that are also among the held-out ones."
            self.report.leave_out(int(shared.sum()), what)
        return chosen & ~shared

    def _without_inherited(self, source: str, chosen: np.ndarray) -> np.ndarray:
        trained = chosen & np.isin(self._marks[source], self._inherited)
        if trained.sum() == chosen.sum():
            raise UsageError(
                f"A run that this one descends from by --init trained on all {chosen.sum():,} "
                f"held-out examples of {self.path}. Give data with new examples to hold out."
            )
        if trained.any():
            what = f"held-out example(s) of {self.path} that the run of --init trained on."
            self.report.leave_out(int(trained.sum()), what)
        return chosen & ~trained

    def _unseen(self, source: str, saw: Seen) -> np.ndarray:
        marks = self._marks[source]
        train, val, test = (saw.get(part, _NO_MARKS) for part in ("train", "val", "test"))
        fresh, used = ~np.isin(marks, train), _trained_and_validated(saw)
        for_testing = np.isin(marks, test) & ~np.isin(marks, used) & self.has_test
        # The run's own held-out parts stay as they were, or their scores would not compare.
        if _same(marks, val) or _same(marks, test):
            chosen = np.ones(len(marks), bool)
        elif _same(marks[~for_testing], used):
            by_rule = source == "train" and _same(marks[self._held], val)
            chosen = self._held if by_rule else fresh & ~for_testing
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
        if copies := int((chosen & ~fresh).sum()):  # which fit once let through
            warnings.warn(
                f"{copies:,} of the {chosen.sum():,} scored examples of {self.path} are also "
                "training examples, which flatters the score. A new run leaves them out.",
                stacklevel=2,
            )
        return chosen

    @cached_property
    def _chosen(self) -> dict[str, tuple[str, np.ndarray]]:
        return {}

    @cached_property
    def _marks(self) -> dict[str, np.ndarray]:
        return {part: marks_of(map(self.content, found)) for part, found in self.found.items()}

    @cached_property
    def _inherited(self) -> np.ndarray:
        """The marks that its ancestors trained on. Those of a corpus are of another kind."""
        lists = [saw for saw in self.ancestors_saw if "train" in saw and "sentences" not in saw]
        return np.concatenate([_NO_MARKS, *[saw["train"] for saw in lists]])

    @cached_property
    def _held(self) -> np.ndarray:
        marks, most = self._marks["train"], self.most_held_out
        classes = list(map(self.class_of, self.found["train"]))
        if (held := migrations.held_out(self.split, classes, most)) is not None:
            return held
        fresh = ~np.isin(marks, self._inherited)
        for saw in self.ancestors_saw:  # on an ancestor's own data, its validation part stays
            if fresh.any() and _same(marks, _trained_and_validated(saw)):
                return fresh
        held = np.zeros(len(marks), bool)
        held[fresh] = by_content(marks[fresh], list(compress(classes, fresh)), most)
        if held.any():
            return held
        if fresh.all() and not self.serves_trained:
            raise UsageError(
                f"No example of {self.path} can be held out, since each class is copies of one. "
                "Give a --data.path with at least two different examples of each class."
            )
        # A stored run's, or an ancestor has trained on all that could be held out.
        return by_position(classes, min(0.1, most / len(classes)) if most else 0.1)


def _trained_and_validated(saw: Seen) -> np.ndarray:
    return np.concatenate([saw.get(part, _NO_MARKS) for part in ("train", "val")])


def _same(marks: np.ndarray, others: np.ndarray) -> bool:
    return np.array_equal(np.sort(marks), np.sort(others))
