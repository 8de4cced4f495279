"""Opening a run with its data, to score it on what it has not seen."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import lightning
import numpy as np
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from odeformer.errors import UsageError
from odeformer.files.images import files_below
from odeformer.runs.config import (
    Config,
    class_of,
    data_path,
    settings_of,
    tidied,
)
from odeformer.runs.folder import CONFIG, Folder
from odeformer.runs.scoring import ScoreCLI
from odeformer.tasks.common.data import Data
from odeformer.tasks.common.seen import Seen
from odeformer.transformer.solvers import ode_transformers, solving_with


class Run(Folder):
    """A run's stored model in its task, with its data.

    Args:
        folder: The run folder.
        config: `data` and `trainer`, as in a config file, to score it otherwise than on its own
            data; `ckpt_path`, to score that checkpoint. For a task or data of your own, `model` or
            `data` must name the class, or be it.
        lazy: Whether to build the task and the data only when they are first used.
    """

    def __init__(
        self,
        folder: str | PathLike[str],
        config: Config | Sequence[str] | None = None,
        *,
        lazy: bool = False,
    ) -> None:
        super().__init__(folder)
        self._args = config if isinstance(config, list) else tidied(config or {})
        self._stored = self.config()
        self.ckpt_path = self._args.pop("ckpt_path", None) if isinstance(self._args, dict) else None
        if not lazy:
            _ = self.data if "data" in self.cli.kinds else self.task

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @cached_property
    def cli(self) -> ScoreCLI:
        return ScoreCLI(self, self._args)

    @property
    def task(self) -> Any:
        """The task, in evaluation mode. Its `solver` can be set."""
        return self.cli.model

    @cached_property
    def data(self) -> Any:
        """The data module. Its held-out parts have nothing that the run trained on."""
        data = self.cli.data_of(self.cli.whole)
        if isinstance(data, Data) and data.can_change:
            known = self.seen() or list(filter(None, self.recalled()))
            own, *ancestors = known or [self._recovered(self.cli.whole)]
            data.run_saw, data.ancestors_saw = own, ancestors or ancestors_of(self)
            data.split = self.split() if own else data.split
        return data

    def score(self, part: str = "test", *callbacks: lightning.Callback) -> dict[str, float]:
        """The task's metrics on the `test` or `val` part."""
        return self.cli.score(self.data, part, callbacks, self.ckpt_path)

    def trainer(self) -> lightning.Trainer:
        """A new one, with the settings that the task needs."""
        return self.cli.instantiate_trainer()

    def gives_stored_loss(self, data: Any) -> bool:
        """Whether `data` has the validation part of the training, as far as a loss can tell."""
        trainer, wanted = self._stored["trainer"], self.best().get("loss", math.nan)
        exact = str(trainer.get("precision", 32)).startswith(("32", "64", "None"))
        solver = settings_of(self._stored, "model").get("solver") or {}  # before any sweep --store
        with solving_with(self.task, **solver):
            limit = trainer.get("limit_val_batches")
            metrics = self.cli.score(data, "val", limit_val_batches=limit)
        return math.isclose(metrics["loss"], wanted, rel_tol=1e-4 if exact else 2e-2)

    @property
    def depth(self) -> int:
        return next((part.depth for part in ode_transformers(self.task)), 1)

    def batch(self, part: str) -> Any:
        """The first batch of `train` or `val`."""
        source = self.task if self.data is None else self.data
        source.prepare_data()
        source.setup("fit" if part == "train" else "validate")
        return next(iter(getattr(source, f"{part}_dataloader")()))

    @contextmanager
    def placed(self, batch: Any) -> Iterator[Callable[[], Tensor]]:
        """The task's objective on the batch, on the trainer's device and at its precision."""
        trainer = self.trainer()
        plugin, device = trainer.precision_plugin, trainer.strategy.root_device
        batch = plugin.convert_input(move_data_to_device(batch, device))

        def objective() -> Tensor:
            with plugin.forward_context():
                return self.task.objective(self.task.step_metrics(batch))

        try:
            plugin.convert_module(self.task).to(device)
            yield objective
        finally:
            self.task.cpu()

    def _recovered(self, config: Config) -> Seen:
        """For a run without a record: its own data is read again, and must give its loss."""
        same_class = class_of(config, "data") == class_of(self._stored, "data")
        own, scored = data_path(self._stored) if same_class else None, data_path(config)
        if own is not None and scored is not None:
            source, seen, doubtful = own if own.exists() else scored, {}, False
            with warnings.catch_warnings(action="ignore"), suppress(UsageError):  # as scoring gives
                data = self.cli.data_of(self._stored if own.exists() else config)
                data.split, data.resumed_saw = self.split(), {}  # read as in training
                confirmed = data.holds_out and self.gives_stored_loss(data)
                if confirmed or source.name == own.name:
                    seen, doubtful = data.seen(), data.holds_out and not confirmed
            if seen:
                return self._after_a_change(seen, source, scored) if doubtful else seen
        converted = not self._stored and self.cli.ours and self.task.model.config.pretrained
        if scored is not None and not converted:
            warnings.warn(
                f"{self.path} kept no record of its examples, so {scored} is taken to be new. If "
                "the model trained on it, the score is too good.",
                stacklevel=3,
            )
        return {}

    def _after_a_change(self, seen: Seen, own: Path, scored: Path) -> Seen:
        """A change of the data can redraw its parts. Another device changes the loss too."""
        if own.resolve() != scored.resolve():
            return {"train": np.concatenate(list(seen.values()))}
        doubt = (
            f"{self.path} kept no record of its examples, and {own} no longer gives its "
            "validation loss"
        )
        files = files_below(own) if own.is_dir() else [own]
        if max(file.stat().st_mtime for file in files) > (self.path / CONFIG).stat().st_mtime:
            raise UsageError(
                f"{doubt}, so which examples are held out is not known. Restore the data, score a "
                f"--data.path with only new examples, or train on with --init {self.path}."
            )
        warnings.warn(f"{doubt}. Its files are older than the run, and so are used.", stacklevel=4)
        return seen


def lineage(folder: Folder, visited: tuple[Path, ...] = ()) -> list[Seen]:
    """What a run and all its ancestors have seen, as far as is known."""
    seen = folder.seen() or list(filter(None, folder.recalled()))
    if not seen and (path := data_path(folder.config())) and path.exists():
        with warnings.catch_warnings(action="ignore"), suppress(UsageError, OSError):
            data = Run(folder.path).data  # which recovers a record
            return [getattr(data, "run_saw", None) or {}, *getattr(data, "ancestors_saw", ())]
    return seen if len(seen) > 1 else seen + ancestors_of(folder, visited)


def ancestors_of(folder: Folder, visited: tuple[Path, ...] = ()) -> list[Seen]:
    """For a record that has none: those of the run's `--init`, if that is still there."""
    init, visited = folder.config().get("init"), (*visited, folder.path.resolve())
    if init is None or Path(init).resolve() in visited:
        return []
    return lineage(Folder(init), visited)
