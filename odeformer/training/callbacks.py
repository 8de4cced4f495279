"""Small callbacks that a task adds to its trainer. A subclass cannot override these away."""

import math
from contextlib import ExitStack
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import Timer


class Preparation(lightning.Callback):
    """What a task changes in its modules to train or score them is undone when the trainer ends."""

    def __init__(self) -> None:
        self._undo = ExitStack()

    def setup(self, trainer: lightning.Trainer, pl_module: Any, stage: str) -> None:
        pl_module._prepare(stage == "fit", self._undo)

    def teardown(self, *_: Any, **__: Any) -> None:
        self._undo.close()

    def on_exception(self, *_: Any, **__: Any) -> None:
        self._undo.close()


class GraphSteps(lightning.Callback):
    """Tells torch's CUDA graphs when their outputs may be overwritten.

    A solve calls one compiled step many times, and torch would guess that each call is a new pass.
    """

    def on_train_batch_start(
        self, trainer: lightning.Trainer, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if batch_idx % trainer.accumulate_grad_batches == 0:
            torch.compiler.cudagraph_mark_step_begin()

    def on_validation_batch_start(self, *_: Any, **__: Any) -> None:
        torch.compiler.cudagraph_mark_step_begin()

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start


class RunLength(lightning.Callback):
    """Knows how many updates a run will make, and has the last one validated even in mid-epoch."""

    def __init__(self) -> None:
        self._estimate = math.inf

    def updates(self, trainer: lightning.Trainer) -> float:
        """Where only `max_time` limits them, at the pace so far. Infinite if nothing does."""
        planned = trainer.estimated_stepping_batches
        return planned if 0 <= planned < math.inf else self._estimate

    def on_train_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self._validation_interval = trainer.check_val_every_n_epoch

    def on_train_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        timers = [each for each in trainer.callbacks if isinstance(each, Timer)]
        if timers and trainer.global_step and (left := timers[0].time_remaining()) is not None:
            share_spent = timers[0].time_elapsed() / (timers[0].time_elapsed() + left)
            self._estimate = trainer.strategy.broadcast(trainer.global_step / share_spent)

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any, **__: Any) -> None:
        if _made_last_update(trainer):
            trainer.should_stop = True  # which is what makes Lightning validate now
            trainer.check_val_every_n_epoch = 1

    def on_train_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        trainer.check_val_every_n_epoch = self._validation_interval
        if _made_last_update(trainer):
            trainer.should_stop = False  # so that the trainer can be given more to do

    def state_dict(self) -> dict[str, Any]:
        return {"estimate": self._estimate}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._estimate = state_dict["estimate"]


def _made_last_update(trainer: lightning.Trainer) -> bool:
    return 0 <= trainer.estimated_stepping_batches <= trainer.global_step
