"""Putting `fit`'s task and data together from a config and the earlier runs that it names."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import odeformer
from odeformer.cli.builder import Builder
from odeformer.cli.config import Config
from odeformer.cli.start import describe_to_model, inherit_settings, refuse_changes
from odeformer.data.base import Data
from odeformer.errors import UsageError
from odeformer.models import saving
from odeformer.models.base import Model, solving_parts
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
    teacher = _teacher(builder, config)
    resumed = (
        saving.load(out) if trained and saving.read_config(out)["task"] in saving.MODELS else None
    )
    if isinstance(data, Data):
        if resumed is not None:
            data.adopt(resumed)
        elif source is not None:  # a teacher's logits need the classes numbered its way
            taught = teacher is not None and source.classes == teacher.model.classes
            data.adopt(source, classes=taught and source.classes is not None)
        elif teacher is not None:
            data.adopt(teacher.model, classes=teacher.model.classes is not None)

    accepted = builder.resolved({"model": config["model"]})["model"]["init_args"]
    settings = config["model"]["init_args"]
    if source is not None:
        inherit_settings(settings, source, accepted)
    if hasattr(data, "describe"):
        describe_to_model(settings, data.describe(), accepted)
    config |= {k: v for k, v in builder.resolved(config).items() if k in ("model", "data")}

    task = builder.build("model", config)
    if "solver" in accepted and solving_parts(task):
        config["model"]["init_args"]["solver"] = asdict(task.solver)
    if stored:
        refuse_changes(stored["model"], config["model"], out)
    if isinstance(data, Data) and (source is not None or isinstance(task, ModelTask)):
        data.equip(task.model)
    if source is not None:
        transfer(source, task.model)
    if resumed is not None:
        task.model.base_model = resumed.base_model
    if teacher is not None:
        teacher.check(task.model)
        task.teacher = teacher
    if isinstance(data, Data) and "path" in config["data"]["init_args"]:
        config["data"]["init_args"]["path"] = str(data.path.absolute())  # type: ignore[attr-defined]
    return task, data


def _data(builder: Builder, config: Config) -> Any:
    kind = builder.find(config["model"])
    fitting = getattr(kind, "data_classes", None)
    name = config.get("data", {}).get("class_path")
    if fitting and name not in fitting and (name is None or name in odeformer.__all__):
        raise UsageError(f"For {kind.__name__}, --data must be one of: {', '.join(fitting)}.")
    return builder.build("data", config) if name else None


def _earlier(config: Config, flag: str) -> Model | None:
    if not config.get(flag):
        return None
    folder = Path(config[flag]).expanduser()
    model = saving.load_task_model(folder)
    config[flag] = str(folder.resolve())
    return model


def _teacher(builder: Builder, config: Config) -> Teacher | None:
    model, kind = _earlier(config, "teacher"), builder.find(config["model"])
    if model is None:
        return None
    if not issubclass(kind, ModelTask):
        raise UsageError(f"--teacher needs one of odeformer's tasks, not {kind.__name__}.")
    return Teacher(model, config.get("teacher_share", TEACHER_SHARE))
