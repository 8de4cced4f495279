"""Each kind of label: its loss, and its metrics over a data set."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric

from odeformer.errors import UsageError
from odeformer.tasks.common.distillation import divergence
from odeformer.tasks.common.label_metrics import ClassMetrics, Names, NumberMetrics, TagMetrics


class Targets(ABC):
    """For a model with that config.

    Attributes:
        higher_is_better: For each metric that can pick the best model. The first is the default.
        guess: The answer that needs no model, which the baseline scores.
    """

    higher_is_better: ClassVar[Mapping[str, bool]]
    guess: ClassVar[str]

    def __init__(self, config: Any) -> None:
        self.config = config

    @abstractmethod
    def check(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The labels, in the type that the loss takes."""

    @abstractmethod
    def means(self, outputs: Tensor, labels: Tensor, weights: Tensor | None) -> dict[str, Tensor]:
        """The `loss`, and whatever else is a mean over the batch."""

    @abstractmethod
    def distillation(self, outputs: Tensor, taught: Tensor) -> Tensor:
        """The loss against a teacher's outputs."""

    @abstractmethod
    def metric(self, names: Names) -> Metric:
        """A new one, for outputs with those names."""


class Classes(Targets):
    """One label of several. The model gives logits."""

    higher_is_better: ClassVar = {"accuracy": True, "f1": True, "auroc": True, "loss": False}
    guess = "Always guessing the commonest class"

    def check(self, outputs: Tensor, labels: Tensor) -> Tensor:
        count = outputs.shape[1]
        if labels.shape != outputs.shape[:1] or labels.is_floating_point():
            raise UsageError(
                f"Labels must be whole numbers of shape (batch,) = ({len(outputs)},), not "
                f"{labels.dtype} of shape {tuple(labels.shape)}."
            )
        if ((labels < 0) | (labels >= count)).any():
            raise UsageError(
                f"With num_classes={count}, labels go from 0 to {count - 1}, but this batch has "
                f"{int(labels.min())} to {int(labels.max())}. Renumber them, or raise num_classes."
            )
        return labels.long()

    def means(self, outputs: Tensor, labels: Tensor, weights: Tensor | None) -> dict[str, Tensor]:
        # Not divided by the batch's weights, which would undo them in a batch of one class.
        losses = F.cross_entropy(outputs, labels, weights, reduction="none")
        return {"loss": losses.mean(), "accuracy": (outputs.argmax(1) == labels).float().mean()}

    def distillation(self, outputs: Tensor, taught: Tensor) -> Tensor:
        return divergence(outputs, taught) / len(outputs)

    def metric(self, names: Names) -> Metric:
        return ClassMetrics(names)

    def occurrences(self, labels: Tensor, count: int) -> Tensor:
        return labels.long().bincount(minlength=count)

    def balanced(self, counts: Tensor, examples: int) -> Tensor:
        """Weights under which each class counts the same, and an example 1 on average."""
        return examples / ((counts > 0).sum() * counts.clamp(min=1))


class Tags(Targets):
    """Any number of labels. The model gives a logit for each, and a tag holds above 0."""

    higher_is_better: ClassVar = {"f1": True, "micro_f1": True, "accuracy": True, "loss": False}
    guess = "The best constant answer"

    def check(self, outputs: Tensor, labels: Tensor) -> Tensor:
        if labels.shape != outputs.shape or ((labels != 0) & (labels != 1)).any():
            raise UsageError(
                f"Tags must be zeros and ones of shape (batch, tags) = {tuple(outputs.shape)}; "
                f"these have the shape {tuple(labels.shape)}."
            )
        return labels.to(outputs.dtype)

    def means(self, outputs: Tensor, labels: Tensor, weights: Tensor | None) -> dict[str, Tensor]:
        loss = F.binary_cross_entropy_with_logits(outputs, labels, pos_weight=weights)
        return {"loss": loss, "accuracy": ((outputs > 0) == labels).all(1).float().mean()}

    def distillation(self, outputs: Tensor, taught: Tensor) -> Tensor:
        # A tag's logit and a zero are the logits of two classes.
        pairs = [F.pad(logits.reshape(-1, 1), (1, 0)) for logits in (outputs, taught)]
        return divergence(*pairs) / outputs.numel()

    def metric(self, names: Names) -> Metric:
        return TagMetrics(names)

    def occurrences(self, labels: Tensor, count: int) -> Tensor:
        return labels.long().sum(0)

    def balanced(self, counts: Tensor, examples: int) -> Tensor:
        return (examples - counts).clamp(min=1) / counts.clamp(min=1)


class Numbers(Targets):
    """One number, which the model gives in the labels' own unit."""

    higher_is_better: ClassVar = {"rmse": False, "pearson": True, "loss": False}
    guess = "Always guessing the mean"

    def check(self, outputs: Tensor, labels: Tensor) -> Tensor:
        if labels.shape not in (outputs.shape, outputs.shape[:1]) or not labels.isfinite().all():
            raise UsageError(
                f"Labels must be finite numbers of shape (batch,) = ({len(outputs)},); these have "
                f"the shape {tuple(labels.shape)}."
            )
        return labels.to(outputs.dtype).view_as(outputs)

    def means(self, outputs: Tensor, labels: Tensor, weights: Tensor | None) -> dict[str, Tensor]:
        return {"loss": self.distillation(outputs, labels)}

    def distillation(self, outputs: Tensor, taught: Tensor) -> Tensor:
        return ((outputs - taught) / self.config.label_scale).square().mean()

    def metric(self, names: Names) -> Metric:
        return NumberMetrics(self.config.label_scale)


TARGETS: dict[str, Any] = {"classes": Classes, "numbers": Numbers, "tags": Tags}
