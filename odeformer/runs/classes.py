"""Finding the classes that flags and configs name."""

from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import lightning

import odeformer
from odeformer.errors import UsageError
from odeformer.runs.config import CLASSES, GIVEN_CLASSES, Config, class_of, config_in, settings_of
from odeformer.tasks.common.checker import imported_check
from odeformer.tasks.table import DATA, TASKS, usual_data
from odeformer.training.task import Task
from odeformer.transformer import saving

_BASES = {"model": Task, "data": lightning.LightningDataModule}
BUILT_IN = {"model": list(TASKS), "data": list(DATA)}


def find_class(key: str, name: str) -> Any:
    try:
        ours = name in odeformer.__all__
        kind = getattr(odeformer, name) if ours else GIVEN_CLASSES.get(name) or resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        if "." in name:
            raise UsageError(
                f"--{key} {name} cannot be imported ({error}). Give MODULE.CLASS, for a class in "
                "the file MODULE.py of the current folder."
            ) from None
        kind = None
    if not (isinstance(kind, type) and issubclass(kind, _BASES[key])):
        raise UsageError(
            f"--{key} cannot be {name}. Choose one of {', '.join(BUILT_IN[key])}, or give the "
            f"import path of your own {_BASES[key].__name__}."
        )
    return kind


def configs_in(args: Config | Sequence[str]) -> list[Config]:
    """What each flag says of classes and of earlier runs, in their order."""
    if isinstance(args, dict):
        return [args]
    configs = []
    for flag in args:
        name, _, text = flag.removeprefix("--").partition("=")
        if name in ("config", *CLASSES):
            configs.append(config_in(text, None if name == "config" else name))
        elif (key := name.partition(".")[0]) in CLASSES:
            configs.append({key: {"init_args": {name.partition(".")[2]: text}}})
        elif key == "trainer":
            configs.append({key: {name.partition(".")[2]: text}})
        elif name == "init":
            configs.append({name: text})
    return configs


def classes_of(configs: Sequence[Config], known: Config) -> dict[str, str]:
    """The last that is named, or else that of the `known` config if it is one of ours."""
    classes = {}
    for key in CLASSES:
        named = [name for config in configs if (name := class_of(config, key))]
        settings = [
            name for config in configs if key in config for name in config[key]["init_args"]
        ]
        usual = class_of(known, key)
        if named or usual in BUILT_IN[key]:
            classes[key] = named[-1] if named else str(usual)
        elif settings:
            task = TASKS.get(classes.get("model", ""))
            choice = usual or " or ".join(task.data if task else BUILT_IN[key])
            raise UsageError(f"--{key}.{settings[0]} needs its class. Add --{key} {choice}")
    return classes


def usual_classes(run: str | Path) -> Config:
    """The run's task and that task's first data class, for settings that name none."""
    task = saving.read_config(Path(run).expanduser())["task"]
    names = {"model": task, "data": usual_data(task)} if task in TASKS else {}
    return {key: {"class_path": name, "init_args": {}} for key, name in names.items()}


def build_data(cli: Any, config: Config, task: str | None) -> Any:
    """`task` is the built-in one that it must feed, if any."""
    name = class_of(config, "data")
    if task and name not in TASKS[task].data and (name is None or name in odeformer.__all__):
        raise UsageError(f"For {task}, --data must be one of: {', '.join(TASKS[task].data)}.")
    return name and cli.build("data", settings_of(config, "data"))


def checker(config: Config, task: Any) -> Any:
    """The function that `--check` names, if any."""
    if not config.get("check"):
        return None
    if not hasattr(task, "check"):
        raise UsageError(f"--check is for a task that takes a checker, not for {task.__name__}.")
    return imported_check(config["check"])
