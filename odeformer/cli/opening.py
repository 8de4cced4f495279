"""What the subcommands that measure a run share: opening it by their flags, and their plots."""

import re
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from odeformer import checks
from odeformer.cli.arguments import writer_of
from odeformer.diagnostics.plots import save_figure
from odeformer.errors import UsageError
from odeformer.files.safe import free_name, outputs
from odeformer.runs.run import Run

_IN_USE = {"rounds": checks.whole, "settle": checks.non_negative, "confidence": checks.non_negative}
_FOR_TRAINING = re.compile(
    r"--trainer\.(max_|min_|accumulate_|gradient_clip|val_check|check_val|limit_train)"
)


def open_run(arguments: Namespace) -> Run:
    for name in (flag.partition("=")[0] for flag in arguments.rest):
        if name.startswith("--model."):
            raise UsageError(
                f"{arguments.command} takes the model from {arguments.run}. To change its solver, "
                "give --solver.method and so on."
            )
        if _FOR_TRAINING.match(name):
            raise UsageError(f"{arguments.command} does not take {name}. See its --help.")
    run = Run(arguments.run, flags_of(arguments))
    run.ckpt_path = getattr(arguments, "ckpt_path", None)
    apply_flags(arguments, run.task)
    return run


def flags_of(arguments: Namespace) -> list[str]:
    """Those of a config."""
    check = getattr(arguments, "check", None)
    return arguments.rest + ([f"--check={check}"] if check else [])


def apply_flags(arguments: Namespace, task: Any) -> None:
    """Where `sweep` is given several values, it sets each itself."""
    if arguments.solver:
        task.solvers = {name: own.replace(**arguments.solver) for name, own in task.solvers.items()}
    for name, check in _IN_USE.items():
        if (given := getattr(arguments, name, None)) is None:
            continue
        if name not in task.inference_settings():
            raise UsageError(
                f"This run of {type(task).__name__} does not take --{name}. That is for some tasks "
                "that train in rounds, as --model.rounds asks."
            )
        for value in given if isinstance(given, list) else [given]:
            check(f"--{name}", value)
        if not isinstance(given, list):
            task.set_inference(**{name: given})


def save_plot(arguments: Namespace, figure: Figure, usual_name: str) -> Path | None:
    """To --plot, or else into the run's folder, which may be read-only."""
    if arguments.plot is not None:
        save_figure(figure, arguments.plot)
        return arguments.plot
    if arguments.run is None:
        return None
    path = arguments.run / usual_name
    path = path if arguments.overwrite else free_name(path, writer_of(arguments))
    try:
        with outputs([path], writer_of(arguments), overwrite=True):
            save_figure(figure, path)
    except (OSError, UsageError) as error:
        warnings.warn(f"There is no plot ({error}). Give --plot.", stacklevel=2)
        return None
    return path
