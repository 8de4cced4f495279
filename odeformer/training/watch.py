"""Measuring the error of `backsolve`'s gradient while it trains."""

import math
import warnings
from typing import Any

import lightning
from torch import Tensor

from odeformer.diagnostics.gradients import gradient_error
from odeformer.integrate.solution import SolveError
from odeformer.transformer.solvers import solving_parts

THRESHOLD = 0.2  # of the relative error
INTERVAL = 50  # updates; a check costs about three of them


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
        if all(part.solver.gradient != "backsolve" for part in solving_parts(pl_module)):
            return

        def loss() -> Tensor:
            with trainer.precision_plugin.forward_context():
                return pl_module.objective(pl_module.step_metrics(batch))

        try:
            error = gradient_error(pl_module, loss)
        except SolveError:
            error = math.inf
        except NotImplementedError:
            self._warn("backsolve's gradient goes unchecked, because the task has no step().")
            return
        for logger in trainer.loggers:
            logger.log_metrics({"train/gradient_error": error}, step=trainer.global_step)
        if not error <= THRESHOLD:
            self._warn(
                f"backsolve's gradient is {error:.0%} off at update {update} (the threshold is "
                f"{THRESHOLD:.0%}), so training may be failing in silence. Take more steps, or use "
                "the gradient mode adjoint, which is right in constant memory."
            )

    def _warn(self, message: str) -> None:
        if not self._warned:
            warnings.warn(message, stacklevel=2)
        self._warned = True
