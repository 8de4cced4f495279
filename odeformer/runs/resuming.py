"""A resumed run is the run that was stopped. Whatever would make it another is refused."""

import re
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

from odeformer import internals, migrations
from odeformer.errors import UsageError
from odeformer.integrate.solver import Solver
from odeformer.runs.checkpoints import STOPPING
from odeformer.runs.cli import CLI, OBJECTS
from odeformer.runs.config import (
    CLASSES,
    Config,
    as_list,
    layered,
    names_a_class,
    require_named,
    settings_of,
)
from odeformer.runs.folder import CHECKPOINT, Folder, read_checkpoint
from odeformer.runs.run import Run
from odeformer.tasks.common.data import Data

_LIMITS = ("max_epochs", "max_steps")
_OBJECTS = ("callbacks", "logger", "plugins", "profiler", "strategy", "accelerator")
# Those of Lightning's callbacks that end or change the training.
_STEERING = re.compile(
    r"lightning\.[\w.]*(EarlyStopping|Timer|Scheduler|Averaging|Finetuning|Pruning|Finder)"
)
_FREE = {"model.watch", "model.compile", "model.solver.gradient"}
_FREE |= {"data.batch_size", "data.workers", "data.num_workers"}
_PARTS = {"train": "training", "val": "validation", "test": "test"}


def resumed_config(folder: Folder, given: Config) -> Config:
    """`given` on top of the stored config, from which no class is imported."""
    stored = folder.config()
    for key in CLASSES:
        require_named(stored, given, key, folder.path)
    if stored.get("check") and not given.get("check"):
        raise UsageError(
            f"{folder.path} was trained with a checker, which is never imported on a file's word. "
            f"If you trust it, add: --check {stored['check']}"
        )
    trainer = stored["trainer"]
    objects = trainer_objects_in(stored)
    for key in OBJECTS:
        if key in stored and key not in given and not _is_torchs_own(stored[key]):
            raise UsageError(
                f"{folder.path} names a class or a function for its {key}, which is never imported "
                f"on a file's word. If you trust it, give --{key} and its settings again."
            )
    _require_callbacks(folder, objects, given["trainer"])
    if lost := [name for name in objects if name not in given["trainer"]]:
        warnings.warn(
            f"The run's trainer.{', trainer.'.join(lost)} names classes, which are never imported "
            "on a file's word. Give it again to keep it.",
            stacklevel=3,
        )
    new_limit = any(name in given["trainer"] for name in _LIMITS)
    for name in [*objects, *(_LIMITS if new_limit else ())]:
        trainer.pop(name, None)
    config = layered(stored, given)
    if config.get("seed_everything") is True:  # and the run has drawn one
        config["seed_everything"] = stored["seed_everything"]
    for name, value in stored["model"]["init_args"].items():
        if config["model"]["init_args"].get(name) == "auto":  # and the run has chosen
            config["model"]["init_args"][name] = value
    return config


def _require_callbacks(folder: Folder, stored: Config, given: Config) -> None:
    """Without one that ends or changes the training, another run would go on."""
    if "callbacks" not in stored or given.get("callbacks", True) in (None, []):
        return
    checkpoint = checkpoint_in(folder)
    stopping = read_checkpoint(checkpoint).get(STOPPING, ()) if checkpoint else ()
    for name in sorted(_callback_names(stored) - _callback_names(given)):
        if _STEERING.fullmatch(name) or name.rpartition(".")[2] in stopping:
            raise UsageError(
                f"{folder.path} was trained with {name}, which ends or changes the training, and "
                "is never imported on a file's word. Give --trainer.callbacks again, or to go on "
                "without any, --trainer.callbacks null."
            )


def _callback_names(trainer: Config) -> set[str]:
    callbacks = as_list(trainer.get("callbacks"))
    return {str(one.get("class_path") if isinstance(one, dict) else one) for one in callbacks}


def _is_torchs_own(section: Config) -> bool:
    """One of its optimisers or schedules, with settings that can name nothing to import."""
    module, _, name = section["class_path"].rpartition(".")
    values = internals.leaves(section.get("init_args", {}))
    plain = not any(isinstance(value, str) and "." in value for value in values)
    plateau = (module, name) == ("lightning.pytorch.cli", "ReduceLROnPlateau")
    return plain and (module in ("torch.optim", "torch.optim.lr_scheduler") or plateau)


def trainer_objects_in(config: Config) -> Config:
    return {name: value for name, value in config["trainer"].items() if _is_object(name, value)}


def _is_object(name: str, value: object) -> bool:
    if name in _OBJECTS and isinstance(value, str):
        return not value.isidentifier()
    return names_a_class(value) or (name in _OBJECTS and isinstance(value, dict | list))


def checkpoint_in(folder: Folder) -> Path | None:
    path = folder.path / CHECKPOINT
    if not path.exists():
        return None
    read_checkpoint(
        path,
        f"Delete it to start afresh, or start from the run's model with --init {folder.path} and "
        "another --out.",
    )
    return path


def refuse_other_settings(cli: CLI, checkpoint: Path, stored: Config, config: Config) -> None:
    """A checkpoint's weights and optimiser would overrule them in silence."""
    before = {"model": config["model"] | {"init_args": settings_of(config, "model") | stored}}
    if changes := _changes(cli, before, config, "model"):
        raise UsageError(
            f"--ckpt_path goes on with the model of {checkpoint}: {'; '.join(changes)}. Leave that "
            "out, or start from a run's weights with --init."
        )


def refuse_changes(cli: CLI, folder: Folder, config: Config, data: Any) -> None:
    stored = folder.config()
    if changes := _changes(cli, stored, config, "model"):
        _refuse(folder, "the model", changes)
    if config["seed_everything"] != stored.get("seed_everything"):
        _refuse(folder, "the seed", [f"it was {stored.get('seed_everything')}"])
    if config.get("init") and _is_another_start(stored, Path(config["init"])):
        _refuse(folder, "the first weights", [f"--init was {stored.get('init')}"])
    for key in OBJECTS:
        if config.get(key) != stored.get(key):
            _refuse(folder, f"the {key}", [f"it was {stored.get(key, 'that of the task')}"])
    if config.get("check") != stored.get("check"):
        _refuse(folder, "how the best model is chosen", [f"--check was {stored.get('check')}"])
    before, now = (each["trainer"].get("limit_val_batches") for each in (stored, config))
    if before != now and folder.best():
        _refuse(folder, "how the best model is chosen", [f"limit_val_batches was {before}"])
    changes = _changes(cli, stored, config, "data")
    if isinstance(data, Data):  # which is known by its content, wherever it lies
        changes = [change for change in changes if not change.startswith("data.path ")]
        changes = changes or _changed_parts(folder, config, data)
    elif changes and folder.best() and _reopened(folder, config).gives_stored_loss(data):
        changes = []  # a user's own module, whose files have moved
    if changes:
        _refuse(folder, "the data", changes)


def _is_another_start(stored: Config, init: Path) -> bool:
    """The first one may have moved. Frozen weights are checked by their content."""
    first, settings = stored.get("init"), stored["model"]["init_args"]
    if first is None:
        return True
    moved = not Path(first).exists() or settings.get("lora") or settings.get("freeze")
    return not moved and init.expanduser().resolve() != Path(first).resolve()


def _changes(cli: CLI, stored: Config, config: Config, key: str) -> list[str]:
    old, new = stored.get(key, {}), config.get(key, {})
    if old.get("class_path") != new.get("class_path"):
        return [f"--{key} was {old.get('class_path')}, not {new.get('class_path')}"]
    if not old:
        return []
    old, new = (_flat(cli.completed(key, each["init_args"])) for each in (old, new))
    changed = [name for name in old if old[name] != new.get(name) and f"{key}.{name}" not in _FREE]
    return [f"{key}.{name} was {old[name]}, not {new.get(name)}" for name in changed]


def _flat(settings: Config) -> Config:
    if isinstance(side := settings.get("image_size"), int):
        settings["image_size"] = [side, side]
    solver = asdict(Solver(**settings.pop("solver", None) or {}))
    return settings | {f"solver.{name}": value for name, value in solver.items()}


def _changed_parts(folder: Folder, config: Config, data: Data) -> list[str]:
    if digests := folder.summary().get("digests"):
        now = {part: data.digest(part) for part in data.part_names}
        changed = [name for part, name in _PARTS.items() if digests.get(part) != now.get(part)]
        return [f"its {name} part differs" for name in changed]
    if data.holds_out and folder.best():
        _reopened(folder, config)  # which refuses data that no longer gives the stored loss
    elif data.can_change:
        warnings.warn(
            f"{folder.path} kept no record of its data, which is taken to be unchanged.",
            stacklevel=4,
        )
    return []


def _reopened(folder: Folder, config: Config) -> Run:
    return Run(folder.path, migrations.stamp({key: config[key] for key in CLASSES}))


def _refuse(folder: Folder, what: str, changes: list[str]) -> NoReturn:
    raise UsageError(
        f"--resume cannot change {what}: {'; '.join(changes)}. Put that back, or start from the "
        f"run's weights with --init {folder.path} and another --out."
    )
