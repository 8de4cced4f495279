"""`odeformer fit`."""

import itertools
import os
import pickle
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TextIO

import lightning
import torch
import yaml
from lightning.pytorch.callbacks import ProgressBar

import odeformer
from odeformer.cli.arguments import take_dotted
from odeformer.cli.builder import Builder
from odeformer.cli.config import LIMITS, Config, layered, read_stored, require_named
from odeformer.cli.progress import Progress
from odeformer.cli.start import (
    describe_to_model,
    fill_adjoint_recipe,
    inherit_settings,
    refuse_changes,
)
from odeformer.data.base import Data
from odeformer.models import saving
from odeformer.models.base import solving_parts
from odeformer.models.transfer import transfer
from odeformer.training.run_folder import CHECKPOINT, RunFolder, holds_run
from odeformer.training.text_task import TextTask

_DESCRIPTION = """Train a model into a run folder. --model is ImageClassification,
LanguageModeling, MaskedLanguageModeling, TextClassification or Translation. --data is ImageFolder,
Digits, FashionMNIST, CIFAR10, CIFAR100, TextCorpus, LabelledText or ParallelText. Either also takes
the import path of your own class. For a class's settings: --model.help NAME, --data.help NAME."""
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
    task, data = _build(builder, config, stored, out, fresh=checkpoint is None)

    trainer_config = config.setdefault("trainer", {})
    if all(trainer_config.get(limit) in (None, -1) for limit in (*LIMITS, "max_time")):
        trainer_config |= task.budget
    folder = RunFolder(out, config)
    trainer = _trainer(builder.trainer_settings(config), folder, data)
    weights = sum(p.numel() for p in task.parameters())
    if trainer.is_global_zero:
        print(f"Training {weights:,} parameters into {out}")
    trainer.fit(task, datamodule=data, ckpt_path=checkpoint, weights_only=True)
    if trainer.is_global_zero and folder.best:
        figures = ", ".join(f"{name} {value:.4g}" for name, value in folder.best.items())
        print(f"The best model is in {out}. On validation data: {figures}")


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
    config = builder.given(argv, stored)
    flags = {name: config.pop(name, None) for name in ("out", "resume", "print_config")}
    if flags["resume"]:
        if not flags["out"]:
            raise ValueError("--resume needs --out, the folder of the run to go on with.")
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
        raise ValueError("Give --model and --data, or a --config file. See: odeformer fit --help")
    if "model" in config and issubclass(builder.find(config["model"]), TextTask):
        fill_adjoint_recipe(config["model"]["init_args"])
    return config, stored, flags


def _check_folder(out: Path, resume: bool) -> None:
    nearest = next(path for path in (out, *out.resolve().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ValueError(f"Cannot write to {out}: {nearest} is a file or read-only. Change --out.")
    if not _first_process() or not holds_run(out):
        return
    if not resume:
        raise ValueError(
            f"{out} already holds a run. Add --resume to go on with it, or choose another --out."
        )
    if not read_stored(out):
        raise ValueError(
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
        raise ValueError(
            f"{path} is damaged, or holds more than weights and plain values. Delete it to start "
            f"afresh, or start from the run's model with --init {out} and another --out."
        ) from None
    return path


def _build(
    builder: Builder, config: Config, stored: Config, out: Path, fresh: bool
) -> tuple[Any, Any]:
    """The task and the data. The config is completed in place, to be stored."""
    kind = builder.find(config["model"])
    fitting = getattr(kind, "data_classes", None)
    name = config.get("data", {}).get("class_path")
    if fitting and name not in fitting and (name is None or name in odeformer.__all__):
        raise ValueError(f"For {kind.__name__}, --data must be one of: {', '.join(fitting)}.")
    data = builder.build("data", config) if name else None

    source = odeformer.load(config["init"]) if config.get("init") and fresh else None
    trained = stored and (out / saving.WEIGHTS).exists()
    if isinstance(data, Data) and trained and saving.read_config(out)["task"] in saving.MODELS:
        data.adopt(odeformer.load(out))
    elif isinstance(data, Data) and source is not None:
        data.adopt(source, classes=False)
    accepted = builder.resolved({"model": config["model"]})["model"]["init_args"]
    settings = config["model"]["init_args"]
    if source is not None:
        inherit_settings(settings, source, accepted)
    if hasattr(data, "describe"):
        describe_to_model(settings, data.describe(), accepted)  # type: ignore[union-attr]
    config |= {k: v for k, v in builder.resolved(config).items() if k in ("model", "data")}

    task = builder.build("model", config)
    if "solver" in accepted and solving_parts(task):
        config["model"]["init_args"]["solver"] = asdict(task.solver)
    if stored:
        refuse_changes(stored["model"], config["model"], out)
    if source is not None:
        if isinstance(data, Data):
            data.equip(task.model)
        transfer(source, task.model)
        config["init"] = str(Path(config["init"]).resolve())
    if isinstance(data, Data) and "path" in config["data"]["init_args"]:
        config["data"]["init_args"]["path"] = str(data.path.absolute())  # type: ignore[attr-defined]
    return task, data


def _trainer(settings: dict[str, Any], folder: RunFolder, data: Any) -> lightning.Trainer:
    """The user's loggers and callbacks come on top of ours."""
    callbacks = [*_as_list(settings.pop("callbacks", None)), folder]
    loggers = [folder.metrics, *_as_list(settings.pop("logger", None))]
    settings.pop("enable_checkpointing", None)  # a run folder always has its checkpoint
    own_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    if settings.get("enable_progress_bar", True) and not own_bar:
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
