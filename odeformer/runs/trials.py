"""`auto`: training each choice that the data leaves open for a short while, to take the best."""

import hashlib
import json
import logging
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import lightning
from lightning.pytorch.callbacks import Timer

from odeformer.files.safe import write_text
from odeformer.runs.assembly import Assembly
from odeformer.runs.config import Config
from odeformer.runs.folder import RACE, Folder, first_process
from odeformer.runs.stopping import reporting_stops
from odeformer.tasks.common.data import Data
from odeformer.training.trials import Trial

_SHARE = 0.42  # of the updates that follow, so that the trials take under a third of the run
_FEWEST_UPDATES = 25  # from which a trial tells anything
_MOST_UPDATES = 2000
_AS_IN_THE_RUN = ("accelerator", "precision", "inference_mode")
_log = logging.getLogger(__name__)


def choose(
    assembly: Assembly,
    folder: Folder,
    bars: Sequence[lightning.Callback],
    begin: Callable[[], None],
    afresh: bool,
) -> Config:
    """The settings to train with. `begin` is called before the folder is first written to."""
    trials, config = assembly.trials, assembly.config
    if trials is None or trials.count < 2:
        return trials.candidates[0] if trials else {}
    key = _key(assembly)
    done = [] if afresh else _stored_trials(folder, key)
    limit = _limit(config["trainer"], assembly.data, trials.count)
    if len(done) < trials.count and (limit is None or not _runs_alone(config["trainer"])):
        reason = "The run is too short" if limit is None else "Several processes have started"
        if first_process():
            flags = trials.flags(trials.candidates[0])
            _log.info(f"{reason} for trials. Using what the data suggests: {flags}")
        return trials.candidates[0]

    while len(done) < trials.count:
        assert limit is not None
        choice = trials.next(done)
        _log.info(f"Trial {len(done) + 1} of {trials.count}: {trials.flags(choice)}")
        done.append(choice | _metrics(assembly, choice, limit, bars, begin))
        _log.info(f"  On validation data: {trials.metric} {done[-1][trials.metric]:.4g}")
        write_text(folder.path / RACE, json.dumps({"key": key, "trials": done}, indent=2) + "\n")
    best = trials.pick(done)
    choice = next(choice for choice in trials.candidates if choice.items() <= best.items())
    if first_process():
        _log.info(f"Chose {trials.flags(choice)}")
    return choice


def _metrics(
    assembly: Assembly,
    choice: Config,
    limit: Config,
    bars: Sequence[lightning.Callback],
    begin: Callable[[], None],
) -> dict[str, float]:
    task, data, trials = assembly.task(choice), assembly.data, assembly.trials
    given = assembly.cli.trainer_objects(assembly.config["trainer"])
    loader = data.val_dataloader()
    batches = min(len(loader), math.ceil(trials.validated / loader.batch_size))
    trainer = lightning.Trainer(
        **{name: given[name] for name in _AS_IN_THE_RUN if name in given},
        **trials.prepare_trial(task, choice, limit),
        devices=_first_device(given.get("devices")),
        logger=False,
        callbacks=[*bars],
        enable_progress_bar=bool(bars),
        enable_checkpointing=False,
        enable_model_summary=False,
        limit_val_batches=0,
    )
    begin()
    with reporting_stops(trainer, at_once=True):
        trainer.fit(task, datamodule=data)
        trainer.limit_val_batches = batches
        (metrics,) = trainer.validate(task, datamodule=data, verbose=False)
    count = min(len(loader.dataset), batches * loader.batch_size)
    scores = {name: metrics[f"val/{name}"] for name in (trials.metric, "loss")}
    return scores | {"count": count, "updates": trainer.global_step}


def _first_device(devices: Any) -> Any:
    """Of `--trainer.devices`, which may name them, as [2,3] and "2,3" do."""
    if isinstance(devices, str) and "," in devices:
        devices = [int(number) for number in devices.split(",") if number.strip()]
    return devices[:1] if isinstance(devices, list) else 1


def _limit(given: Config, data: Any, trials: int) -> Config | None:
    """The trainer's, for one trial. None if that would be too short."""
    steps, epochs = (given.get(name) or -1 for name in ("max_steps", "max_epochs"))
    counts = [n for n in (steps, epochs * len(data.train_dataloader())) if n > 0]
    updates = int(min([_MOST_UPDATES, *[_SHARE * n / trials for n in counts]]))
    limit: Config = {"max_steps": updates}
    if given.get("max_time"):
        seconds = _SHARE * (Timer(given["max_time"]).time_remaining() or 0) / trials
        limit = (limit if counts else {"max_epochs": -1}) | {"max_time": {"seconds": seconds}}
        updates = updates if seconds >= 1 else 0
    return limit if updates >= _FEWEST_UPDATES else None


def _runs_alone(trainer: Config) -> bool:
    """Lightning starts the other devices' processes later, and they read the result."""
    launched = int(os.environ.get("WORLD_SIZE", os.environ.get("SLURM_NTASKS", 1))) > 1
    return not launched and (trainer.get("num_nodes") or 1) == 1


def _key(assembly: Assembly) -> str:
    """Stored trials serve only the same settings on the same data."""
    config, data = assembly.config, assembly.data
    limits = [config["trainer"].get(name) for name in ("max_steps", "max_epochs", "max_time")]
    model = assembly.completed({})
    digests = [data.digest(part) for part in data.part_names] if isinstance(data, Data) else []
    facts = [
        model,
        config.get("data"),
        config["seed_everything"],
        config.get("check"),
        limits,
        digests,
    ]
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def _stored_trials(folder: Folder, key: str) -> list[Trial]:
    try:
        stored = json.loads((folder.path / RACE).read_bytes())
        return stored["trials"] if stored["key"] == key else []
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return []
