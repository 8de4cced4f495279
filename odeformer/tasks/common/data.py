"""What the data modules share."""

from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import torch
from lightning.pytorch.overrides.distributed import UnrepeatedDistributedSampler
from torch.utils.data import DataLoader

from odeformer import checks, migrations
from odeformer.errors import UsageError
from odeformer.files.report import Report, listed
from odeformer.tasks.common.seen import Seen as Seen
from odeformer.tasks.common.spec import InputSpec
from odeformer.training.loader import (
    Examples as Examples,
    SeededLoader,
    as_is,
    leave_signals_to_parent,
)


class Data(lightning.LightningDataModule):
    """Data in three parts, `train`, `val` and `test`, each read on first use.

    Args:
        batch_size: Examples in a batch, on each device.
        workers: Processes that prepare batches ahead. They change no result.

    Attributes:
        given: The spec that it follows. What that leaves open comes from the data.
        serves_trained: Whether that spec's model is scored or resumed, not just a start.
        split: The name of the rule by which its run held examples out.
        run_saw: The `seen()` of the run that is scored. With it, `val` and `test` are all that
            the run did not train on.
        resumed_saw: That of the run that is resumed, which keeps its parts.
        ancestors_saw: Those of the runs that it descends from. What they trained on is never
            held out. Set these four before anything is read.
    """

    given = InputSpec()
    serves_trained = False
    unit = "examples"  # what its parts are counted in
    can_change = False  # as a user's files can, and a public set cannot
    split = "content"
    run_saw: Seen | None = None
    resumed_saw: Seen | None = None
    ancestors_saw: Sequence[Seen] = ()
    run_columns: dict[str, str] | None = None  # of a table, as its run read them
    _worker_count = 0

    def __init__(self, batch_size: int, workers: int = 0) -> None:
        super().__init__()
        checks.whole("batch_size", batch_size)
        checks.whole("workers", workers, 0)
        self.batch_size, self._worker_count = batch_size, workers
        self._parts: dict[str, Examples] = {}

    def read(self, part: str) -> Examples:
        raise NotImplementedError

    @property
    def spec(self) -> InputSpec:
        """How it reads its inputs, for a model to be built for and to store."""
        return self.given

    def follow(self, spec: InputSpec, *, trained: bool = True) -> None:
        """Read inputs as the model with that spec expects them."""
        self.check_spec(spec, trained)
        self.given, self.serves_trained, self._parts = spec, trained, {}

    def check_spec(self, spec: InputSpec, trained: bool) -> None:
        """Refuse one that it cannot follow."""

    def describe(self) -> dict[str, Any]:
        """The arguments that a task needs from this data, such as its number of classes."""
        for part in self.part_names if self.can_change else ():  # to fail before training
            self.part(part)
        return self.spec.sizes()

    @property
    def epoch_batches(self) -> int:
        return len(self.part("train")) // self.batch_size

    @property
    def has_test(self) -> bool:
        return True

    @property
    def part_names(self) -> tuple[str, ...]:
        return ("train", "val", "test") if self.has_test else ("train", "val")

    def may_name_a_part(self, path: Path) -> bool:
        return migrations.may_name_a_part(self.split, path)

    @property
    def holds_out(self) -> bool:
        """Whether the validation part is taken from the user's training files."""
        return False

    @cached_property
    def report(self) -> Report:
        """What was left out of the parts read so far."""
        return Report()

    def summary_line(self) -> str | None:
        """What `fit` should say of it besides its counts."""
        return None

    def class_counts(self, part: str) -> dict[str, int] | None:
        return None

    def seen(self) -> Seen:
        """Empty unless it `can_change`."""
        return {}

    def digest(self, part: str) -> str | None:
        """It changes with the part's examples, their order or their targets."""
        return None

    def is_within(self, saw: Seen) -> bool:
        """Whether it has nothing but what the run of that record read."""
        return False

    @property
    def is_runs_own(self) -> bool:
        """A run's own data is read as it was in training, even where new data would be refused."""
        return self.resumed_saw is not None or bool(self.run_saw and self.is_within(self.run_saw))

    def validated_share(self, part: str) -> float:
        """How much of the part also chose the run's model."""
        return float(part == "val")

    def part(self, name: str) -> Examples:
        if name not in self._parts:
            self._parts[name] = self.read(name)
        return self._parts[name]

    def train_dataloader(self) -> DataLoader[Any]:
        return self.shuffled(self.part("train"))

    def val_dataloader(self) -> DataLoader[Any]:
        return self.in_order(self.part("val"))

    def test_dataloader(self) -> DataLoader[Any]:
        return self.in_order(self.part("test" if self.has_test else "val"))

    def predict_dataloader(self) -> DataLoader[Any]:
        return self.test_dataloader()

    def shuffled(self, examples: Examples) -> DataLoader[Any]:
        return SeededLoader(examples, self.batch_size, shuffle=True, **self._loader_settings())

    def in_order(self, examples: Examples, batch_size: int | None = None) -> DataLoader[Any]:
        """Among several devices each example is scored once; Lightning would repeat some."""
        sampler = None
        if self.trainer is not None and 1 < self.trainer.world_size <= len(examples):
            devices, rank = self.trainer.world_size, self.trainer.global_rank
            sampler = UnrepeatedDistributedSampler(examples, devices, rank, shuffle=False)
        return DataLoader(
            examples,
            batch_size=batch_size or self.batch_size,
            sampler=sampler,
            generator=torch.Generator(),  # so that a pass takes no number from the training's
            **self._loader_settings(),
        )

    def _loader_settings(self) -> dict[str, Any]:
        return {
            "num_workers": self._worker_count,
            "worker_init_fn": leave_signals_to_parent,
            "collate_fn": as_is,
            "pin_memory": bool(self.trainer and self.trainer.strategy.root_device.type == "cuda"),
        }


def existing(path: str | Path | None, what: str) -> Path:
    if path is None:
        raise UsageError(f"Give --data.path: {what}.")
    found = Path(path).expanduser()
    if not found.exists():
        raise FileNotFoundError(f"{path} does not exist. --data.path must be {what}.")
    return found


def scored_from(part: str, found: Collection[str]) -> str:
    """The files to score when `val` or `test` is asked for."""
    return next(name for name in (part, "val", "train", "test") if name in found)


def class_numbers(names: Sequence[str], classes: Sequence[str], source: object) -> np.ndarray:
    number = {name: n for n, name in enumerate(classes)}
    if unknown := sorted(set(names) - set(number)):
        raise UsageError(
            f"{source} has classes that the training data lacks: {listed(unknown)}. The classes "
            f"are: {listed(classes)}. Rename or remove the others."
        )
    return np.array([number[name] for name in names], dtype=np.int64)
