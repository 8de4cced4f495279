"""Small callbacks that a task adds to its trainer."""

from typing import Any

import lightning
import torch
from lightning.pytorch import strategies

from odeformer.errors import UsageError
from odeformer.models.base import ode_transformers
from odeformer.training.sharding import check_shardable

_SHARDING = (
    strategies.FSDPStrategy,
    strategies.ModelParallelStrategy,
    strategies.DeepSpeedStrategy,
)


class StrategyCheck(lightning.Callback):
    def setup(self, trainer: lightning.Trainer, pl_module: Any, stage: str) -> None:
        check_strategy(trainer.strategy)
        if stage == "fit":
            check_shardable(pl_module, trainer)


def check_strategy(strategy: object) -> None:
    name = strategy if isinstance(strategy, str) else type(strategy).__name__
    if isinstance(strategy, _SHARDING) or any(s in name.lower() for s in ("fsdp", "deepspeed")):
        raise UsageError(
            f"The strategy {name} shards the weights in a way that a solve cannot use, since it "
            "calls the field many times in both passes. Use strategy='fully_shard', or 'ddp'."
        )


class Compiling(lightning.Callback):
    """Compiles the fields, and tells torch's CUDA graphs when their outputs may be overwritten.

    A solve calls one compiled step many times, and torch would guess that each call is a new pass.
    """

    def __init__(self, mode: str) -> None:
        self.mode = mode

    def setup(self, trainer: lightning.Trainer, pl_module: Any, stage: str) -> None:
        for transformer in ode_transformers(pl_module):
            transformer.compile(mode=self.mode)

    def on_train_batch_start(
        self, trainer: lightning.Trainer, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        if batch_idx % trainer.accumulate_grad_batches == 0:
            torch.compiler.cudagraph_mark_step_begin()

    def on_validation_batch_start(self, *_: Any, **__: Any) -> None:
        torch.compiler.cudagraph_mark_step_begin()

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start


class FinalValidation(lightning.Callback):
    """Validate after the last update, wherever in an epoch it falls."""

    def on_train_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self._last = trainer.estimated_stepping_batches
        self._interval = trainer.check_val_every_n_epoch

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any, **__: Any) -> None:
        if 0 <= self._last <= trainer.global_step:
            trainer.should_stop = True  # which is what makes Lightning validate now
            trainer.check_val_every_n_epoch = 1

    def on_train_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        trainer.check_val_every_n_epoch = self._interval
        if 0 <= self._last <= trainer.global_step:
            trainer.should_stop = False  # so that the trainer can be given more to do
