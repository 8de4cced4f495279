"""Completing a new model's settings from its data and an earlier run."""

from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path
from typing import Any

import odeformer
from odeformer.cli.config import Config, read_stored
from odeformer.errors import UsageError
from odeformer.inputs.images import as_size
from odeformer.inputs.spec import SIZES
from odeformer.integrate.solver import merged
from odeformer.models import saving
from odeformer.models.base import Model, ode_transformers
from odeformer.models.registry import TASKS
from odeformer.pretrained.heads import new_head

_FREE_ON_RESUME = ("watch", "compile")  # they change no result
_PRETRAINED_RATE = 1e-4  # the tasks' own rates would undo what a converted model knows
_PARTIAL_RATE = 1e-3  # for adapters and heads, which start from nothing


def usual_classes(run: Path) -> Config:
    """The run's task and that task's first data class, for flags that name none."""
    task = saving.read_config(run)["task"]
    if task not in TASKS:
        return {}
    names = {"model": task, "data": TASKS[task].data[0]}
    return {key: {"class_path": name, "init_args": {}} for key, name in names.items()}


def check_data_class(task: str, data: str | None) -> None:
    """Refuse none, or one of ours that is for another task."""
    fitting = TASKS[task].data
    if data not in fitting and (data is None or data in odeformer.__all__):
        raise UsageError(f"For {task}, --data must be one of: {', '.join(fitting)}.")


def fill_from_data(settings: Config, described: Config, accepted: Collection[str]) -> None:
    for name, value in described.items():
        if name not in accepted:
            continue
        given = settings.get(name)
        if given is not None and name == "image_size":
            given, value = list(as_size(given)), list(as_size(value))
        if given is not None and given != value:
            raise UsageError(
                f"The model has {name}={given}, but the data has {value}. Leave --model.{name} "
                "out, since the data sets it; a resumed run needs its own data."
            )
        settings[name] = value


def trains_a_part(settings: Config) -> bool:
    return bool(settings.get("lora") or settings.get("freeze"))


def inherit_settings(
    settings: Config, source: Model, folder: Path, accepted: Collection[str], same_task: bool
) -> None:
    """`--init`: the earlier model's shape, solver and optimiser, where the user gave none."""
    named = read_stored(folder).get("model", {})
    kept = ("optimizer", "schedule", *["lr"] * (same_task and not source.config.pretrained))
    optimizing = {"optimizer": "adamw", "schedule": "cosine"} if source.config.pretrained else {}
    optimizing |= {k: v for k, v in named.get("init_args", {}).items() if k in kept}
    head = new_head(source, classifies="num_classes" in accepted)
    for name, value in (source.settings | head | optimizing).items():
        if name in accepted and name not in (*SIZES, "dropout"):
            settings.setdefault(name, value)
    if source.config.pretrained and "lr" in accepted and "lr" not in settings:
        settings["lr"] = _PARTIAL_RATE if trains_a_part(settings) else _PRETRAINED_RATE
        print(f"For a pretrained model, using --model.lr {settings['lr']}")
    if "causal" in accepted:
        settings.setdefault("causal", ode_transformers(source)[0].causal)
    settings["solver"] = merged(asdict(source.solver), settings.get("solver") or {})


def refuse_changes(stored: Config, now: Config, folder: Path) -> None:
    old: dict[str, Any] = {"class": stored["class_path"], **stored["init_args"]}
    new: dict[str, Any] = {"class": now["class_path"], **now["init_args"]}
    for settings in (old, new):
        if isinstance(side := settings.get("image_size"), int):
            settings["image_size"] = [side, side]
        settings |= {f"solver.{k}": v for k, v in (settings.pop("solver", None) or {}).items()}
    changed = [
        f"model.{name} was {value}, not {new.get(name)}"
        for name, value in old.items()
        if new.get(name) != value and name not in _FREE_ON_RESUME
    ]
    if changed:
        raise UsageError(
            f"--resume cannot change the model: {'; '.join(changed)}. Leave that out, or start "
            f"from these weights with --init {folder} and another --out."
        )
