"""Training an image classifier."""

from collections.abc import Mapping
from typing import Any, ClassVar

from odeformer.tasks.common.classification import Classification
from odeformer.tasks.common.task import COMMON_DEFAULTS, task_keywords
from odeformer.tasks.images.model import ImageClassifier


class ImageClassification(Classification):
    """Classifies images. A batch is (images, labels), with images from 0 to 1.

    Args:
        metric: What picks the best model: accuracy (the default), f1, auroc or loss.
        class_weights: balanced, so that each class counts the same in the training loss, or a
            list with a weight for each.
    """

    model_class = ImageClassifier
    defaults: ClassVar[Mapping[str, Any]] = {
        **COMMON_DEFAULTS,
        "dim": 64,
        "heads": 2,
        "depth": 4,
        "rotary": 10.0,
        "convolution": 3,
        "lr": 1e-2,
    }

    @task_keywords(model_class, defaults)
    def __init__(
        self,
        num_classes: int | None = None,
        image_size: int | list[int] | None = None,
        channels: int = 3,
        *,
        metric: str | None = None,
        class_weights: str | list[float] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(
            num_classes=num_classes, image_size=image_size, channels=channels, **settings
        )
        self._configure(metric, class_weights)
