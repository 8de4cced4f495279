"""Classifying images and texts."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch.nn.functional as F

from odeformer.errors import UsageError
from odeformer.models.image import ImageClassifier
from odeformer.models.text import TextClassifier, ids_and_mask
from odeformer.training.distillation import divergence
from odeformer.training.model_task import ModelTask, widened
from odeformer.training.task import Figures
from odeformer.training.text_task import TextTask


class _Classification(ModelTask):
    metric = "accuracy"
    higher_is_better = True

    def step(self, batch: Any) -> Figures:
        *inputs, labels = batch
        logits = widened(self.model(*inputs))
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
    """Classifies images. A batch is (images, labels), with images from 0 to 1.

    Args:
        num_classes: The number of classes. The command takes it from the data.
        image_size: A side, or [height, width]. The command takes it from the data.
        channels: 1 for grey, 3 for colour. The command takes it from the data.
        tokenizer: conv, convolutions with attention pooling, or patch, with a class token.
        patch_size: Pixels a side for each token; by default enough for at most 8 × 8 tokens.
        dim: The width of a token.
        heads: Attention heads.
        depth: The length of the interval. One unit is one ordinary layer.
        lr: AdamW's peak learning rate.
    """

    model_class = ImageClassifier
    data_classes = ("ImageFolder", "Digits", "FashionMNIST", "CIFAR10", "CIFAR100")

    def __init__(
        self,
        num_classes: int | None = None,
        image_size: int | list[int] | None = None,
        channels: int = 3,
        *,
        tokenizer: str = "conv",
        patch_size: int | None = None,
        dim: int = 64,
        heads: int = 2,
        depth: int = 4,
        lr: float = 2e-3,
        **kwargs: Any,
    ) -> None:
        own = {"num_classes": num_classes, "image_size": image_size, "channels": channels}
        own |= {"tokenizer": tokenizer, "patch_size": patch_size}  # type: ignore[dict-item]
        super().__init__(own, dim=dim, heads=heads, depth=depth, lr=lr, **kwargs)


class TextClassification(_Classification, TextTask):
    """Classifies texts. A batch is (ids, labels), with -1 as padding, or (ids, mask, labels).

    Args:
        num_classes: The number of classes. The command takes it from the data.
        vocab_size: The number of token ids. The command takes it from the data.
        context: The most tokens in a text. The command takes it from the data.
        causal: Whether a token sees only earlier ones, as it does after --init from a
            LanguageModeling run.
        dim: The width of a token.
        heads: Attention heads.
        depth: The length of the interval. One unit is one ordinary layer.
        dropout: The rate on the embeddings and on each branch's output.
        lr: AdamW's peak learning rate.
    """

    model_class = TextClassifier
    data_classes = ("LabelledText",)
    budget: ClassVar[Mapping[str, int]] = {"max_epochs": 6}

    def __init__(
        self,
        num_classes: int | None = None,
        vocab_size: int | None = None,
        context: int | None = None,
        *,
        causal: bool = False,
        dim: int = 64,
        heads: int = 2,
        depth: int = 4,
        dropout: float = 0.1,
        lr: float = 1e-3,
        **kwargs: Any,
    ) -> None:
        own = {"num_classes": num_classes, "vocab_size": vocab_size, "context": context}
        own |= {"causal": causal}
        super().__init__(own, dim=dim, heads=heads, depth=depth, dropout=dropout, lr=lr, **kwargs)

    def step(self, batch: Any) -> Figures:
        return super().step((*ids_and_mask(batch[0]), batch[1]) if len(batch) == 2 else batch)
