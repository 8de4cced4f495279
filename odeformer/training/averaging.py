"""A moving average of the weights."""

from typing import Any

import lightning
import torch
from torch import Tensor


class WeightAverage(lightning.Callback):
    """The average is validated, is a checkpoint's `state_dict`, and is what training leaves.

    Lightning's own callback drops the raw weights when training ends, and a longer run needs them.
    """

    def __init__(self, decay: float) -> None:
        self.decay = decay
        self._weights: list[Tensor] = []  # the task's, once it is being fitted
        self.average: list[Tensor] = []
        self.raw: list[Tensor] = []  # set aside while the task holds the average

    def on_fit_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self._weights = [p for p in pl_module.parameters() if p.requires_grad]
        self.average = [
            start.detach().to(p.device, torch.promote_types(p.dtype, torch.float32), copy=True)
            for start, p in zip(self.average or self._weights, self._weights, strict=True)
        ]
        self._use_raw()

    def on_train_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self._updates = trainer.global_step

    @torch.no_grad()
    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step == self._updates:  # gradients are still being accumulated
            return
        self._updates = trainer.global_step
        # The memory grows with the run, so that a short one does not stay near its first weights.
        decay = min(self.decay, self._updates / (self._updates + 9))
        for average, weight in zip(self.average, self._weights, strict=True):
            average.lerp_(weight.to(average.dtype), 1 - decay)

    def on_validation_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self._use_average()

    def on_validation_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self._use_raw()

    def on_train_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self._use_average()

    def state_dict(self) -> dict[str, Any]:
        raw = self.raw or [weight.detach() for weight in self._weights]
        return {"average": self.average, "raw": raw} if self._weights else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.average, self.raw = state_dict["average"], state_dict["raw"]

    def on_save_checkpoint(
        self, trainer: lightning.Trainer, pl_module: Any, checkpoint: dict[str, Any]
    ) -> None:
        averages = dict(zip(self._weights, self.average, strict=False))
        for name, weight in pl_module.named_parameters(remove_duplicate=False):
            if weight in averages and name in checkpoint["state_dict"]:
                checkpoint["state_dict"][name] = averages[weight].to(weight.dtype)

    def _use_average(self) -> None:
        if self._weights and not self.raw:
            self.raw = [weight.detach().clone() for weight in self._weights]
            self._fill(self.average)

    def _use_raw(self) -> None:
        if self._weights and self.raw:
            self._fill(self.raw)
            self.raw = []

    @torch.no_grad()
    def _fill(self, values: list[Tensor]) -> None:
        for weight, value in zip(self._weights, values, strict=True):
            weight.copy_(value)
