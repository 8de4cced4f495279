"""What the tasks that label an example share."""

import warnings
from typing import Any, Self

import torch
from torch import Tensor
from torchmetrics import Metric

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.files.report import shortened
from odeformer.tasks.common.data import Data
from odeformer.tasks.common.label_metrics import MAX_CONFUSION
from odeformer.tasks.common.model import Model
from odeformer.tasks.common.targets import TARGETS, Classes
from odeformer.tasks.common.task import ModelTask, at_least_float32
from odeformer.training.task import Metrics, parts_of

_ROWS, _COLUMNS = 50, 12  # classes that are printed


class Classification(ModelTask):
    metric = "accuracy"
    higher_is_better = True
    _balances = False  # whether the class weights are to be found from the training data
    _class_weights: Tensor | None = None

    def _configure(self, metric: str | None, class_weights: str | list[float] | None) -> None:
        self._choose_metric(metric)
        count = self.model.settings["num_classes"]
        if class_weights is not None and self.model.spec.labels == "numbers":
            raise UsageError("class_weights is for classes and tags. Leave it out for numbers.")
        if isinstance(class_weights, str):
            checks.one_of("class_weights", class_weights, ["balanced"])
            self._balances = True
        elif class_weights is not None:
            if len(class_weights) != count:
                raise UsageError(f"class_weights must be balanced, or a list of {count} numbers.")
            for weight in class_weights:
                checks.non_negative("Each of class_weights", weight)
            class_weights = list(map(float, class_weights))
            self._class_weights = torch.tensor(class_weights, device="cpu")
        self.hparams.update(metric=metric, class_weights=class_weights)

    def _choose_metric(self, metric: str | None) -> None:
        """None keeps the class's own where it suits the labels."""
        directions = self._targets.higher_is_better
        if metric is None and type(self._targets) is not Classes:
            metric = next(iter(directions))
        if metric == "auroc" and self.model.settings["num_classes"] != 2:
            raise UsageError("auroc needs exactly two classes. Choose accuracy, f1 or loss.")
        if metric is not None:
            checks.one_of("metric", metric, directions)
            self.metric, self.higher_is_better = metric, directions[metric]

    @classmethod
    def from_model(cls, model: Model, **settings: Any) -> Self:
        """As for any task, and it takes `metric` and `class_weights` too."""
        metric, class_weights = settings.pop("metric", None), settings.pop("class_weights", None)
        task = super().from_model(model, **settings)
        task._configure(metric, class_weights)
        return task

    @property
    def _targets(self) -> Any:
        config = getattr(self.model, "config", None)  # a user may have put another model in
        return TARGETS[getattr(config, "labels", "classes")](config)

    def step(self, batch: Any) -> Metrics:
        inputs, labels = self.inputs_of(batch), batch[-1]
        targets, outputs = self._targets, at_least_float32(self.model(*inputs))
        labels = targets.check(outputs, labels)
        weights = None
        if self.training and self._class_weights is not None:
            weights = self._class_weights.to(outputs)
        metrics = targets.means(outputs, labels, weights)
        if self.teacher is not None and self.training:
            taught = self.teacher(lambda model: model(*inputs))
            metrics["distillation"] = targets.distillation(outputs, taught)
        return metrics if self.training else metrics | {"preds": outputs, "target": labels}

    def inputs_of(self, batch: Any) -> tuple[Any, ...]:
        """All but the labels, which a batch to predict from may lack."""
        parts = parts_of(batch)
        return tuple(parts[:-1] or parts)

    def on_train_start(self) -> None:
        if self._balances:
            self._class_weights = self._targets.balanced(*self._training_counts())

    def _training_counts(self) -> tuple[Tensor, int]:
        """How often each class occurs, and the number of examples."""
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if isinstance(data, Data) and (known := data.class_counts("train")):
            return torch.tensor(list(known.values())), len(data.part("train"))
        loader: Any = self.trainer.train_dataloader
        if not hasattr(loader, "__len__") or self.trainer.num_training_batches == float("inf"):
            raise UsageError(
                "class_weights='balanced' needs a loader with a length. Give a list of weights."
            )
        with torch.random.fork_rng([]):
            labels = torch.cat([batch[-1] for batch in loader])
        counts = self._targets.occurrences(labels, self.model.settings["num_classes"])
        totals = torch.cat([counts, counts.new_tensor([len(labels)])]).to(self.device)
        totals = self.trainer.strategy.reduce(totals, reduce_op="sum")
        return totals[:-1], int(totals[-1])

    def configure_metrics(self) -> dict[str, Metric]:
        count = self.model.settings["num_classes"] if isinstance(self.model, Model) else None
        count = count or self.hparams["num_classes"]
        names = getattr(self.model, "classes", None) or []
        names = names if len(names) == count else [str(n) for n in range(count)]
        return {"labels": self._targets.metric(names)}

    def metric_inputs(self, batch: Any, result: Metrics) -> tuple[Any, ...] | None:
        """A subclass may have a step of its own."""
        return super().metric_inputs(batch, result) if "preds" in result else None

    def compare(self, metrics: Metrics) -> None:
        baseline, guess = self.details.get("baseline", {}), self._targets.guess
        if not (shared := [name for name in baseline if name in metrics and name != "loss"]):
            return
        pairs = [f"{name} {baseline[name]:.4g} (the model: {metrics[name]:.4g})" for name in shared]
        print(f"{guess} gives {', '.join(pairs)}")
        name = self.metric if self.metric in baseline else shared[0]
        gain = (metrics[name] - baseline[name]) * (
            1 if self._targets.higher_is_better[name] else -1
        )
        if not gain > 1e-6 * abs(baseline[name]):  # the model's went through float32
            rare = " For rare classes, try --model.class_weights balanced with --model.metric f1."
            skewed = name == "accuracy" and baseline[name] > 0.7
            warnings.warn(
                f"The model's {name} is no better than {guess.lower()}. Train longer or on more "
                f"data, and check the labels.{rare * skewed}",
                stacklevel=2,
            )

    def show(self, display: Any) -> None:
        from odeformer.tasks.common.confusion import (
            confusion_figure,  # matplotlib is slow to import
        )

        classes, confusion = self.details.get("per_class", {}), self.details.get("confusion")
        if classes:
            rows = [[name, *metrics.values()] for name, metrics in classes.items()]
            note = None
            if len(rows) > _ROWS:
                note = f"These are the {_ROWS} classes with the lowest F1. --json gives them all."
                rows = sorted(rows, key=lambda row: (not row[4], row[3]))[:_ROWS]
            display.table(["class", *next(iter(classes.values()))], rows, note)
        if confusion and len(classes) <= _COLUMNS:
            names = [shortened(name, 20) for name in classes]
            rows = [[name, *row] for name, row in zip(names, confusion, strict=True)]
            display.table(["true \\ predicted", *names], rows)
        if confusion:
            display.plot(confusion_figure(confusion, list(classes)), "confusion.png")
        elif "confusion" in self.details:
            print(f"A confusion matrix needs a classifier with at most {MAX_CONFUSION:,} classes.")
