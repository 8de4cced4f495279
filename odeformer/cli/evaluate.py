"""`odeformer validate` and `odeformer test`."""

import warnings
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

import lightning
from lightning.pytorch.utilities.model_helpers import is_overridden

from odeformer.cli.opening import open_run, save_plot
from odeformer.cli.output import print_table, report
from odeformer.diagnostics.memory import tensors_in
from odeformer.errors import UsageError
from odeformer.files.report import shortened
from odeformer.tasks.common.confusion import confusion_figure
from odeformer.tasks.common.data import Data
from odeformer.tasks.common.targets import MAX_CONFUSION

_ROWS, _COLUMNS = 50, 12  # classes that are printed


class _Count(lightning.Callback):
    """Counts the examples of the first loader, whose metrics have the plain names."""

    count = 0

    def on_test_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if not dataloader_idx:
            self.count += next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), 1)

    on_validation_batch_start = on_test_batch_start


def run(arguments: Namespace) -> None:
    opened = open_run(arguments)
    if arguments.plot is not None and not hasattr(opened.task, "_details"):
        raise UsageError("--plot draws a classifier's confusion. For this run, leave it out.")
    part = "test" if arguments.command == "test" else "val"
    source = opened.task if opened.data is None else opened.data
    loader = is_overridden("test_dataloader", source)
    if part == "test" and not (loader and getattr(source, "has_test", True)):
        share = source.validated_share("val") if isinstance(source, Data) else 1
        if share == 1:
            print(
                "The data has no test part, so this scores its validation part, which also chose "
                "the model."
            )
        elif share:
            print(f"{share:.1%} of what is scored is validation data, which also chose the model.")
        part = "test" if loader else "val"
    if opened.config().get("check") and not arguments.check:
        print("Without --check, only an answer that the data lists counts as right.")
    counter = _Count()
    metrics = opened.score(part, counter) | {"count": counter.count}
    details = getattr(opened.task, "_details", {})
    report(arguments, metrics | details if arguments.json else metrics)
    _show_classes(arguments, details)
    show_baseline(opened.task, metrics)


def _show_classes(arguments: Namespace, details: dict[str, Any]) -> None:
    classes, confusion = details.get("per_class", {}), details.get("confusion")
    names = [shortened(name, 20) for name in classes]
    if classes and not arguments.json:
        rows = [[name, *metrics.values()] for name, metrics in classes.items()]
        if len(rows) > _ROWS:
            print(f"These are the {_ROWS} classes with the lowest F1. --json gives them all.")
            rows = sorted(rows, key=lambda row: (not row[4], row[3]))[:_ROWS]
        print(file=arguments.stdout)
        print_table(["class", *next(iter(classes.values()))], rows, arguments.stdout)
        if confusion and len(names) <= _COLUMNS:
            print(file=arguments.stdout)
            rows = [[name, *row] for name, row in zip(names, confusion, strict=True)]
            print_table(["true \\ predicted", *names], rows, arguments.stdout)
    if confusion:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # one for each character
            path = save_plot(arguments, confusion_figure(confusion, list(classes)), "confusion.png")
        if path is not None:
            print(f"The confusion matrix is drawn in {path}.")
    elif "confusion" in details or arguments.plot:
        print(f"A confusion matrix needs a classifier with at most {MAX_CONFUSION:,} classes.")


def show_baseline(task: Any, metrics: Mapping[str, Any]) -> None:
    """Put the metrics beside those of a constant answer, for a task that knows them."""
    baseline = getattr(task, "_details", {}).get("baseline", {})
    if not (shared := [name for name in baseline if name in metrics and name != "loss"]):
        return
    pairs = [f"{name} {baseline[name]:.4g} (the model: {metrics[name]:.4g})" for name in shared]
    print(f"{task._targets.guess} gives {', '.join(pairs)}")
    metric = task.metric if task.metric in baseline else shared[0]
    gain = (metrics[metric] - baseline[metric]) * (1 if task._targets.choosers[metric] else -1)
    if not gain > 1e-6 * abs(baseline[metric]):  # the model's metric went through float32
        rare = " For rare classes, try --model.class_weights balanced with --model.metric f1."
        skewed = metric == "accuracy" and baseline[metric] > 0.7
        warnings.warn(
            f"The model's {metric} is no better than {task._targets.guess.lower()}. Train longer "
            f"or on more data, and check the labels.{rare * skewed}",
            stacklevel=2,
        )
