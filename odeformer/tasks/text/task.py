"""What the text tasks share."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from odeformer.errors import UsageError
from odeformer.tasks.common.distillation import divergence
from odeformer.tasks.common.task import ModelTask, at_least_float32
from odeformer.training.task import Metrics

_LOGITS = 2**25  # at a time: with a large vocabulary they would outweigh the solve's activations


class TextTask(ModelTask):
    def token_metrics(
        self,
        states_of: Callable[[Any], Tensor],
        targets: Tensor,
        scored: Tensor,
        *,
        smoothing: float = 0.0,
        accuracy: bool = False,
    ) -> Metrics:
        """Means over the `scored` tokens, or zeros if there are none.

        `states_of(model)` gives a state (..., dim) for each target.
        """
        vocabulary = self.model.config.vocab_size
        places = scored.flatten().nonzero()[:, 0]
        targets = targets.flatten()[places].long()
        if (targets >= vocabulary).any():
            raise UsageError(
                f"With vocab_size={vocabulary}, ids go up to {vocabulary - 1}, but a target is "
                f"{int(targets.max())}. Raise vocab_size."
            )
        teacher = self.teacher if self.training else None

        def scored_states(model: Any) -> Tensor:
            return states_of(model).flatten(0, -2).index_select(0, places)

        def sums(states: Tensor, targets: Tensor, *teachers_states: Tensor) -> dict[str, Tensor]:
            logits = at_least_float32(self.model.head(states, self.model.embedding))
            loss = F.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing)
            found = {"loss": loss}
            if accuracy:
                found["accuracy"] = (logits.argmax(1) == targets).sum()
            if teacher is not None:
                taught = teacher(lambda model: model.head(*teachers_states, model.embedding))
                found["distillation"] = divergence(logits, taught)
            return found

        columns = [scored_states(self.model), targets]
        if teacher is not None:
            columns.append(teacher(scored_states))
        room = _LOGITS // 4 if self.tuning.freezes else _LOGITS  # where they would be the peak
        rows = max(1, room // vocabulary)
        chunks = list(zip(*[column.split(rows) for column in columns], strict=True))
        if len(chunks) > 1 and torch.is_grad_enabled():
            parts = [checkpoint(sums, *chunk, use_reentrant=False) for chunk in chunks]
        else:
            parts = [sums(*chunk) for chunk in chunks]
        count = len(targets)
        means = {name: sum(part[name] for part in parts) / max(1, count) for name in parts[0]}
        return {**means, "count": count}


def tensors_of(batch: Any, counts: tuple[int, ...], form: str) -> list[Tensor]:
    """The batch as a list of id tensors, if it has one of `counts` of them."""
    parts = list(batch) if isinstance(batch, list | tuple) else [batch]
    if len(parts) not in counts or not all(isinstance(p, Tensor) and p.ndim == 2 for p in parts):
        raise UsageError(f"A batch must be {form}: whole numbers of shape (batch, tokens).")
    return parts
