"""What `fit` says of its data before it trains, and of its score afterwards."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import lightning
import numpy as np

from odeformer.cli.data_record import SUMMARY, read_seen, read_summary, store, summary_of
from odeformer.data.base import Data, Seen
from odeformer.data.listed import ListedData
from odeformer.errors import UsageError
from odeformer.inputs.report import shortened

_CLASSES = 20  # that are named


class StoreData(lightning.Callback):
    """Writes the record once training starts, so that a refused command leaves nothing."""

    def __init__(self, out: Path, summary: dict[str, Any], seen: Seen) -> None:
        self.out, self.summary, self.seen = out, summary, seen

    def on_train_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero:
            store(self.out, self.summary, self.seen)


def announce_data(data: Data, out: Path, resumed: bool, aloud: bool) -> StoreData:
    """Say what was read, and give the callback that stores it in the run."""
    summary, seen = summary_of(data), dict(data.seen())
    if (out / SUMMARY).exists() and not read_summary(out):
        raise UsageError(f"The run would overwrite {out / SUMMARY}. Choose another --out.")
    if resumed and isinstance(data, ListedData) and (earlier := read_seen(out)):
        dropped = np.setdiff1d(earlier["train"], seen["train"])  # and trained on all the same
        seen["train"] = np.concatenate([seen["train"], dropped])
    if aloud:
        _describe(data, summary)
    return StoreData(out, summary, seen)


def _describe(data: Data, summary: dict[str, Any]) -> None:
    test = f", {summary['test']:,} to test" if summary["test"] else ""
    left_out = f"{summary['left_out']:,}, as said above" if summary["left_out"] else "nothing"
    print(
        f"Read {summary['train']:,} {data.unit} to train on, {summary['val']:,} to validate{test}. "
        f"Left out {left_out}."
    )
    if columns := summary.get("columns"):
        print("Columns: " + ", ".join(f"{k} from {shortened(v)!r}" for k, v in columns.items()))
    if classes := summary.get("classes"):
        common = sorted(classes, key=lambda name: -classes[name])
        shown = [f"{shortened(name)!r} {classes[name]:,}" for name in common]
        if len(shown) > _CLASSES:
            shown[_CLASSES - 3 : -3] = ["..."]
        kind = "tags" if getattr(data, "labels", None) == "tags" else "classes"
        print(f"{len(classes):,} {kind}: {', '.join(shown)}")


def announce_baseline(task: Any, figures: Mapping[str, Any]) -> None:
    """Put the figures beside those of a constant answer, for a task that knows them."""
    baseline = details_of(task).get("baseline", {})
    if not (shared := [name for name in baseline if name in figures and name != "loss"]):
        return
    pairs = [f"{name} {baseline[name]:.4g} (the model: {figures[name]:.4g})" for name in shared]
    print(f"{task._targets.guess} gives {', '.join(pairs)}")
    metric = task.metric if task.metric in baseline else shared[0]
    gain = (figures[metric] - baseline[metric]) * (1 if task._targets.metrics[metric] else -1)
    if not gain > 1e-6 * abs(baseline[metric]):  # the model's figure went through float32
        rare = " For rare classes, try --model.class_weights balanced with --model.metric f1."
        skewed = metric == "accuracy" and baseline[metric] > 0.7
        warnings.warn(
            f"The model's {metric} is no better than {task._targets.guess.lower()}. Train longer "
            f"or on more data, and check the labels.{rare * skewed}",
            stacklevel=2,
        )


def details_of(task: Any) -> dict[str, Any]:
    """The figures of its latest evaluation that are no single numbers."""
    return getattr(task, "_details", {})
