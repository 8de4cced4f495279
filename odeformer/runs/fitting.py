"""Training into a run folder."""

import logging
from collections import Counter
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import lightning
from lightning.pytorch.callbacks import ProgressBar

from odeformer import migrations
from odeformer.errors import UsageError
from odeformer.files.safe import remove_leftovers
from odeformer.runs import resuming, trials
from odeformer.runs.assembly import Assembly
from odeformer.runs.best_model import BestModel
from odeformer.runs.checkpoints import Checkpoints
from odeformer.runs.config import CLASSES, Config, class_of, layered, tidied
from odeformer.runs.folder import (
    CHECKPOINT,
    CONFIG,
    FILES,
    RACE,
    SEEN,
    SUMMARY,
    Folder,
    first_process,
)
from odeformer.runs.log import Log, Plot
from odeformer.runs.run import data_path, trainer_objects, usual_classes
from odeformer.runs.stopping import reporting_stops
from odeformer.tasks.common.data import Data
from odeformer.training.sharding import check_shardable
from odeformer.transformer import saving

_EARLIER = ("init", "teacher")
KEYS = ("seed_everything", "trainer", *CLASSES, *_EARLIER, "teacher_share", "check")
_LONG_EPOCH = 1000  # batches; validation comes at least this often


def fit(
    config: Config,
    out: str | PathLike[str],
    *,
    resume: bool = False,
    overwrite: bool = False,
    callbacks: Sequence[lightning.Callback] = (),
) -> None:
    """Train into a run folder, as `odeformer fit` does. `of.Run` and `of.load` open it.

    Args:
        config: What a file for `--config` holds: `model`, `data`, `trainer`, `init` and so on.
        out: The run folder.
        resume: Go on with the run that is there, if any. `config` then holds only what changes.
        overwrite: Replace a run that is there, or files with the names of a run's.
        callbacks: More of Lightning's, which are not stored.
    """
    folder, given = Folder(out), tidied(config)
    with folder.locked():
        resume = resume and folder.has(CONFIG)
        started = resume and (folder.has(CHECKPOINT) or folder.has(saving.WEIGHTS))
        config = whole_config(given, folder if resume else None)
        replaced = [] if resume else _in_the_way(folder, FILES, config, overwrite)
        checkpoint = resuming.checkpoint_in(folder) if resume else None
        if (seed := config["seed_everything"]) is not False:
            seed = None if seed is True else seed
            config["seed_everything"] = lightning.seed_everything(seed, workers=True, verbose=False)

        assembly = Assembly(config, folder if started else None)
        data = assembly.data
        if started:
            resuming.refuse_changes(folder, config, data)
        if not resume and isinstance(data, Data) and data.spec.tokenizer:
            replaced += _in_the_way(folder, [saving.TOKENIZER], config, overwrite)
        if resume and not folder.summary():
            replaced += _in_the_way(folder, [SEEN, SUMMARY], config, overwrite)
        if not resume and (len(assembly.choices) > 1 or CONFIG in replaced):
            replaced += _in_the_way(folder, [RACE], config, overwrite)

        fill_budget(config["trainer"], assembly.keywords.kind.budget)
        start = _Start(folder, config, data, replaced, started)
        shows = config["trainer"].get("enable_progress_bar", True)
        bars = [callback for callback in callbacks if shows and isinstance(callback, ProgressBar)]
        choice = trials.choose(assembly, folder, bars, start.take_folder, RACE in replaced)
        task = assembly.final_task(choice)
        log = Log(folder, folder.metrics() if started else [])
        ours: list[lightning.Callback] = [start]
        ours += [BestModel(folder, config["model"], started), Plot(folder, log, config)]
        trainer = _trainer(config["trainer"], folder, log, data, [*ours, *callbacks])
        check_shardable(task, trainer)  # before the other processes start
        with reporting_stops(trainer):
            trainer.fit(task, datamodule=data, ckpt_path=checkpoint, weights_only=True)


def whole_config(given: Config, resumed: Folder | None) -> Config:
    """With what follows from the run that it resumes or starts from."""
    if unknown := given.keys() - migrations.stamp(dict.fromkeys(KEYS)).keys():
        raise UsageError(f"A config has no key {min(unknown)}. It takes: {', '.join(KEYS)}.")
    if resumed is not None:
        config = resuming.resumed_config(resumed, given)
    else:
        init = given.get("init")
        config = layered(usual_classes(Path(init).expanduser()) if init else {}, given)
    if not class_of(config, "model"):
        raise UsageError("Give --model and --data, or a --config file. See: odeformer fit --help")
    return {"seed_everything": 0} | {key: config[key] for key in KEYS if key in config}


def _in_the_way(folder: Folder, names: Sequence[str], config: Config, overwrite: bool) -> list[str]:
    """The files that may go."""
    found = [name for name in names if folder.has(name)] if first_process() else []
    if found and not overwrite:
        if CONFIG in found:
            held, cure = "a run", "Add --resume to go on with it, choose another --out"
        else:
            held, cure = ", ".join(found), "Choose another --out"
        raise UsageError(f"{folder.path} already holds {held}. {cure}, or add --overwrite.")
    data, files = data_path(config), [(folder.path / name).resolve() for name in found]
    models = [Path(config[key]).expanduser().resolve() for key in _EARLIER if config.get(key)]
    if found and ((data and data.resolve() in files) or folder.path.resolve() in models):
        raise UsageError(f"The run reads what it would overwrite in {folder.path}. Change --out.")
    return found


def fill_budget(given: Config, budget: dict[str, int]) -> None:
    """For a run without a limit. `max_epochs: -1` asks for none; `max_steps: -1` is the default."""
    no_steps = given.get("max_steps") in (None, -1)
    if no_steps and given.get("max_epochs") is None and given.get("max_time") is None:
        for name, count in budget.items():
            given[name] = max(count, given.get(name.replace("max_", "min_")) or 0)
        flags = " ".join(f"--trainer.{name} {given[name]}" for name in budget)
        logging.getLogger(__name__).info(f"With no limit given, using {flags}")


def _trainer(
    given: Config, folder: Folder, log: Log, data: Any, callbacks: list[lightning.Callback]
) -> lightning.Trainer:
    """Our defaults where the user gave none. Their loggers and callbacks come on top of ours."""
    settings = trainer_objects(given)
    own, loggers = _as_list(settings.pop("callbacks", None)), settings.pop("logger", None)
    has_bar = any(isinstance(callback, ProgressBar) for callback in own)
    if has_bar or not settings.get("enable_progress_bar", True):
        callbacks = [callback for callback in callbacks if not isinstance(callback, ProgressBar)]
    saves = settings.pop("enable_checkpointing", None) is not False
    defaults: dict[str, Any] = {
        "callbacks": [*own, *callbacks, Checkpoints(folder, log, saves)],
        "logger": False if loggers is False else [log, *_as_list(loggers)],
        "default_root_dir": folder.path,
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
    return lightning.Trainer(**(defaults | settings))


def _as_list(value: Any) -> list[Any]:
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list) else [value]


class _Start(lightning.Callback):
    """Touches the folder only once training starts, so that a refused command changes nothing."""

    def __init__(
        self, folder: Folder, config: Config, data: Any, replaced: list[str], started: bool
    ) -> None:
        self.folder, self.config, self.replaced = folder, config, replaced
        self.unused = resuming.trainer_objects_in(folder.config()) if started else {}
        self.record = None
        if isinstance(data, Data) and not (started and folder.seen()):
            self.record = _summary(data), [data.seen(), *filter(None, data.ancestors_saw)]

    def take_folder(self) -> None:
        """Its config is all that --resume needs."""
        remove_leftovers(self.folder.path)
        while self.replaced:
            (self.folder.path / self.replaced.pop(0)).unlink()
        self.folder.store_config(self.config | {"trainer": self.unused | self.config["trainer"]})

    def on_train_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero:
            self.take_folder()
            if self.record is not None:
                self.folder.store_record(*self.record)


def _summary(data: Data) -> dict[str, Any]:
    summary: dict[str, Any] = {"train": 0, "val": 0, "test": 0}
    summary |= {part: len(data.part(part)) for part in data.part_names}
    summary |= {"left_out": data.report.left_out, "notes": data.report.reasons}
    if data.class_counts("train") is not None:
        classes: Counter[str] = Counter()
        for part in data.part_names:
            classes.update(data.class_counts(part))
        summary["classes"] = dict(classes)
    if data.report.columns:
        summary["columns"] = data.report.columns
    digests = {part: data.digest(part) for part in data.part_names}
    return summary | {"split": data.split, "digests": digests}
