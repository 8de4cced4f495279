"""`odeformer validate` and `odeformer test`."""

import warnings
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import lightning
from lightning.pytorch.utilities.model_helpers import is_overridden
from matplotlib.figure import Figure

from odeformer.cli.opening import apply_flags, flags_of, open_run, save_plot
from odeformer.cli.print_config import print_config
from odeformer.diagnostics.memory import tensors_in
from odeformer.errors import UsageError
from odeformer.files.output import print_table, report
from odeformer.runs.folder import run_around
from odeformer.runs.lone_checkpoint import LoneCheckpoint
from odeformer.tasks.common.data import Data
from odeformer.training.task import Task


class _Count(lightning.Callback):
    """Counts the examples of the first loader, whose metrics have the plain names."""

    count = 0

    def on_test_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if not dataloader_idx:
            self.count += next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), 1)

    on_validation_batch_start = on_test_batch_start


class _Display:
    """What a task's `show` is given."""

    def __init__(self, arguments: Namespace) -> None:
        self.arguments, self.plotted = arguments, False

    def table(self, names: Sequence[str], rows: Sequence[Any], note: str | None = None) -> None:
        if self.arguments.json:
            return
        if note:
            print(note)
        print(file=self.arguments.stdout)
        print_table(names, rows, self.arguments.stdout)

    def plot(self, figure: Figure, name: str) -> None:
        self.plotted = True
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # one for each character
            if path := save_plot(self.arguments, figure, name):
                print(f"The plot is {path}.")


def run(arguments: Namespace) -> None:
    if arguments.run is None and arguments.ckpt_path is None:
        raise UsageError(f"Give RUN, the folder of the run to {arguments.command}, or --ckpt_path.")
    if arguments.run is not None and arguments.run.suffix == ".ckpt" and arguments.run.is_file():
        arguments.run, arguments.ckpt_path = None, arguments.run
    if arguments.run is None and (around := run_around(arguments.ckpt_path)):
        arguments.run = around.path
    opened: Any = open_run(arguments) if arguments.run else _open_checkpoint(arguments)
    if arguments.print_config is not None:
        return print_config(opened.cli, opened.cli.whole, arguments.print_config, arguments.stdout)
    if arguments.plot is not None and type(opened.task).show is Task.show:
        raise UsageError("This run has nothing for --plot to draw. Leave it out.")
    part = _part(arguments, opened.task if opened.data is None else opened.data)
    if arguments.run and opened.config().get("check") and not arguments.check:
        print("Without --check, only an answer that the data lists counts as right.")

    counter, display = _Count(), _Display(arguments)
    metrics = {"count": None} | opened.score(part, counter)
    count = metrics.pop("count")
    metrics["count"] = counter.count if count is None else round(count)
    report(arguments, metrics | opened.task.details if arguments.json else metrics)
    opened.task.show(display)
    if arguments.plot is not None and not display.plotted:
        print(f"There is nothing to draw in {arguments.plot}.")
    return opened.task.compare(metrics)


def _open_checkpoint(arguments: Namespace) -> LoneCheckpoint:
    opened = LoneCheckpoint(arguments.ckpt_path, flags_of(arguments))
    apply_flags(arguments, opened.task)
    return opened


def _part(arguments: Namespace, source: Any) -> str:
    if arguments.command != "test":
        return "val"
    loader = is_overridden("test_dataloader", source)
    if not (loader and getattr(source, "has_test", True)):
        share = source.validated_share("val") if isinstance(source, Data) else 1
        if share == 1:
            print(
                "The data has no test part, so this scores its validation part, which also chose "
                "the model."
            )
        elif share:
            print(f"{share:.1%} of what is scored is validation data, which also chose the model.")
    return "test" if loader else "val"
