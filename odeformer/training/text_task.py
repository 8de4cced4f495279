"""What the text tasks share."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from odeformer.errors import UsageError
from odeformer.training.distillation import divergence
from odeformer.training.model_task import ModelTask, at_least_float32
from odeformer.training.task import Figures

_LOGITS = 2**25  # at a time: with a large vocabulary they would outweigh the solve's activations


class TextTask(ModelTask):
    def token_figures(
        self,
        states_of: Callable[[Any], Tensor],
        targets: Tensor,
        *,
        smoothing: float = 0.0,
        accuracy: bool = False,
    ) -> Figures:
        """Means over the tokens, or zeros if there are none.

        `states_of(model)` gives the states (tokens, dim) that predict the targets (tokens,).
        """
        vocabulary = self.model.config.vocab_size
        if len(targets) and int(targets.max()) >= vocabulary:
            raise UsageError(
                f"With vocab_size={vocabulary}, ids go up to {vocabulary - 1}, but a target is "
                f"{int(targets.max())}. Raise vocab_size."
            )
        teacher = self.teacher if self.training else None

        def totals(states: Tensor, targets: Tensor, *taught: Tensor) -> dict[str, Tensor]:
            logits = at_least_float32(self.model.head(states, self.model.embedding))
            loss = F.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing)
            sums = {"loss": loss}
            if accuracy:
                sums["accuracy"] = (logits.argmax(1) == targets).sum()
            if teacher is not None:
                wanted = teacher(lambda model: model.head(*taught, model.embedding))
                sums["distillation"] = divergence(logits, wanted)
            return sums

        rows = [states_of(self.model), targets.long(), *([teacher(states_of)] if teacher else [])]
        most = _LOGITS // 4 if self._tuning.freezes else _LOGITS  # where they would be the peak
        chunks = list(zip(*[r.split(max(1, most // vocabulary)) for r in rows], strict=True))
        recompute = len(chunks) > 1 and torch.is_grad_enabled()
        parts = [
            checkpoint(totals, *c, use_reentrant=False) if recompute else totals(*c) for c in chunks
        ]
        means = {name: sum(p[name] for p in parts) / max(1, len(targets)) for name in parts[0]}
        return {**means, "count": len(targets)}


def tensors_of(batch: Any, counts: tuple[int, ...], form: str) -> list[Tensor]:
    """The batch as a list of id tensors, if it has one of `counts` of them."""
    parts = list(batch) if isinstance(batch, list | tuple) else [batch]
    if len(parts) not in counts or not all(isinstance(p, Tensor) and p.ndim == 2 for p in parts):
        raise UsageError(f"A batch must be {form}: whole numbers of shape (batch, tokens).")
    return parts
