"""A run's place in its data and its random numbers, so that a resumed run is the unstopped one.

Lightning restores its counters, but starts the loader again. This file holds every use of its
private loops.
"""

import random
import warnings
from typing import Any

import lightning
import numpy as np
import torch
from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ProgressBar

from odeformer.training.loader import SeededLoader

_KEY = "place"  # in the checkpoint


class ResumeState:
    """Keeps each device's random state, and the state of its loaders.

    Attributes:
        moved: Whether this process has trained on a batch.
    """

    def __init__(self) -> None:
        self.moved = False
        self._stored: dict[str, Any] | None = None
        self._epoch = 0  # of the latest batch
        self._at_epoch_start: dict[str, Any] = {}  # the random state

    def load(self, checkpoint: dict[str, Any]) -> None:
        self._stored = checkpoint.get(_KEY)

    def restore(self, trainer: Any) -> None:
        """When training starts."""
        if offset := trainer.global_step * trainer.world_size + trainer.global_rank:
            # For a device with no stored state. Or all devices would draw the same dropout masks.
            torch.manual_seed((torch.initial_seed() + offset * 1_000_003) % 2**63)
        self._at_epoch_start = now = _random_state(trainer)
        if self._stored is None:
            return
        own: dict[str, Any] = {"random": now, "random_at_epoch_start": now, "loaders": []}
        if trainer.global_rank < len(self._stored["devices"]):
            own = self._stored["devices"][trainer.global_rank]
        self._at_epoch_start = own["random_at_epoch_start"]
        loop = trainer.fit_loop
        loop._combined_loader._load_state_dicts(own["loaders"])
        if loop.epoch_loop.batch_progress.current.ready:
            self._go_into_epoch(trainer, self._stored["shape"])
        else:
            iter(loop._data_fetcher)  # so that the loaders take up their state
            loop.epoch_loop.restarting = False  # and the next epoch starts as any other does
            loop.on_iteration_done()
        _set_random_state(own["random"], trainer)

    def _go_into_epoch(self, trainer: Any, shape_before: dict[str, float]) -> None:
        for callback in trainer.callbacks:  # Lightning tells none of an epoch that had begun
            if isinstance(callback, ProgressBar | GradientAccumulationScheduler):
                callback.on_train_epoch_start(trainer, trainer.lightning_module)
        if shape_before != _shape(trainer):
            _keep_share(trainer, shape_before["batches"])
        loaders, fetcher = trainer.fit_loop._combined_loader, trainer.fit_loop._data_fetcher
        done = trainer.fit_loop.epoch_loop.batch_progress.current.ready
        for loader in loaders.flattened:
            _set_sampler_epoch(loader, trainer.current_epoch)
            if isinstance(loader, SeededLoader):
                loader.load_state_dict(loader.state_dict() | {"given": done % len(loader)})
        if loaders._state_dicts():
            iter(fetcher)
            return
        # A user's loader that keeps no state can only be read up to its place.
        _set_random_state(self._at_epoch_start, trainer)
        if trainer.current_epoch > 0:  # the first epoch's iterator was made before it started
            iter(fetcher)
        for _ in range(done):
            next(fetcher, None)
        fetcher.fetched -= done  # which Lightning adds by itself

    def epoch_starts(self, trainer: lightning.Trainer) -> None:
        self._at_epoch_start = _random_state(trainer)

    def batch_starts(self, trainer: lightning.Trainer) -> None:
        if not self.moved and trainer.lightning_module.automatic_optimization:
            # This count says which updates are logged, and slips on a resume.
            trainer.fit_loop.epoch_loop._batches_that_stepped = trainer.global_step
        self.moved, self._epoch = True, trainer.current_epoch

    def checkpoint(self, trainer: Any) -> dict[str, Any]:
        """Lightning's, as if a batch and its validation had just ended. Every device must ask."""
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        ended = epoch_is_over(trainer)
        counters = checkpoint["loops"]["fit_loop"]
        begun, over = self._epoch + 1, self._epoch + ended
        for counts in counters["epoch_progress"].values():
            counts.update(ready=begun, started=begun, processed=over, completed=over)
        batches = counters["epoch_loop.batch_progress"]
        total, current = batches["total"], batches["current"]
        batches["total"] = dict.fromkeys(total, total["ready"])
        batches["current"] = dict.fromkeys(current, 0 if ended else current["ready"])
        batches["is_last_batch"] = False

        own = {
            "random": _random_state(trainer),
            "random_at_epoch_start": self._at_epoch_start,
            "loaders": trainer.fit_loop._combined_loader._state_dicts(),
        }
        devices = [own] * trainer.world_size
        if trainer.world_size > 1 and torch.distributed.is_initialized():
            torch.distributed.all_gather_object(devices, own)
        return checkpoint | {_KEY: {"shape": _shape(trainer), "devices": devices}}


class LoaderStates(lightning.Callback):
    """Lightning drops the stored state of a loader that was set up early, as a schedule needs."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        loop = trainer.fit_loop
        if loop.restarting and loop._combined_loader_states_to_load:
            loop._load_combined_loader_states()
            iter(loop._data_fetcher)


def epoch_is_over(trainer: lightning.Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def validation_follows(trainer: Any) -> bool:
    return trainer.fit_loop.epoch_loop._should_check_val_fx(trainer.fit_loop._data_fetcher)


def between_updates(trainer: lightning.Trainer) -> bool:
    """Whether no gradient is being accumulated, and training goes on."""
    loop = trainer.fit_loop
    last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
    return not (
        loop._should_accumulate()
        or (trainer.should_stop and loop._can_stop_early)
        or 0 <= trainer.max_steps <= trainer.global_step
        or (last_epoch and epoch_is_over(trainer))
    )


def _shape(trainer: lightning.Trainer) -> dict[str, float]:
    return {
        "batches": trainer.num_training_batches,
        "devices": trainer.world_size,
        "accumulated": trainer.accumulate_grad_batches,
    }


def _keep_share(trainer: lightning.Trainer, batches_before: float) -> None:
    """Move to the same share of an epoch that is now cut up in another way."""
    counts: Any = trainer.fit_loop.epoch_loop.batch_progress.current
    made, batches = counts.ready, trainer.num_training_batches
    if batches + batches_before < float("inf"):
        made = int(made * batches // batches_before)
    made -= made % trainer.accumulate_grad_batches
    counts.ready = counts.started = counts.processed = counts.completed = made
    if trainer.is_global_zero:
        warnings.warn(
            "The batch size, the accumulation or the devices have changed, so the run is no longer "
            f"the one that was stopped. It goes on at the same share of its epoch, after batch "
            f"{made:,}.",
            stacklevel=2,
        )


def _random_state(trainer: lightning.Trainer) -> dict[str, Any]:
    """In values that load under `weights_only`."""
    numpy: Any = np.random.get_state()
    state = {"python": random.getstate(), "numpy": (numpy[0], numpy[1].tolist(), *numpy[2:])}
    device = trainer.strategy.root_device
    if device.type in ("cuda", "mps"):
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state | {"torch": torch.get_rng_state()}


def _set_random_state(state: dict[str, Any], trainer: lightning.Trainer) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"].cpu())
    device = trainer.strategy.root_device
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type].cpu(), device)
