"""Learning from another model's predictions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from odeformer.errors import UsageError
from odeformer.integrate.recording import unrecorded
from odeformer.tasks.common.model import Model

TEACHER_SHARE = 0.5


@dataclass
class Teacher:
    """No module, so that it stays out of the student's optimiser, checkpoint and solver changes.

    Attributes:
        share: Of the objective. The rest is the loss on the data's own targets.
    """

    model: Model
    share: float

    def __post_init__(self) -> None:
        if not 0 < self.share <= 1:
            raise UsageError(f"--teacher_share must be above 0 and at most 1, not {self.share}.")
        self.model.eval()

    def check(self, student: Model) -> None:
        """Their logits must mean the same, for the same input."""
        ours, theirs = _interface(student), _interface(self.model)
        for name in ours:
            if ours[name] != theirs[name]:
                raise UsageError(
                    f"The teacher and the student differ in their {name}. Give a --teacher for "
                    "the same task and data, such as the model that --init was folded from."
                )
        if (most := self.model.settings.get("context", 0)) < student.settings.get("context", 0):
            raise UsageError(f"The teacher reads only {most} tokens. Give --data.context {most}.")

    def __call__(self, work: Callable[[Any], Tensor]) -> Tensor:
        """`work(model)`, which counts towards neither the evaluations nor the penalty."""
        with torch.no_grad(), unrecorded():
            return work(self.model)


def divergence(logits: Tensor, taught: Tensor) -> Tensor:
    """KL(teacher ‖ student), summed over the rows."""
    wanted = taught.log_softmax(1, dtype=logits.dtype)
    return F.kl_div(logits.log_softmax(1), wanted, reduction="sum", log_target=True)


def _interface(model: Model) -> dict[str, object]:
    return {
        "task": model.task,
        "labels": model.spec.labels,
        "classes": model.classes,
        "tokenizer": model.tokenizer and model.tokenizer.to_json(),
        "preprocessing": model.preprocessing,
        **{name: model.settings.get(name) for name in ("vocab_size", "image_size", "channels")},
    }
