"""What the tasks that label an example share."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.tasks.common.data import Data
from odeformer.tasks.common.model import Model
from odeformer.tasks.common.targets import TARGETS, Classes
from odeformer.tasks.common.task import ModelTask, at_least_float32
from odeformer.training.task import Metrics

_SUM = "sum of "  # marks the totals that are tensors, and no means


class Classification(ModelTask):
    metric = "accuracy"
    higher_is_better = True
    _balances = False  # whether the class weights are to be found from the training data
    _class_weights: Tensor | None = None
    _evaluated: tuple[Tensor, Tensor] | None = None  # the latest batch's outputs and labels
    _details: Mapping[str, Any] = {}  # of the latest evaluation, for the command to show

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
        metrics = self._targets.choosers
        if metric is None and type(self._targets) is not Classes:
            metric = next(iter(metrics))
        if metric is not None:
            checks.one_of("metric", metric, metrics)
            self.metric, self.higher_is_better = metric, metrics[metric]

    @classmethod
    def from_model(cls, model: Model, **settings: Any) -> Self:
        """As for any task, and it takes `metric` and `class_weights` too."""
        metric, class_weights = settings.pop("metric", None), settings.pop("class_weights", None)
        task = super().from_model(model, **settings)
        task._configure(metric, class_weights)
        return task

    @property
    def _targets(self) -> Classes:
        config = getattr(self.model, "config", None)  # a user may have put another model in
        return TARGETS[getattr(config, "labels", "classes")](config)

    def step(self, batch: Any) -> Metrics:
        *inputs, labels = batch
        targets, outputs = self._targets, at_least_float32(self.model(*inputs))
        labels = targets.check(outputs, labels)
        weights = None
        if self.training and self._class_weights is not None:
            weights = self._class_weights.to(outputs)
        metrics = targets.means(outputs, labels, weights)
        if self.teacher is not None and self.training:
            taught = self.teacher(lambda model: model(*inputs))
            metrics["distillation"] = targets.distillation(outputs, taught)
        self._evaluated = None if self.training else (outputs.detach(), labels)
        return metrics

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

    def _add_batch(self, batch: Any, testing: bool) -> None:
        self._evaluated, self._details = None, {}
        super()._add_batch(batch, testing)
        if self._evaluated is not None:  # a subclass may have a step of its own
            sums: Any = self._targets.sums(*self._evaluated)
            self._totals.update({_SUM + name: value for name, value in sums.items()})

    def _summary(self, part: str, totals: Counter[str]) -> dict[str, float]:
        keys = [key for key in totals if key.startswith(_SUM)]
        sums = {key.removeprefix(_SUM): torch.as_tensor(totals.pop(key)).cpu() for key in keys}
        if not sums:
            return super()._summary(part, totals)
        if not self._details:  # those of the first loader
            names = getattr(self.model, "classes", None)
            self._details = self._targets.details(sums, names, round(totals["count"]))
        return super()._summary(part, totals) | self._targets.summary(sums)
