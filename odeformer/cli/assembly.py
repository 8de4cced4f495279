"""Putting `fit`'s task and data together from a config and the earlier runs that it names."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from odeformer.cli.builder import Builder
from odeformer.cli.config import Config, read_stored
from odeformer.cli.data_record import split_of
from odeformer.cli.held_out import data_path
from odeformer.cli.start import (
    check_data_class,
    fill_from_data,
    inherit_settings,
    refuse_changes,
    trains_a_part,
)
from odeformer.data.base import Data
from odeformer.errors import UsageError
from odeformer.models import saving
from odeformer.models.base import Model, solving_parts
from odeformer.models.registry import TASKS, load_task_model
from odeformer.models.transfer import transfer
from odeformer.training.distillation import TEACHER_SHARE, Teacher
from odeformer.training.model_task import ModelTask


def assemble(
    builder: Builder, config: Config, stored: Config, out: Path, fresh: bool
) -> tuple[Any, Any]:
    """The task and the data. The config is completed in place, to be stored."""
    data = _data(builder, config)
    trained = stored and (out / saving.WEIGHTS).exists()
    # Until the run has stored a model, only --init has the tokenizer and the preprocessing.
    source = _earlier(config, "init") if fresh or not trained else None
    kind = builder.find(config["model"])
    partly = issubclass(kind, ModelTask) and trains_a_part(config["model"]["init_args"])
    if partly and source is None:
        source = _frozen_source(config)
    teacher = _teacher(builder, config)
    ours = trained and saving.read_config(out)["task"] in TASKS
    resumed = load_task_model(out, weights=False) if ours else None
    if isinstance(data, Data):
        data.split = _split(config, out if stored else None)
        if resumed is not None:
            data.follow(resumed.spec)
            data.is_runs_own = True  # type: ignore[attr-defined]
        elif earlier := source or (teacher and teacher.model):
            # A new head is for the data's classes, unless a teacher's logits number them.
            shared = teacher is not None and earlier.classes == teacher.model.classes
            classes = earlier.classes if shared else None
            data.follow(replace(earlier.spec, classes=classes), trained=False)

    accepted = builder.resolved({"model": config["model"]})["model"]["init_args"]
    settings = config["model"]["init_args"]
    if source is not None:
        inherit_settings(
            settings, source, Path(config["init"]), accepted, source.task == kind.model_class.task
        )
    if hasattr(data, "describe"):
        fill_from_data(settings, data.describe(), accepted)
    task = builder.build("model", config)
    config |= {k: v for k, v in builder.resolved(config).items() if k in ("model", "data")}
    if config["model"]["class_path"] in TASKS and "rotary" not in settings:
        config["model"]["init_args"]["rotary"] = task.model.settings["rotary"]
    if "solver" in accepted and solving_parts(task):
        config["model"]["init_args"]["solver"] = asdict(task.solver)
    if stored:
        before = stored["model"]
        if before["class_path"] == config["model"]["class_path"]:  # with settings newer than it
            before = builder.resolved({"model": before})["model"]
        refuse_changes(before, config["model"], out)
    if isinstance(data, Data) and (source is not None or isinstance(task, ModelTask)):
        task.model.spec = task.model.spec.completed(data.spec)
    if source is not None:
        transfer(source, Path(config["init"]), task.model)
        if partly:
            _freeze(source, task)
    if resumed is not None:
        task.model.base_model, task.model.origin = resumed.base_model, resumed.origin
    if teacher is not None:
        teacher.check(task.model)
        task.teacher = teacher
    if isinstance(data, Data) and config["data"]["init_args"].get("path"):
        config["data"]["init_args"]["path"] = str(data.path.absolute())  # type: ignore[attr-defined]
    if isinstance(data, Data) and type(data).__init__.__module__.startswith("odeformer."):
        config["data"]["init_args"].pop("workers", None)  # which suit a machine, and not a run
    return task, data


def _data(builder: Builder, config: Config) -> Any:
    kind = builder.find(config["model"])
    name = config.get("data", {}).get("class_path")
    if issubclass(kind, ModelTask):
        check_data_class(kind.model_class.task, name)
    return builder.build("data", config) if name else None


def _split(config: Config, resumed: Path | None) -> str:
    """A run keeps its own, and --init on the same data that of the run which it starts from."""
    if resumed is not None:
        return split_of(resumed)
    if config.get("init") and (ours := data_path(config)) is not None:
        theirs = data_path(read_stored(Path(config["init"])))
        if theirs is not None and theirs.resolve() == ours.resolve():
            return split_of(Path(config["init"]))
    return "content"


def _earlier(config: Config, flag: str) -> Model | None:
    if not config.get(flag):
        return None
    folder = Path(config[flag]).expanduser()
    model = load_task_model(folder, weights=flag == "teacher")
    config[flag] = str(folder.resolve())
    return model


def _frozen_source(config: Config) -> Model | None:
    if not config.get("init"):
        raise UsageError(
            "--model.lora and --model.freeze keep most weights as they are, so they need a "
            "trained model: give --init."
        )
    if not Path(config["init"]).expanduser().is_dir():
        raise UsageError(
            f"This run's checkpoint holds only what trains. The rest came from {config['init']}, "
            "which is gone. Give that model's new place as --init."
        )
    return _earlier(config, "init")


def _freeze(source: Model, task: ModelTask) -> None:
    new = task.model.state_dict().keys() - source.state_dict().keys()
    if untrained := sorted(name for name in new if not name.startswith("head.")):
        raise UsageError(
            f"--init has no {untrained[0]}, which would stay frozen at its random start. Leave "
            "--model.lora and --model.freeze out, or start from a model of the same task."
        )
    task._tuning.apply(task.model)


def _teacher(builder: Builder, config: Config) -> Teacher | None:
    model, kind = _earlier(config, "teacher"), builder.find(config["model"])
    if model is None:
        return None
    if not issubclass(kind, ModelTask):
        raise UsageError(f"--teacher needs one of odeformer's tasks, not {kind.__name__}.")
    return Teacher(model, config.get("teacher_share", TEACHER_SHARE))
