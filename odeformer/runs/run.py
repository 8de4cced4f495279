"""Opening a run with its data, to score it on what it has not seen."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any

import lightning
import numpy as np
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

import odeformer
from odeformer.errors import UsageError
from odeformer.files.images import files_below
from odeformer.integrate.solver import Solver
from odeformer.runs.config import Config, class_of, layered, require_named, settings_of, tidied
from odeformer.runs.folder import CONFIG, Folder, Seen
from odeformer.runs.keywords import Keywords
from odeformer.tasks.common.data import Data
from odeformer.tasks.loading import TASKS, load_task_model
from odeformer.tasks.problems.answers import Check, imported_check
from odeformer.training.sharding import check_strategy
from odeformer.transformer import saving
from odeformer.transformer.solvers import ode_transformers, solving_with


class Run(Folder):
    """A run's stored model in its task, with its data.

    Args:
        folder: The run folder.
        config: `data` and `trainer`, as in a config file, to score it otherwise than on its own
            data. For a task or data of your own, `model` or `data` must name the class.

    Attributes:
        task: The task, in evaluation mode. Its `solver` can be set.
        data: The data module. Its held-out parts have nothing that the run trained on.
    """

    def __init__(self, folder: str | PathLike[str], config: Config | None = None) -> None:
        super().__init__(folder)
        described, given = saving.read_config(self.path), tidied(config or {})
        self._ours, self._stored = described["task"] in TASKS, self.config()
        base = usual_classes(self.path) if "data" in given else {}
        base |= {key: self._stored[key] for key in ("model", "data") if key in self._stored}
        require_named(base, given, "data", self.path)
        config = layered(base, given)
        self._trainer_settings = trainer_objects(given["trainer"])
        if class_of(given, "model"):
            require_named(base, given, "model", self.path)
            self.task = self._users_task(config, described).eval()
        else:
            self.task = self._built_in_task().eval()
        if (check := checker(given, type(self.task))) is not None:
            self.task.check = check
        self.data: Any = self._data(config) if "data" in config else None
        if self.data is None and not class_of(given, "model"):
            raise UsageError(
                f"{self.path} does not say what it was trained on. Give --data.path, and for other "
                f"data than {TASKS[described['task']].data[0]} also --data."
            )
        if isinstance(self.data, Data) and self.data.can_change:
            own, *ancestors = self.seen() or [self._recovered(config)]
            self.data.run_saw, self.data.ancestors_saw = own, ancestors or ancestors_of(self)
            self.data.split = self.split() if own else self.data.split

    def score(self, part: str = "test", *callbacks: lightning.Callback) -> dict[str, float]:
        """The task's metrics on the `test` or `val` part."""
        return self._score(self.data, part, callbacks=list(callbacks))

    def gives_stored_loss(self, data: Any) -> bool:
        """Whether `data` has the validation part of the training, as far as a loss can tell."""
        trainer, wanted = self._stored["trainer"], self.best().get("loss", math.nan)
        exact = str(trainer.get("precision", 32)).startswith(("32", "64", "None"))
        solver = settings_of(self._stored, "model").get("solver") or {}  # before any sweep --store
        with solving_with(self.task, **solver):
            metrics = self._score(data, "val", limit_val_batches=trainer.get("limit_val_batches"))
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
        trainer = self._trainer()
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

    def _trainer(self, **settings: Any) -> lightning.Trainer:
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        # One device, because several would pad the data with repeats to equal shares.
        return lightning.Trainer(**{"devices": 1, **quiet, **self._trainer_settings, **settings})

    def _score(
        self, data: Any, part: str, callbacks: Any = (), **settings: Any
    ) -> dict[str, float]:
        trainer = self._trainer(**settings)
        trainer.callbacks += callbacks  # type: ignore[attr-defined]
        evaluate = trainer.test if part == "test" else trainer.validate
        logged, *_ = evaluate(self.task, datamodule=data, verbose=False)
        return {name.removeprefix(f"{part}/"): value for name, value in logged.items()}

    def _built_in_task(self) -> Any:
        model = load_task_model(self.path)
        metric = settings_of(self._stored, "model").get("metric")
        return getattr(odeformer, model.task).from_model(
            model, **{"metric": metric} if metric else {}
        )

    def _users_task(self, config: Config, described: Config) -> Any:
        keywords = Keywords("model", config["model"]["class_path"])
        task = keywords.build(settings_of(config, "model"))
        if self._ours:
            task.model = odeformer.load(self.path)
        else:
            saving.load_weights(task, self.path)
            if "test_rounds" in described.get("chosen", ()):
                task.test_rounds = described["settings"]["test_rounds"]
        if described["solver"] is not None:
            task.solver = Solver(**described["solver"])
        return task

    def _data(self, config: Config) -> Any:
        data = build_data(config, self.task.model.task if self._ours else None)
        if isinstance(data, Data) and self._ours:
            data.follow(self.task.model.spec)
        if isinstance(data, Data):
            data.run_columns = self.columns()
        return data

    def _recovered(self, config: Config) -> Seen:
        """For a run without a record: its own data is read again, and must give its loss."""
        same_class = class_of(config, "data") == class_of(self._stored, "data")
        own, scored = data_path(self._stored) if same_class else None, data_path(config)
        if own is not None and scored is not None:
            source, seen, doubtful = own if own.exists() else scored, {}, False
            with warnings.catch_warnings(action="ignore"), suppress(UsageError):  # as scoring gives
                data = self._data(self._stored if own.exists() else config)
                data.split, data.resumed_saw = self.split(), {}  # read as in training
                confirmed = data.holds_out and self.gives_stored_loss(data)
                if confirmed or source.name == own.name:
                    seen, doubtful = data.seen(), data.holds_out and not confirmed
            if seen:
                return self._after_a_change(seen, source, scored) if doubtful else seen
        converted = not self._stored and self._ours and self.task.model.config.pretrained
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
    seen = folder.seen()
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


def usual_classes(run: Path) -> Config:
    """The run's task and that task's first data class, for settings that name none."""
    task = saving.read_config(run)["task"]
    names = {"model": task, "data": TASKS[task].data[0]} if task in TASKS else {}
    return {key: {"class_path": name, "init_args": {}} for key, name in names.items()}


def build_data(config: Config, task: str | None) -> Any:
    """`task` is the built-in one that it must feed, if any."""
    name = class_of(config, "data")
    if task and name not in TASKS[task].data and (name is None or name in odeformer.__all__):
        raise UsageError(f"For {task}, --data must be one of: {', '.join(TASKS[task].data)}.")
    return name and Keywords("data", name).build(settings_of(config, "data"))


def checker(config: Config, task: type) -> Check | None:
    if not config.get("check"):
        return None
    if not hasattr(task, "check"):
        raise UsageError(f"--check is for Reasoning, not for {task.__name__}.")
    return imported_check(config["check"])


def data_path(config: Config) -> Path | None:
    path = settings_of(config, "data").get("path")
    return Path(path).expanduser() if isinstance(path, str) else None


def trainer_objects(given: Config) -> dict[str, Any]:
    """The trainer's keywords that are not at their defaults, with their objects built."""
    check_strategy(given.get("strategy"))
    keywords = Keywords("trainer")
    defaults = keywords.completed({})
    changed = {k: v for k, v in given.items() if k not in defaults or v != defaults[k]}
    return keywords.objects(changed)
