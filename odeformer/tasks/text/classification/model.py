"""A model that labels a text."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from odeformer.tasks.text.config import HEAD_ACTIVATIONS, TextClassifierConfig
from odeformer.tasks.text.model import TextModel
from odeformer.transformer.products import Linear


class DeepHead(Linear):
    """Logits for classes, behind a square matrix and an activation."""

    def __init__(self, dim: int, classes: int, bias: bool, activation: str) -> None:
        super().__init__(dim, classes, bias)
        self.project, self.activation = Linear(dim, dim), activation

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(HEAD_ACTIVATIONS[self.activation](self.project(x)))


class TextClassifier(TextModel):
    """Maps token ids (batch, tokens) to logits, through each text's pooled vector.

    With `labels="numbers"` it gives (batch, 1), in the labels' own unit. Without classes, it
    gives the tokens' states.
    """

    task, pipeline = "TextClassification", "text-classification"
    config_class = TextClassifierConfig
    fixed: ClassVar[Mapping[str, Any]] = {"cross_attention": False, "condition_dim": None}

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        dim, classes = self.encoder.config.dim, self.config.num_classes
        activation, bias = self.config.head_activation, self.config.pooling != "last"  # as in Llama
        self.head: nn.Module
        if not classes:  # BERT's pooler is only kept, for the way back to transformers
            self.head = nn.ModuleDict({"project": Linear(dim, dim)} if activation else {})
        elif activation:
            self.head = DeepHead(dim, classes, bias, activation)
        else:
            self.head = Linear(dim, classes, bias)

    def forward(self, ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        if not self.config.num_classes:
            return self.encode(ids, attention_mask)
        outputs = self.head(self._pooled(ids, attention_mask))
        if self.config.labels != "numbers":
            return outputs
        wide = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        return self.config.label_mean + self.config.label_scale * wide
