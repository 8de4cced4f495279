"""Training a text classifier."""

from collections.abc import Mapping
from typing import Any, ClassVar

from odeformer.tasks.common.classification import Classification
from odeformer.tasks.common.task import COMMON_DEFAULTS, task_keywords
from odeformer.tasks.text.classification.model import TextClassifier
from odeformer.tasks.text.model import ids_and_mask
from odeformer.tasks.text.task import TextTask


class TextClassification(Classification, TextTask):
    """Classifies texts. A batch is (ids, labels), with -1 as padding, or (ids, mask, labels).

    Labels are whole numbers for classes, floats for numbers, and (batch, tags) of 0 and 1 for tags.

    Args:
        metric: What picks the best model: accuracy (the default), f1, auroc or loss. For
            numbers: rmse, pearson or loss. For tags: f1, micro_f1, accuracy or loss.
        class_weights: balanced, so that each class counts the same in the training loss, or a
            list with a weight for each.
    """

    model_class = TextClassifier
    budget: ClassVar[Mapping[str, int]] = {"max_epochs": 6}
    defaults: ClassVar[Mapping[str, Any]] = {
        **COMMON_DEFAULTS,
        "dim": 64,
        "heads": 2,
        "depth": 4,
        "dropout": 0.1,
        "rotary": 10_000.0,
        "lr": 1e-3,
    }

    @task_keywords(model_class, defaults)
    def __init__(
        self,
        num_classes: int | None = None,
        vocab_size: int | None = None,
        context: int | None = None,
        *,
        metric: str | None = None,
        class_weights: str | list[float] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(
            num_classes=num_classes, vocab_size=vocab_size, context=context, **settings
        )
        self._configure(metric, class_weights)

    def inputs_of(self, batch: Any) -> tuple[Any, ...]:
        inputs = super().inputs_of(batch)
        return ids_and_mask(*inputs) if len(inputs) == 1 else inputs
