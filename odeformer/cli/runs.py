"""Opening a run folder with its data, for the subcommands that measure it."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

import odeformer
from odeformer.cli.builder import Builder
from odeformer.cli.config import Config, layered, read_stored, require_named
from odeformer.cli.data_record import split_of
from odeformer.cli.held_out import data_path, seen_by
from odeformer.cli.rounds import apply_rounds
from odeformer.cli.start import check_data_class, usual_classes
from odeformer.data.base import Data
from odeformer.errors import UsageError
from odeformer.integrate.solver import Solver
from odeformer.models import saving
from odeformer.models.base import ode_transformers, solving_with
from odeformer.models.registry import TASKS, load_task_model


@dataclass
class Run:
    task: Any
    data: Any
    settings: dict[str, Any]  # of the trainer

    def trainer(self) -> lightning.Trainer:
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        # One device, because several would pad the data with repeats to equal shares.
        return lightning.Trainer(**{"devices": 1, **quiet, **self.settings})

    def score(self, part: str, *callbacks: lightning.Callback) -> dict[str, float]:
        """The figures on `val` or `test`."""
        trainer = self.trainer()
        trainer.callbacks += callbacks  # type: ignore[attr-defined]
        evaluate = trainer.test if part == "test" else trainer.validate
        (logged,) = evaluate(self.task, datamodule=self.data, verbose=False)
        return {name.removeprefix(f"{part}/"): value for name, value in logged.items()}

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
                return self.task.objective(self.task.figures(batch))

        try:
            plugin.convert_module(self.task).to(device)
            yield objective
        finally:
            self.task.cpu()


def open_run(arguments: Namespace) -> Run:
    folder: Path = arguments.run
    described = saving.read_config(folder)
    builder = Builder(arguments.command)
    whole = read_stored(folder)
    stored = {key: v for key, v in whole.items() if key in ("model", "data")}
    if any(word.startswith("--model.") for word in arguments.rest):
        raise UsageError(
            f"{arguments.command} takes the model from {folder}. To change its solver, give "
            "--solver.method and so on."
        )
    classes = {k: v for k, v in stored.items() if k == "data"}
    if not classes and any(word.startswith("--data.") for word in arguments.rest):
        classes = {k: v for k, v in usual_classes(folder).items() if k == "data"}
    given = builder.given(arguments.rest, classes)
    require_named(stored, given, "data", folder)
    config = layered(stored, given)

    if "model" in given:
        require_named(stored, given, "model", folder)
        task = _users_task(builder, config, folder, described)
    else:
        loaded = load_task_model(folder)
        task = getattr(odeformer, loaded.task).from_model(loaded)
        metric = stored.get("model", {}).get("init_args", {}).get("metric")
        if metric and hasattr(task, "_choose_metric"):
            task._choose_metric(metric)

    data = builder.build("data", config) if "data" in config else None
    if data is None and "model" not in given:
        raise UsageError(
            f"{folder} does not say what it was trained on. Give --data.path, and for other "
            f"data than {TASKS[described['task']].data[0]} also --data."
        )
    settings = builder.trainer_settings(given)

    def prepared(data: Any) -> Any:
        if described["task"] in TASKS:
            data.follow(task.model.spec)
            data.is_runs_own = getattr(data, "path", None) == data_path(stored)
        return data

    def loss_on(own: Data) -> float:
        """Under the solver of the training, which sweep --store may have replaced since."""
        with solving_with(task, **stored["model"]["init_args"].get("solver") or {}):
            return Run(task.eval(), own, settings).score("val")["loss"]

    if isinstance(data, Data):
        if described["task"] in TASKS:
            check_data_class(task.model.task, config["data"]["class_path"])
        same_kind = config["data"]["class_path"] == stored.get("data", {}).get("class_path")
        if prepared(data).can_change:
            data.run_saw = seen_by(
                folder,
                whole if same_kind else {},
                config,
                lambda named: prepared(builder.build("data", named)),
                loss_on,
            )
            data.split = split_of(folder) if data.run_saw else "content"
    if arguments.solver:
        task.solver = task.solver.replace(**arguments.solver)
    apply_rounds(arguments, task)
    return Run(task.eval(), data, settings)


def _users_task(builder: Builder, config: Config, folder: Path, described: Config) -> Any:
    task = builder.build("model", config)
    if described["task"] in TASKS:
        task.model = odeformer.load(folder)
    else:
        saving.load_weights(task, folder)
    if described["solver"] is not None:
        task.solver = Solver(**described["solver"])
    return task
