"""`odeformer fit`."""

import itertools
import os
import pickle
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO

import lightning
import torch
import yaml
from lightning.pytorch.callbacks import ProgressBar

from odeformer.cli.announce import announce_baseline, announce_data
from odeformer.cli.arguments import take_dotted
from odeformer.cli.assembly import assemble
from odeformer.cli.builder import FLAGS, Builder
from odeformer.cli.config import LIMITS, Config, layered, read_stored, require_named
from odeformer.cli.progress import Progress
from odeformer.cli.start import fill_adjoint_recipe, fill_recipe, usual_classes
from odeformer.data.base import Data
from odeformer.errors import UsageError
from odeformer.files import require_writable
from odeformer.models.registry import TASKS
from odeformer.training.run_folder import CHECKPOINT, RunFolder, holds_run
from odeformer.training.text_task import TextTask

_DATA = dict.fromkeys(name for entry in TASKS.values() for name in entry.data)
_DESCRIPTION = f"""Train a model into a run folder. --model is one of {", ".join(TASKS)}. --data is
one of {", ".join(_DATA)}. Either also takes the import path of your own class. For a class's
settings: --model.help NAME, --data.help NAME."""
_LONG_EPOCH = 1000  # batches; validation comes at least this often


def run(arguments: Namespace) -> None:
    fit(arguments.rest, arguments.stdout)


def fit(argv: Sequence[str], stdout: TextIO) -> None:
    builder = Builder("fit", _DESCRIPTION)
    if any(word in ("-h", "--help") or ".help" in word.partition("=")[0] for word in argv):
        sys.stdout = stdout  # restored by `main`
    config, stored, flags = _configure(builder, argv)
    if flags["print_config"]:
        yaml.safe_dump(builder.resolved(config), stdout, sort_keys=False, allow_unicode=True)
        return
    out = Path(flags["out"]).expanduser() if flags["out"] else new_folder("run")
    _check_folder(out, flags["resume"])
    seed = config.get("seed_everything", 0)
    if seed is not False:
        seed = None if seed is True else seed
        config["seed_everything"] = lightning.seed_everything(seed, workers=True, verbose=False)
    checkpoint = _checkpoint(out) if flags["resume"] else None
    task, data = assemble(builder, config, stored, out, fresh=checkpoint is None)

    trainer_config = config.setdefault("trainer", {})
    if all(trainer_config.get(limit) in (None, -1) for limit in (*LIMITS, "max_time")):
        trainer_config |= task.budget
    folder = RunFolder(out, config)
    trainer = _trainer(builder.trainer_settings(config), folder, data)
    weights = sum(p.numel() for p in task.parameters())
    if isinstance(data, Data):
        record = announce_data(data, out, bool(stored), trainer.is_global_zero)
        trainer.callbacks.insert(0, record)  # type: ignore[attr-defined]
    if trainer.is_global_zero:
        print(f"Training {weights:,} parameters into {out}")
    trainer.fit(task, datamodule=data, ckpt_path=checkpoint, weights_only=True)
    if trainer.is_global_zero and folder.best:
        figures = ", ".join(f"{name} {value:.4g}" for name, value in folder.best.items())
        print(f"The best model is in {out}. On validation data: {figures}")
        announce_baseline(task, folder.best)


def new_folder(stem: str) -> Path:
    """A folder under runs/ that holds nothing yet; the same one for every device's process."""
    if _first_process():
        names = (Path("runs", f"{stem}-{n}" if n > 1 else stem) for n in itertools.count(1))
        os.environ["ODEFORMER_OUT"] = str(next(name for name in names if not name.exists()))
    return Path(os.environ.get("ODEFORMER_OUT", f"runs/{stem}"))


def _first_process() -> bool:
    names = ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")
    return all(os.environ.get(name, "0") == "0" for name in names)


def _configure(builder: Builder, argv: Sequence[str]) -> tuple[Config, Config, Config]:
    """The config so far, the stored one if this is a resume, and `fit`'s own flags."""
    stored: Config = {}
    if "--resume" in argv:
        out = take_dotted(argv, "--out", builder.parser)[1].get("")
        stored = {} if out is None else read_stored(Path(str(out)).expanduser())
    if not stored and (init := take_dotted(argv, "--init", builder.parser)[1].get("")):
        config = builder.given(argv, usual_classes(Path(str(init)).expanduser()))
    else:
        config = builder.given(argv, stored)
    flags = {name: config.pop(name, None) for name in FLAGS}
    if flags["resume"]:
        if not flags["out"]:
            raise UsageError("--resume needs --out, the folder of the run to go on with.")
        stored = read_stored(Path(flags["out"]).expanduser())
        for key in ("model", "data"):
            require_named(stored, config, key, flags["out"])
        if lost := set(stored.pop("left_out", ())) - set(config.get("trainer", {})):
            warnings.warn(
                f"The run's trainer.{', trainer.'.join(sorted(lost))} names classes, which are "
                "never imported on a file's word. Give it again to keep it.",
                stacklevel=1,
            )
        config = layered(stored, config)
    if "model" not in config and not flags["print_config"]:
        raise UsageError("Give --model and --data, or a --config file. See: odeformer fit --help")
    if "model" in config and issubclass(builder.find(config["model"]), TextTask):
        fill_adjoint_recipe(config["model"]["init_args"])
    if "model" in config and not stored and not config.get("init"):
        fill_recipe(config["model"], builder.find(config["model"]), flags["recipe"])
    elif flags["recipe"] == "recommended":
        warnings.warn("--recipe is for new runs. This one keeps its own settings.", stacklevel=1)
    return config, stored, flags


def _check_folder(out: Path, resume: bool) -> None:
    require_writable(out)
    if not _first_process() or not holds_run(out):
        return
    if not resume:
        raise UsageError(
            f"{out} already holds a run. Add --resume to go on with it, or choose another --out."
        )
    if not read_stored(out):
        raise UsageError(
            f"{out} has no config.yaml, so its training cannot go on. To start from its model, "
            f"give --init {out} and another --out."
        )


def _checkpoint(out: Path) -> Path | None:
    path = out / CHECKPOINT
    if not path.exists():
        return None
    try:
        torch.load(path, map_location="meta", weights_only=True)
    except (RuntimeError, OSError, EOFError, KeyError, IndexError, pickle.UnpicklingError):
        raise UsageError(
            f"{path} is damaged, or holds more than weights and plain values. Delete it to start "
            f"afresh, or start from the run's model with --init {out} and another --out."
        ) from None
    return path


def _trainer(settings: dict[str, Any], folder: RunFolder, data: Any) -> lightning.Trainer:
    """The user's loggers and callbacks come on top of ours."""
    callbacks = [*_as_list(settings.pop("callbacks", None)), folder]
    loggers = [folder.metrics, *_as_list(settings.pop("logger", None))]
    settings.pop("enable_checkpointing", None)  # a run folder always has its checkpoint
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
        if batches > _LONG_EPOCH and not {"val_check_interval", "check_val_every_n_epoch"} & {
            *settings
        }:
            defaults |= {"val_check_interval": _LONG_EPOCH, "check_val_every_n_epoch": None}
    return lightning.Trainer(**(defaults | settings), callbacks=callbacks, logger=loggers)


def _as_list(value: Any) -> list[Any]:
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list) else [value]
