"""Saving the state that a run resumes from."""

import inspect
import io
import math
import time
import warnings
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import Checkpoint

from odeformer import migrations
from odeformer.files.safe import replacing
from odeformer.runs.folder import CHECKPOINT, Folder
from odeformer.runs.log import Log
from odeformer.runs.stopping import Stopped, StopRequest
from odeformer.training.resume_state import (
    ResumeState,
    between_updates,
    epoch_is_over,
    validation_follows,
)

STOPPING = "stopping_callbacks"  # a checkpoint's key for the names of those that can end the run
_CHECKPOINT_SECONDS = 60  # and after each validation
_CHECKPOINT_SHARE = 0.02  # of the time, which makes a large model's rarer


class Checkpoints(Checkpoint):
    """Saves now and then. After a signal it saves, and stops the run.

    A checkpoint is made only after an update and whatever validation is due, so that nothing is
    half done in it.
    """

    def __init__(self, folder: Folder, log: Log, saves: bool) -> None:
        self.folder, self._log, self._saves = folder, log, saves
        self.resume_state, self.request = ResumeState(), StopRequest()
        self._due = time.monotonic() + _CHECKPOINT_SECONDS
        self._stopping = 0  # the signal, once the run is saved

    def on_load_checkpoint(
        self, trainer: lightning.Trainer, pl_module: Any, checkpoint: dict[str, Any]
    ) -> None:
        self.resume_state.load(migrations.checkpoint(checkpoint))

    def on_fit_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self.request.listen_early(trainer)

    def on_train_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self._log.updates = lambda: trainer.global_step
        self.resume_state.restore(trainer)
        self.request.listen(trainer)
        if trainer.is_global_zero:
            _warn_of_jump(trainer)

    def on_train_epoch_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self.resume_state.epoch_starts(trainer)

    def on_train_batch_start(self, trainer: lightning.Trainer, *_: Any, **__: Any) -> None:
        if self._stopping:  # only now has the saved update been logged
            trainer.strategy.barrier()
            raise Stopped(self._stopping)
        self.resume_state.batch_starts(trainer)

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any, **__: Any) -> None:
        if not epoch_is_over(trainer):
            self._save_if_due(trainer, waits=validation_follows(trainer))

    def on_validation_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        if trainer.sanity_checking:
            return
        self._due = -math.inf
        if not epoch_is_over(trainer):
            self._save_if_due(trainer)

    def on_train_epoch_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        if self.resume_state.moved:
            self._save_if_due(trainer)

    def on_train_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        if (
            self.resume_state.moved
        ):  # last of all, since a resume takes this one to mean that all is done
            self._checkpoint(trainer)

    def _save_if_due(self, trainer: lightning.Trainer, waits: bool = False) -> None:
        if not between_updates(trainer):
            return
        number, due = self.request.number, time.monotonic() > self._due
        if trainer.world_size > 1:  # a signal may reach any one device
            own = torch.tensor([number, due, waits], device=trainer.strategy.root_device)
            number, due, waits = trainer.strategy.all_gather(own).amax(0).tolist()
        if (number or due) and not waits:
            self._checkpoint(trainer)
            self._stopping = number

    def _checkpoint(self, trainer: lightning.Trainer) -> None:
        if not self._saves:
            return
        start = time.monotonic()
        checkpoint = self.resume_state.checkpoint(trainer)
        if trainer.is_global_zero:
            kinds = map(type, trainer.callbacks)  # type: ignore[attr-defined]
            checkpoint[STOPPING] = [kind.__name__ for kind in kinds if _can_stop(kind)]
            self._log.flush()
            content = io.BytesIO()  # torch hides the cause when its own write fails
            torch.save(migrations.stamp(checkpoint), content)
            with replacing(self.folder.path / CHECKPOINT) as scratch:
                scratch.write_bytes(content.getbuffer())
        trainer.strategy.barrier()
        self._due = start + max(_CHECKPOINT_SECONDS, (time.monotonic() - start) / _CHECKPOINT_SHARE)


def _can_stop(kind: type) -> bool:
    """A callback ends the training by setting the trainer's `should_stop`."""
    methods = inspect.getmembers(kind, inspect.isfunction)
    return any("should_stop" in method.__code__.co_names for _, method in methods)


def _warn_of_jump(trainer: lightning.Trainer) -> None:
    """The schedule spans the whole run, so it moves when a resume changes the run's length."""
    for config in trainer.lr_scheduler_configs[:1]:
        schedule = config.scheduler
        if not isinstance(schedule, torch.optim.lr_scheduler.LambdaLR):
            return
        before = float(schedule.get_last_lr()[0])
        now = float(schedule.base_lrs[0] * schedule.lr_lambdas[0](schedule.last_epoch))
        if not math.isclose(before, now, rel_tol=1e-6):
            total = trainer.estimated_stepping_batches
            span = f"spans {total:,} updates" if 0 <= total < math.inf else "has no end"
            warnings.warn(
                f"The schedule now {span}, so after update {trainer.global_step:,} the learning "
                f"rate jumps from {before:.3g} to {now:.3g}. The result differs from that of a "
                "run which had this length from its start.",
                stacklevel=2,
            )
