"""`fit`'s trainer: our defaults, where the user gave no setting."""

import warnings
from collections.abc import Mapping
from typing import Any

import lightning
from lightning.pytorch.callbacks import ProgressBar

from odeformer.cli.config import LIMITS, Config
from odeformer.cli.progress import Progress
from odeformer.cli.resuming import validation_differs
from odeformer.data.base import Data
from odeformer.training.best_model import BestModel
from odeformer.training.run_folder import RunFolder

_LONG_EPOCH = 1000  # batches; validation comes at least this often
_ALWAYS = {"enable_checkpointing": "checkpoint.ckpt", "logger": "metrics.csv"}


def fill_budget(given: Config, budget: Mapping[str, int]) -> None:
    """For a run without a limit. `max_epochs: -1` asks for none; `max_steps: -1` is the default."""
    no_steps = given.get("max_steps") in (None, -1)
    if no_steps and given.get("max_epochs") is None and given.get("max_time") is None:
        for name, count in budget.items():
            given[name] = max(count, given.get(name.replace("max_", "min_")) or 0)
        flags = " ".join(f"--trainer.{name} {given[name]}" for name in LIMITS if name in budget)
        print(f"With no limit given, using {flags}")


def make_trainer(
    given: Config, built: dict[str, Any], folder: RunFolder, data: Any
) -> lightning.Trainer:
    """`built` is `given` with its objects. The user's loggers and callbacks come on top of ours."""
    for name, file in _ALWAYS.items():
        if given.get(name) is False:
            warnings.warn(f"A run has its {file} despite --trainer.{name} false.", stacklevel=2)
    settings = {name: built[name] for name in built if name not in (*_ALWAYS, "callbacks")}
    loggers = [folder.metrics, *_as_list(built.get("logger"))]
    best = BestModel(folder.folder, folder.config["model"], validation_differs(data, folder.folder))
    callbacks = [*_as_list(built.get("callbacks")), best, folder]
    has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    if settings.get("enable_progress_bar", True) and not has_bar:
        callbacks.append(Progress())
    defaults: dict[str, Any] = {
        "default_root_dir": folder.folder,
        "num_sanity_val_steps": 0,
        "enable_model_summary": False,
        "log_every_n_steps": 10,
    }
    if isinstance(data, Data):
        batches = len(data.part("train")) // data.batch_size
        defaults["log_every_n_steps"] = max(1, min(10, batches, settings.get("max_steps", 10)))
        chosen = "val_check_interval" in settings or "check_val_every_n_epoch" in given
        if batches > _LONG_EPOCH and not chosen:
            defaults |= {"val_check_interval": _LONG_EPOCH, "check_val_every_n_epoch": None}
    return lightning.Trainer(**(defaults | settings), callbacks=callbacks, logger=loggers)


def _as_list(value: Any) -> list[Any]:
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list) else [value]
