"""What the subcommands that measure a run share: opening it by their flags, and their plots."""

import re
import warnings
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import lightning
from matplotlib.figure import Figure

from odeformer import checks
from odeformer.cli.flags import config_of, entries_of, own_flags
from odeformer.diagnostics.plots import save_figure
from odeformer.errors import UsageError
from odeformer.files.safe import free_name, outputs
from odeformer.runs.folder import Folder
from odeformer.runs.run import Run, usual_classes
from odeformer.tasks.problems.model import Reasoner
from odeformer.tasks.problems.verdicts import USUAL_ROUNDS
from odeformer.tasks.text.language.task import LanguageModeling
from odeformer.training.round_task import RoundTask

_FOR_TRAINING = re.compile(
    r"(?!model$|data\b|trainer\.|seed_everything$)"
    r"|trainer\.(max_|min_|accumulate_|gradient_clip|val_check|check_val|limit_train)"
)


def open_run(arguments: Namespace) -> Run:
    entries = entries_of(arguments.rest)
    for name in [entry.name for entry in entries if entry.typed]:
        if name.startswith("model."):
            raise UsageError(
                f"{arguments.command} takes the model from {arguments.run}. To change its solver, "
                "give --solver.method and so on."
            )
        if _FOR_TRAINING.match(name):
            raise UsageError(f"{arguments.command} does not take --{name}. See its --help.")
    known = usual_classes(arguments.run) | Folder(arguments.run).config()
    if (seed := own_flags(entries).get("seed_everything", False)) is not False:
        lightning.seed_everything(None if seed is True else seed, verbose=False)
    run = Run(arguments.run, config_of(entries, known) | _check_in(arguments))
    if arguments.solver:
        run.task.solver = run.task.solver.replace(**arguments.solver)
    _apply_flags(arguments, run.task)
    return run


def _check_in(arguments: Namespace) -> dict[str, str]:
    return {"check": arguments.check} if getattr(arguments, "check", None) else {}


def is_looped(task: Any) -> bool:
    return isinstance(task, LanguageModeling) and task.model.config.rounds is not None


def rounds_of(task: Any) -> int | None:
    """The most that it gives an input or a token in use, if it has rounds."""
    if is_looped(task):
        return task.model.rounds_for().most
    return (task.test_rounds or USUAL_ROUNDS) if isinstance(task, RoundTask) else None


def set_rounds(task: Any, rounds: int | None, settle: float | None) -> None:
    if is_looped(task):
        given: dict[str, Any] = {"test_rounds": rounds, "settle": settle}
        changes = {name: value for name, value in given.items() if value is not None}
        task.model.config = replace(task.model.config, **changes)
    elif rounds is not None:
        task.test_rounds = rounds


def _apply_flags(arguments: Namespace, task: lightning.LightningModule) -> None:
    """`sweep` takes several counts, and sets each itself."""
    rounds, settle, confidence = (
        getattr(arguments, name, None) for name in ("rounds", "settle", "confidence")
    )
    if rounds is not None and rounds_of(task) is None:
        raise UsageError(
            "--rounds is for a model that has rounds: Reasoning, or LanguageModeling that was "
            "trained with --model.rounds."
        )
    if settle is not None and not is_looped(task):
        raise UsageError("--settle is for LanguageModeling that was trained with --model.rounds.")
    for count in rounds if isinstance(rounds, list) else [] if rounds is None else [rounds]:
        checks.whole("--rounds", count)
    for bound in settle if isinstance(settle, list) else [settle or 0]:
        checks.non_negative("--settle", bound)
    if arguments.command != "sweep":
        set_rounds(task, rounds, settle)
    if confidence is not None:
        if not isinstance(model := getattr(task, "model", None), Reasoner):
            raise UsageError(f"--confidence is for Reasoning, not {type(task).__name__}.")
        model.config = replace(model.config, confidence=confidence)


def save_plot(arguments: Namespace, figure: Figure, usual_name: str) -> Path | None:
    """To --plot, or else into the run's folder, which may be read-only."""
    if arguments.plot is not None:
        save_figure(figure, arguments.plot)
        return arguments.plot
    path = arguments.run / usual_name
    path = path if arguments.overwrite else free_name(path, arguments.module)
    try:
        with outputs([path], arguments.module, overwrite=True):
            save_figure(figure, path)
    except (OSError, UsageError) as error:
        warnings.warn(f"There is no plot ({error}). Give --plot.", stacklevel=2)
        return None
    return path
