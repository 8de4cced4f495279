"""Measuring the adjoint's error while it trains."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import lightning
from torch import Tensor

from odeformer.diagnostics.gradients import gradient_error
from odeformer.integrate.solution import SolveError
from odeformer.models.base import solving_parts

THRESHOLD = 0.2  # of the relative error
INTERVAL = 50  # updates; a check costs at most about two of them
SAMPLES = 8


class GradientWatch(lightning.Callback):
    """Logs `train/gradient_error`, and warns the first time that it passes the threshold."""

    def __init__(self) -> None:
        self._warned = False
        self._checked = -1

    def on_train_batch_start(
        self, trainer: lightning.Trainer, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        update = trainer.global_step + 1
        due = update % INTERVAL == 0 or update == trainer.estimated_stepping_batches
        if not due or update == self._checked or not trainer.is_global_zero:
            return
        self._checked = update
        if all(part.solver.gradient != "adjoint" for part in solving_parts(pl_module)):
            return
        small = first(batch, SAMPLES)

        def loss() -> Tensor:
            with trainer.precision_plugin.forward_context():
                return pl_module.objective(pl_module.figures(small))

        try:
            error = gradient_error(pl_module, loss)
        except SolveError:
            error = math.inf
        except NotImplementedError:
            self._warn("The adjoint's gradient goes unchecked, because the task has no step().")
            return
        for logger in trainer.loggers:
            logger.log_metrics({"train/gradient_error": error}, step=trainer.global_step)
        if not error <= THRESHOLD:
            self._warn(
                f"The adjoint's gradient is {error:.0%} off at update {update} (the threshold is "
                f"{THRESHOLD:.0%}), so training may be failing in silence. Take more steps or a "
                "tighter tolerance; or use the method leapfrog with the gradient mode "
                "reversible, which is exact in the same memory."
            )

    def _warn(self, message: str) -> None:
        if not self._warned:
            warnings.warn(message, stacklevel=2)
        self._warned = True


def first(batch: Any, count: int) -> Any:
    """The first examples of a batch."""
    if isinstance(batch, Tensor):
        return batch[:count] if batch.ndim else batch
    if isinstance(batch, Mapping):
        return {name: first(part, count) for name, part in batch.items()}
    if not isinstance(batch, list | tuple):
        return batch
    if not any(isinstance(part, Tensor | Mapping | list | tuple) for part in batch):
        return batch[:count]  # a value for each example, such as its text
    parts = [first(part, count) for part in batch]
    return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
