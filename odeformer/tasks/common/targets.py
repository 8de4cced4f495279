"""Each kind of label: its loss, and its metrics from sums that add up over batches and devices."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from odeformer.errors import UsageError
from odeformer.tasks.common.distillation import divergence

MAX_CONFUSION = 1000  # classes; the matrix grows with their square
Sums = Mapping[str, Tensor]
Names = Sequence[str] | None


class Classes:
    """One label of several. The model gives logits.

    The sum called `hits` has three rows: for each class, how often it was predicted rightly, was
    predicted at all, and was the label.

    Attributes:
        choosers: Those that can pick the best model, and whether higher is better. The first is
            the default.
        guess: The answer that needs no model, which the baseline scores.
    """

    choosers: ClassVar[Mapping[str, bool]] = {"accuracy": True, "f1": True, "loss": False}
    guess = "Always guessing the commonest class"

    def __init__(self, config: Any) -> None:
        self.config = config

    def check(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The labels, in the type that the loss takes."""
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

    def occurrences(self, labels: Tensor, count: int) -> Tensor:
        return labels.long().bincount(minlength=count)

    def balanced(self, counts: Tensor, examples: int) -> Tensor:
        """Weights under which each class counts the same, and an example 1 on average."""
        return examples / ((counts > 0).sum() * counts.clamp(min=1))

    def sums(self, outputs: Tensor, labels: Tensor) -> Sums:
        count, predicted = outputs.shape[1], outputs.argmax(1)
        rows = labels[predicted == labels], predicted, labels
        sums = {"hits": torch.stack([self.occurrences(row, count) for row in rows])}
        if count <= MAX_CONFUSION:
            cells = labels * count + predicted
            sums["confusion"] = self.occurrences(cells, count**2).view(count, count)
        return sums

    def summary(self, sums: Sums) -> dict[str, float]:
        return {"f1": _macro_f1(*sums["hits"])}

    def details(self, sums: Sums, names: Names, examples: int) -> dict[str, Any]:
        """What the command shows beside the metrics."""
        _, _, actual = sums["hits"]
        commonest = F.one_hot(actual.argmax(), len(actual))
        return {
            "baseline": {
                "accuracy": int(actual.max()) / examples,
                "f1": _macro_f1(commonest * actual, commonest * examples, actual),
                "loss": float(torch.special.entr(actual / examples).sum()),
            },
            "per_class": _per_class(sums["hits"], names),
            "confusion": sums["confusion"].tolist() if "confusion" in sums else None,
        }


class Tags(Classes):
    """Any number of labels. The model gives a logit for each, and a tag holds above 0."""

    choosers: ClassVar[Mapping[str, bool]] = {"f1": True, "micro_f1": True, **Classes.choosers}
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

    def occurrences(self, labels: Tensor, count: int) -> Tensor:
        return labels.long().sum(0)

    def balanced(self, counts: Tensor, examples: int) -> Tensor:
        return (examples - counts).clamp(min=1) / counts.clamp(min=1)

    def sums(self, outputs: Tensor, labels: Tensor) -> Sums:
        predicted, actual = outputs > 0, labels > 0
        return {"hits": torch.stack([predicted & actual, predicted, actual]).sum(1)}

    def summary(self, sums: Sums) -> dict[str, float]:
        as_one_class = sums["hits"].sum(1, keepdim=True)
        return super().summary(sums) | {"micro_f1": _macro_f1(*as_one_class)}

    def details(self, sums: Sums, names: Names, examples: int) -> dict[str, Any]:
        _, _, actual = sums["hits"]
        # For each k, the micro F1 of always giving the k commonest tags.
        right = actual.sort(descending=True).values.cumsum(0)
        predicted = examples * torch.arange(1, len(actual) + 1)
        baseline = {
            "f1": _macro_f1(actual, (actual > 0) * examples, actual),
            "micro_f1": float((2 * right / (predicted + actual.sum())).max()),
        }
        return {"baseline": baseline, "per_class": _per_class(sums["hits"], names)}


class Numbers(Classes):
    """One number, which the model gives in the labels' own unit."""

    choosers: ClassVar[Mapping[str, bool]] = {"rmse": False, "pearson": True, "loss": False}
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

    def sums(self, outputs: Tensor, labels: Tensor) -> Sums:
        """The moments of the outputs x and the labels y, both standardised."""
        pair = torch.cat([outputs, labels], 1).cpu().double()
        x, y = ((pair - self.config.label_mean) / self.config.label_scale).T
        moments = torch.stack([torch.ones_like(x), x, y, x * x, y * y, x * y, (x - y) ** 2]).sum(1)
        return {"moments": moments}

    def summary(self, sums: Sums) -> dict[str, float]:
        _, x, y, xx, yy, xy, error = (sums["moments"] / sums["moments"][0]).tolist()
        spread = max(0, xx - x * x) * max(0, yy - y * y)
        pearson = (xy - x * y) / math.sqrt(spread) if spread > 1e-20 else 0.0
        return {"rmse": self.config.label_scale * math.sqrt(error), "pearson": pearson}

    def details(self, sums: Sums, names: Names, examples: int) -> dict[str, Any]:
        _, _, y, _, yy, _, _ = (sums["moments"] / examples).tolist()
        variance = max(0, yy - y * y)
        rmse = self.config.label_scale * math.sqrt(variance)
        return {"baseline": {"rmse": rmse, "pearson": 0.0, "loss": variance}}


TARGETS = {"classes": Classes, "numbers": Numbers, "tags": Tags}


def _macro_f1(right: Tensor, predicted: Tensor, actual: Tensor) -> float:
    """Over the classes that occur, in the labels or in the answers."""
    scores = (2 * right.double() / (predicted + actual))[predicted + actual > 0]
    return float(scores.mean()) if len(scores) else 0.0


def _per_class(hits: Tensor, names: Names) -> dict[str, dict[str, float]]:
    if names is None or len(names) != hits.shape[1]:
        names = [str(n) for n in range(hits.shape[1])]
    return {
        name: {
            "precision": right / max(1, predicted),
            "recall": right / max(1, actual),
            "f1": 2 * right / max(1, predicted + actual),
            "count": actual,
        }
        for name, (right, predicted, actual) in zip(names, hits.T.tolist(), strict=True)
    }
