"""Classifying images and texts."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch.nn.functional as F

from odeformer.errors import UsageError
from odeformer.models.image import ImageClassifier
from odeformer.models.text import TextClassifier, ids_and_mask
from odeformer.training.distillation import divergence
from odeformer.training.model_task import ModelTask, at_least_float32, task_keywords
from odeformer.training.task import Figures
from odeformer.training.text_task import TextTask


class _Classification(ModelTask):
    metric = "accuracy"
    higher_is_better = True

    def step(self, batch: Any) -> Figures:
        *inputs, labels = batch
        logits = at_least_float32(self.model(*inputs))
        count = logits.shape[1]
        if labels.shape != logits.shape[:1] or labels.is_floating_point():
            raise UsageError(
                f"Labels must be whole numbers of shape (batch,) = ({len(logits)},), not "
                f"{labels.dtype} of shape {tuple(labels.shape)}."
            )
        if ((labels < 0) | (labels >= count)).any():
            raise UsageError(
                f"With num_classes={count}, labels go from 0 to {count - 1}, but this batch has "
                f"{int(labels.min())} to {int(labels.max())}. Renumber them, or raise num_classes."
            )
        accuracy = (logits.argmax(1) == labels).float().mean()
        figures = {"loss": F.cross_entropy(logits, labels.long()), "accuracy": accuracy}
        if self.teacher is not None and self.training:
            taught = self.teacher(lambda model: model(*inputs))
            figures["distillation"] = divergence(logits, taught) / len(logits)
        return figures


class ImageClassification(_Classification):
    """Classifies images. A batch is (images, labels), with images from 0 to 1."""

    model_class = ImageClassifier

    @task_keywords(model_class)
    def __init__(
        self,
        num_classes: int | None = None,
        image_size: int | list[int] | None = None,
        channels: int = 3,
        *,
        dim: int = 64,
        heads: int = 2,
        depth: int = 4,
        lr: float = 2e-3,
        **settings: Any,
    ) -> None:
        settings |= {"num_classes": num_classes, "image_size": image_size, "channels": channels}
        super().__init__(dim=dim, heads=heads, depth=depth, lr=lr, **settings)


class TextClassification(_Classification, TextTask):
    """Classifies texts. A batch is (ids, labels), with -1 as padding, or (ids, mask, labels)."""

    model_class = TextClassifier
    budget: ClassVar[Mapping[str, int]] = {"max_epochs": 6}

    @task_keywords(model_class)
    def __init__(
        self,
        num_classes: int | None = None,
        vocab_size: int | None = None,
        context: int | None = None,
        *,
        dim: int = 64,
        heads: int = 2,
        depth: int = 4,
        dropout: float = 0.1,
        lr: float = 1e-3,
        **settings: Any,
    ) -> None:
        settings |= {"num_classes": num_classes, "vocab_size": vocab_size, "context": context}
        super().__init__(dim=dim, heads=heads, depth=depth, dropout=dropout, lr=lr, **settings)

    def step(self, batch: Any) -> Figures:
        return super().step((*ids_and_mask(batch[0]), batch[1]) if len(batch) == 2 else batch)
