"""The metrics of labels over a data set, each with the `baseline` of a constant answer.

torchmetrics' own F1 takes memory in the square of the classes, so the hits are counted here.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.functional import mean_squared_error, pearson_corrcoef
from torchmetrics.functional.classification import binary_auroc
from torchmetrics.utilities import dim_zero_cat

MAX_CONFUSION = 1000  # classes; the matrix grows with their square
Names = Sequence[str]


class _Hits(Metric):
    hits: Tensor  # for each label: how often it was predicted rightly, predicted, and true

    def __init__(self, names: Names) -> None:
        super().__init__()
        self.names = names
        self.add_state("hits", torch.zeros(3, len(names), dtype=torch.long), "sum")

    def per_class(self) -> dict[str, dict[str, float]]:
        return {
            name: {
                "precision": right / max(1, predicted),
                "recall": right / max(1, actual),
                "f1": 2 * right / max(1, predicted + actual),
                "count": actual,
            }
            for name, (right, predicted, actual) in zip(
                self.names, self.hits.T.tolist(), strict=True
            )
        }


class ClassMetrics(_Hits):
    confusion: Tensor
    margins: list[Tensor]
    labels: list[Tensor]

    def __init__(self, names: Names) -> None:
        super().__init__(names)
        side = len(names) if len(names) <= MAX_CONFUSION else 0
        self.add_state("confusion", torch.zeros(side, side, dtype=torch.long), "sum")
        for name in ("margins", "labels") if len(names) == 2 else ():
            self.add_state(name, [], "cat")

    def update(self, logits: Tensor, labels: Tensor) -> None:
        count, predicted = len(self.names), logits.argmax(1)
        rows = labels[predicted == labels], predicted, labels
        self.hits += torch.stack([row.bincount(minlength=count) for row in rows])
        if len(self.confusion):
            cells = labels * count + predicted
            self.confusion += cells.bincount(minlength=count**2).view(count, count)
        if count == 2:
            self.margins.append(logits[:, 1] - logits[:, 0])
            self.labels.append(labels)

    def compute(self) -> dict[str, Any]:
        right, predicted, actual = self.hits.cpu()
        examples, commonest = int(actual.sum()), F.one_hot(actual.argmax(), len(actual))
        results: dict[str, Any] = {"f1": _macro_f1(right, predicted, actual)}
        baseline = {
            "accuracy": int(actual.max()) / examples,
            "f1": _macro_f1(commonest * actual, commonest * examples, actual),
            "loss": float(torch.special.entr(actual / examples).sum()),
        }
        if len(actual) == 2:
            results["auroc"], baseline["auroc"] = self._auroc() if actual.all() else torch.nan, 0.5
        confusion = self.confusion.tolist() or None
        return results | {
            "baseline": baseline,
            "per_class": self.per_class(),
            "confusion": confusion,
        }

    def _auroc(self) -> float:
        """Of the ranks, since probabilities near 1 would tie."""
        ranks = dim_zero_cat(self.margins).cpu().unique(return_inverse=True)[1].double()
        return float(binary_auroc(ranks / len(ranks), dim_zero_cat(self.labels).cpu()))


class TagMetrics(_Hits):
    examples: Tensor

    def __init__(self, names: Names) -> None:
        super().__init__(names)
        self.add_state("examples", torch.tensor(0), "sum")

    def update(self, logits: Tensor, labels: Tensor) -> None:
        predicted, actual = logits > 0, labels > 0
        self.hits += torch.stack([predicted & actual, predicted, actual]).sum(1)
        self.examples += len(labels)

    def compute(self) -> dict[str, Any]:
        hits, examples = self.hits.cpu(), int(self.examples)
        actual = hits[2]
        # For each k, the micro F1 of always giving the k commonest tags.
        right = actual.sort(descending=True).values.cumsum(0)
        predicted = examples * torch.arange(1, len(actual) + 1)
        return {
            "f1": _macro_f1(*hits),
            "micro_f1": _macro_f1(*hits.sum(1, keepdim=True)),
            "baseline": {
                "f1": _macro_f1(actual, (actual > 0) * examples, actual),
                "micro_f1": float((2 * right / (predicted + actual.sum())).max()),
            },
            "per_class": self.per_class(),
        }


class NumberMetrics(Metric):
    pairs: list[Tensor]

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = scale
        self.add_state("pairs", [], "cat")

    def update(self, outputs: Tensor, labels: Tensor) -> None:
        self.pairs.append(torch.cat([outputs, labels], 1))

    def compute(self) -> dict[str, Any]:
        outputs, labels = dim_zero_cat(self.pairs).cpu().double().T.contiguous() / self.scale
        variance = float(labels.var(correction=0))
        varies = float(outputs.var(correction=0)) * variance > 1e-20
        standardised = [(x - x.mean()) / x.std() for x in (outputs, labels)] if varies else None
        return {
            "rmse": self.scale * float(mean_squared_error(outputs, labels, squared=False)),
            "pearson": float(pearson_corrcoef(*standardised)) if standardised else 0.0,
            "baseline": {"rmse": self.scale * variance**0.5, "pearson": 0.0, "loss": variance},
        }


def _macro_f1(right: Tensor, predicted: Tensor, actual: Tensor) -> float:
    """Over the classes that occur, in the labels or in the answers."""
    scores = (2 * right.double() / (predicted + actual))[predicted + actual > 0]
    return float(scores.mean()) if len(scores) else 0.0
