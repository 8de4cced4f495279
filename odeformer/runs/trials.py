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
from odeformer.runs.run import trainer_objects
from odeformer.runs.stopping import reporting_stops

Trial = dict[str, Any]  # a choice's settings, with its metrics on validation data

_SHARE = 0.42  # of the updates that follow, so that the trials take under a third of the run
_FEWEST_UPDATES = 25  # from which a trial tells anything
_MOST_UPDATES = 2000
_VALIDATED = 200  # examples, at least
_CHEAP_ATTENTION = 200  # cells, up to which `all` costs no more than `near`
_LEARNED = 0.05  # the accuracy below which only the loss can tell two trials apart
_LOSS_MARGIN = 0.8
_SOLVED = 0.9
_log = logging.getLogger(__name__)


def choose(
    assembly: Assembly,
    folder: Folder,
    bars: Sequence[lightning.Callback],
    begin: Callable[[], None],
    afresh: bool,
) -> Config:
    """The settings to train with. `begin` is called before the folder is first written to."""
    choices, config = assembly.choices, assembly.config
    if len(choices) < 2:
        return choices[0] if choices else {}
    key = _key(assembly)
    trials = [] if afresh else _stored_trials(folder, key)
    # Every layout is tried under the first reach, and the best of them under the other.
    first = [choice for choice in choices if choice["reach"] == choices[0]["reach"]]
    count = len(first) + (len(first) < len(choices))
    limit = _limit(config["trainer"], assembly.data, count)
    if len(trials) < count and (limit is None or not _runs_alone(config["trainer"])):
        reason = "The run is too short" if limit is None else "Several processes have started"
        if first_process():
            _log.info(f"{reason} for trials. Using what the data suggests: {flags(choices[0])}")
        return choices[0]
    for n in range(len(trials), count):
        assert limit is not None
        choice = first[n] if n < len(first) else choices[len(first) + winner(trials)]
        _log.info(f"Trial {n + 1} of {count}: {flags(choice)}")
        trials.append(choice | _metrics(assembly, choice, limit, bars, begin))
        _log.info(f"  {trials[-1]['accuracy']:.1%} of whole answers are right on validation data.")
        write_text(folder.path / RACE, json.dumps({"key": key, "trials": trials}, indent=2) + "\n")
    best = trials[winner(trials)]
    if best["reach"] == "all" and best["accuracy"] < _SOLVED and _has_free_size(assembly.settings):
        best = trials[0]
    choice = next(choice for choice in choices if choice.items() <= best.items())
    if first_process():
        _log.info(f"Chose {flags(choice)}")
    return choice


def _has_free_size(settings: Config) -> bool:
    """On such grids and graphs `near` starts slowly, and it alone carries over to larger ones."""
    return settings.get("grid") is True or bool(settings.get("graph"))


def flags(choice: Config) -> str:
    shown = ("layout", "backwards", "reach", "answers")
    chosen = {name: choice[name] for name in shown if choice[name] not in (False, "one")}
    return " ".join(f"--model.{name} {str(value).lower()}" for name, value in chosen.items())


def winner(trials: list[Trial]) -> int:
    """The first that chance could not have put behind the best. Those under `near` come first."""
    best = max(trials, key=lambda trial: trial["accuracy"])
    if (top := best["accuracy"]) < _LEARNED:  # and the losses of two layouts do not compare
        layout = [(trial["layout"], trial["backwards"]) for trial in trials]
        own = layout[trials.index(best)]
        losses = {n: trial["loss"] for n, trial in enumerate(trials) if layout[n] == own}
        lowest = min(losses.values())
        return next((n for n, loss in losses.items() if _LOSS_MARGIN * loss <= lowest), 0)
    margin = 2 * math.sqrt(2 * max(top * (1 - top), 0.02) / best["count"])
    return next(n for n, trial in enumerate(trials) if trial["accuracy"] >= top - margin)


def _metrics(
    assembly: Assembly,
    choice: Config,
    limit: Config,
    bars: Sequence[lightning.Callback],
    begin: Callable[[], None],
) -> dict[str, float]:
    task, data = assembly.task(choice), assembly.data
    task.test_rounds = task.rounds * (4 if choice["answers"] == "many" else 1)
    if choice["reach"] == "all" and "max_steps" in limit:
        cost = max(1.0, max(data.part("train").lengths) / _CHEAP_ATTENTION)
        limit = {"max_steps": math.ceil(limit["max_steps"] / cost)}
    given = trainer_objects(assembly.config["trainer"])
    loader = data.val_dataloader()
    batches = min(len(loader), math.ceil(_VALIDATED / loader.batch_size))
    trainer = lightning.Trainer(
        **{name: given[name] for name in ("accelerator", "precision") if name in given},
        **limit,
        devices=1,
        logger=False,
        callbacks=[*bars],
        enable_progress_bar=bool(bars),
        enable_checkpointing=False,
        enable_model_summary=False,
        limit_val_batches=0,
    )
    begin()
    with reporting_stops(trainer):
        trainer.fit(task, datamodule=data)
        trainer.limit_val_batches = batches
        (metrics,) = trainer.validate(task, datamodule=data, verbose=False)
    count = min(len(data.part("val")), batches * loader.batch_size)
    scores = {name: metrics[f"val/{name}"] for name in ("accuracy", "loss")}
    return scores | {"count": count, "updates": trainer.global_step}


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
    model = assembly.keywords.completed(assembly.settings)
    digests = [data.digest(part) for part in data.part_names]
    facts = [model, config["data"], config["seed_everything"], config.get("check"), limits, digests]
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:32]


def _stored_trials(folder: Folder, key: str) -> list[Trial]:
    try:
        stored = json.loads((folder.path / RACE).read_bytes())
        return stored["trials"] if stored["key"] == key else []
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return []
