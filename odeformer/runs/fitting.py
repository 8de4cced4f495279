"""Training into a run folder."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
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
from odeformer.runs.classes import classes_of, configs_in, usual_classes
from odeformer.runs.cli import CLI, OBJECTS, OPTIONS
from odeformer.runs.config import (
    CLASSES,
    Config,
    as_list,
    class_of,
    data_path,
    layered,
    settings_of,
    tidied,
)
from odeformer.runs.folder import (
    CONFIG,
    FILES,
    RACE,
    SEEN,
    SUMMARY,
    Folder,
    first_process,
    read_checkpoint,
    run_around,
)
from odeformer.runs.log import Log, Plot
from odeformer.runs.run import Run
from odeformer.runs.scoring import settings_in
from odeformer.runs.stopping import reporting_stops
from odeformer.tasks.common.data import Data
from odeformer.training.sharding import check_shardable
from odeformer.transformer import saving

_EARLIER = ("init", "teacher")
KEYS = ("seed_everything", "trainer", *CLASSES, *OBJECTS, *_EARLIER, *OPTIONS, "check")
_LONG_EPOCH = 1000  # batches; validation comes at least this often


def fit(
    config: Config,
    out: str | PathLike[str],
    *,
    resume: bool = False,
    overwrite: bool = False,
    callbacks: Sequence[lightning.Callback] = (),
) -> Run:
    """Train into a run folder, as `odeformer fit` does, and open that.

    Args:
        config: What a file for `--config` holds: `model`, `data`, `trainer`, `init` and so on. A
            class may stand wherever the name of one does.
        out: The run folder.
        resume: Go on with the run that is there, if any. `config` then holds only what changes.
        overwrite: Replace a run that is there, or files with the names of a run's.
        callbacks: More of Lightning's, which are not stored.
    """
    given = tidied(config)
    job = Job(Folder(out), resume, overwrite, given.pop("ckpt_path", None), callbacks)
    whole = train(job, given)
    named = {key: whole[key] for key in (*CLASSES, "check") if whole.get(key)}
    return Run(out, migrations.stamp(named), lazy=True)


@dataclass
class Job:
    """Where a run goes and what it goes on from, which its config does not hold."""

    folder: Folder
    resume: bool = False
    overwrite: bool = False
    ckpt_path: str | PathLike[str] | None = None
    callbacks: Sequence[lightning.Callback] = ()

    @property
    def earlier(self) -> Folder | None:
        """The run that goes on: that of the folder, or the one that holds the checkpoint."""
        if self.resume and self.folder.has(CONFIG):
            return self.folder
        run = None if self.ckpt_path is None else run_around(Path(self.ckpt_path))
        return run if run is not None and run.has(CONFIG) else None

    def classes(self, args: Config | Sequence[str]) -> dict[str, str]:
        configs, earlier = configs_in(args), self.earlier
        init = next((config["init"] for config in reversed(configs) if config.get("init")), None)
        known = earlier.config() if earlier else usual_classes(init) if init else {}
        if self.resume and not known and not any("model" in config for config in configs):
            raise UsageError(
                f"{self.folder.path} holds no run to resume. Check --out, or give --model and "
                "--data."
            )
        return classes_of(configs, known)


def train(job: Job, args: Config | Sequence[str]) -> Config:
    """With a config or with flags. It gives the run's whole config."""
    with job.folder.locked():
        cli = FitCLI(job, args)
        with reporting_stops(cli.trainer):
            cli.trainer.fit(
                cli.model, datamodule=cli.datamodule, ckpt_path=cli.checkpoint, weights_only=True
            )
    return cli.whole


class FitCLI(CLI):
    """Builds the data, runs the task's trials, and builds the task and its trainer."""

    def __init__(self, job: Job, args: Config | Sequence[str]) -> None:
        self.job = job
        super().__init__(job.classes(args), args)

    def before_instantiate_classes(self) -> None:
        job, earlier = self.job, self.job.earlier
        self.whole = config = whole_config(self.given, earlier)
        self._in_place = earlier is not None and earlier.path.resolve() == job.folder.path.resolve()
        self._replaced = [] if self._in_place else self._in_the_way(FILES)
        if job.ckpt_path is None:
            self.checkpoint = resuming.checkpoint_in(job.folder) if self._in_place else None
        else:
            self.checkpoint = Path(job.ckpt_path).expanduser()
            read_checkpoint(self.checkpoint)
            stored = {} if earlier else settings_in(self, self.checkpoint)
            config["model"]["init_args"] = stored | settings_of(config, "model")
            resuming.refuse_other_settings(self, self.checkpoint, stored, config)
        if (seed := config["seed_everything"]) is not False:
            seed = None if seed is True else seed
            config["seed_everything"] = lightning.seed_everything(seed, workers=True, verbose=False)

    def instantiate_classes(self) -> None:
        folder, config, earlier = self.job.folder, self.whole, self.job.earlier
        trained = earlier is not None and (self.checkpoint or earlier.has(saving.WEIGHTS))
        assembly = Assembly(self, config, earlier if trained else None)
        self.datamodule = data = assembly.data
        if earlier is not None and trained:
            resuming.refuse_changes(self, earlier, config, data)
        replaced = self._replaced + self._also_in_the_way(assembly)
        fill_budget(config["trainer"], self.kinds["model"].budget)

        started = self._in_place and bool(trained)
        start = _Start(folder, config, data, replaced, started)
        shows = config["trainer"].get("enable_progress_bar", True)
        bars = [each for each in self.job.callbacks if shows and isinstance(each, ProgressBar)]
        choice = trials.choose(assembly, folder, bars, start.take_folder, RACE in replaced)
        self.model = assembly.final_task(choice)
        self._log = Log(folder, folder.metrics() if started else [])
        ours = [start, BestModel(folder, config["model"], started), Plot(folder, self._log, config)]
        self.trainer = self.instantiate_trainer(callbacks=[*ours, *self.job.callbacks])
        check_shardable(self.model, self.trainer)  # before the other processes start

    def instantiate_trainer(self, **ours: Any) -> lightning.Trainer:
        """Our defaults where the user gave none. Their loggers and callbacks add to ours."""
        given, folder, data = self.whole["trainer"], self.job.folder, self.datamodule
        settings, callbacks = self.trainer_objects(given), ours["callbacks"]
        own, loggers = as_list(settings.pop("callbacks", None)), settings.pop("logger", None)
        has_bar = any(isinstance(callback, ProgressBar) for callback in own)
        if has_bar or not settings.get("enable_progress_bar", True):
            callbacks = [each for each in callbacks if not isinstance(each, ProgressBar)]
        saves = settings.pop("enable_checkpointing", None) is not False
        defaults: dict[str, Any] = {
            "callbacks": [*own, *callbacks, Checkpoints(folder, self._log, saves)],
            "logger": False if loggers is False else [self._log, *as_list(loggers)],
            "default_root_dir": folder.path,
            "num_sanity_val_steps": 0,
            "enable_model_summary": False,
            "log_every_n_steps": 10,
        }
        if isinstance(data, Data):
            batches = data.epoch_batches
            defaults["log_every_n_steps"] = max(1, min(10, batches, settings.get("max_steps", 10)))
            chosen = "val_check_interval" in settings or "check_val_every_n_epoch" in given
            if batches > _LONG_EPOCH and not chosen:
                defaults |= {"val_check_interval": _LONG_EPOCH, "check_val_every_n_epoch": None}
        return lightning.Trainer(**(defaults | settings))

    def _in_the_way(self, names: Sequence[str]) -> list[str]:
        return _in_the_way(self.job.folder, names, self.whole, self.job.overwrite)

    def _also_in_the_way(self, assembly: Assembly) -> list[str]:
        """The files that only some runs write."""
        if self._in_place:
            return [] if self.job.folder.summary() else self._in_the_way([SEEN, SUMMARY])
        tokenized = isinstance(assembly.data, Data) and assembly.data.spec.tokenizer
        tried = (assembly.trials and assembly.trials.count > 1) or CONFIG in self._replaced
        names = {saving.TOKENIZER: tokenized, RACE: tried}
        return self._in_the_way([name for name, written in names.items() if written])


def whole_config(given: Config, resumed: Folder | None) -> Config:
    """With what follows from the run that it resumes or starts from."""
    if resumed is not None:
        config = resuming.resumed_config(resumed, given)
    else:
        config = layered(usual_classes(given["init"]) if given.get("init") else {}, given)
    if not class_of(config, "model"):
        raise UsageError("Give --model and --data, or a --config file. See: odeformer fit --help")
    kept = {key: config[key] for key in KEYS if config.get(key) is not None}
    return {"seed_everything": 0} | kept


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
