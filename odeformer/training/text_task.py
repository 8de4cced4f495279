"""What the text tasks share."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from odeformer.training.model_task import ModelTask


class TextTask(ModelTask):
    def token_loss(self, logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        """The mean over (tokens, vocabulary) and (tokens,); zero if there are none."""
        if len(targets) and int(targets.max()) >= logits.shape[1]:
            raise ValueError(
                f"With vocab_size={logits.shape[1]}, ids go up to {logits.shape[1] - 1}, but a "
                f"target is {int(targets.max())}. Raise vocab_size."
            )
        wide = logits if logits.element_size() >= 4 else logits.float()
        total = F.cross_entropy(wide, targets.long(), reduction="sum", label_smoothing=smoothing)
        return total / max(1, len(targets))


def tensors_of(batch: Any, counts: tuple[int, ...], form: str) -> list[Tensor]:
    """The batch as a list of id tensors, if it has one of `counts` of them."""
    parts = list(batch) if isinstance(batch, list | tuple) else [batch]
    if len(parts) not in counts or not all(isinstance(p, Tensor) and p.ndim == 2 for p in parts):
        raise ValueError(f"A batch must be {form}: whole numbers of shape (batch, tokens).")
    return parts
