"""Data that is a list of examples, and which of them count as held out."""

import hashlib
import warnings
from collections.abc import Hashable
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch.utils.data import DataLoader

from odeformer import migrations
from odeformer.errors import UsageError
from odeformer.tasks.common.data import Data, Seen, scored_from
from odeformer.tasks.common.splitting import by_content, by_position, marks_of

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
        parts = [*self.found, "val"] if self.holds_out else self.found
        return {part: self._marks_in(part) for part in parts}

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

    def test_dataloader(self) -> DataLoader[Any]:
        if self.run_saw is None:
            return super().test_dataloader()
        return self.in_order(self.part("test"))  # from whichever files there are

    def _marks_in(self, part: str) -> np.ndarray:
        self.examples(part)
        source, chosen = self._chosen[part]
        return self._marks[source][chosen]

    def _choose(self, part: str) -> tuple[str, np.ndarray]:
        """The part of `found` that its examples come from, and which those are."""
        if self.run_saw is not None and part != "train":
            source = scored_from(part, self.found)
            chosen = self._to_score(part, source, self.run_saw)
        else:
            source, chosen = self._by_rule(part)
            if (recorded := self._recorded(source, part, chosen)) is not None:
                return source, recorded
        if part != "train":
            reason = "the run of --init trained on"
            return source, self._without(self._inherited, reason, source, chosen)
        if migrations.splits_by_position(self.split):
            return source, chosen
        held_out = _joined(self._marks, "val", "test")
        reason = "a held-out part also has"
        return source, self._without(held_out, reason, source, chosen, "training example(s)")

    def _by_rule(self, part: str) -> tuple[str, np.ndarray]:
        if part != "test" and self.holds_out:
            source, chosen = "train", self._held == (part == "val")
        else:
            source, chosen = part, np.ones(len(self.found.get(part, ())), bool)
        if not chosen.any():
            raise UsageError(
                f"{self.path} has no examples for the {part} part. Give a --data.path that has "
                "some, with at least two of each class."
            )
        return source, chosen

    def _recorded(self, source: str, part: str, chosen: np.ndarray) -> np.ndarray | None:
        """A resumed run keeps its parts, by whatever rule they came, if no example is new to it."""
        saw, marks = self.resumed_saw or {}, self._marks[source]
        if part not in saw or not self.is_within(saw):
            return None
        return chosen if _same(marks[chosen], saw[part]) else np.isin(marks, saw[part])

    def _to_score(self, part: str, source: str, saw: Seen) -> np.ndarray:
        marks, trained = self._marks[source], _joined(saw, "train")
        val, used = _joined(saw, "val"), _joined(saw, "train", "val")
        for_testing = np.isin(marks, _joined(saw, "test")) & ~np.isin(marks, used) & self.has_test
        chosen = np.ones(len(marks), bool)
        if len(val) and _same(marks[~for_testing], used):  # the run's own training file
            by_rule = source == "train" and _same(marks[self._held], val)
            chosen = self._held if by_rule else ~np.isin(marks, trained) & ~for_testing
        if part == "test" or not _same(marks[chosen], val):
            return self._without(trained, "the run trained on", source, chosen)
        # The run's own validation is repeated as it was, which earlier formats let copies into.
        if copies := np.isin(val, trained).sum():
            warnings.warn(
                f"{copies:,} of the run's {len(val):,} validation examples are also training "
                "examples. odeformer test leaves such copies out.",
                stacklevel=2,
            )
        return chosen

    def _without(
        self,
        marks: np.ndarray,
        reason: str,
        source: str,
        chosen: np.ndarray,
        what: str = "example(s)",
    ) -> np.ndarray:
        """`chosen`, but for the examples with one of those marks, which are counted."""
        kept = chosen & ~np.isin(self._marks[source], marks)
        count = int(chosen.sum() - kept.sum())
        if not kept.any():
            raise UsageError(
                f"A part of {self.path} has no example left, since {reason} all {count:,}. Give it "
                "new examples."
            )
        if count:
            self.report.leave_out(count, f"{what} of {self.path} that {reason}.")
        return kept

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
        share = min(0.1, most / len(classes)) if most else 0.1
        if migrations.splits_by_position(self.split):
            return by_position(classes, share)
        fresh = ~np.isin(marks, self._inherited)
        for saw in self.ancestors_saw:  # on an ancestor's own data, its validation part stays
            if fresh.any() and _same(marks, _joined(saw, "train", "val")):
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
        return by_position(classes, share)


def _joined(marks: Seen, *parts: str) -> np.ndarray:
    return np.concatenate([marks.get(part, _NO_MARKS) for part in parts])


def _same(marks: np.ndarray, others: np.ndarray) -> bool:
    return np.array_equal(np.sort(marks), np.sort(others))
