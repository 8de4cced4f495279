"""A run's place in its data and its random numbers, so that a resumed run is the unstopped one.

Lightning restores its counters, but starts the loader again. This file holds every use of its
private loops.
"""

import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import lightning
import numpy as np
import torch
from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ProgressBar
from lightning.pytorch.utilities.seed import isolate_rng

from odeformer.data.base import ByLength, Examples

_KEY = "place"  # in the checkpoint


class Place:
    """An epoch's order follows from the random state at its start, so a resume draws it again and
    passes over the batches that were trained on.
    """

    def __init__(self) -> None:
        self.moved = False  # whether this process has trained on a batch
        self._stored: dict[str, Any] | None = None
        self._epoch = self._drawn = 0  # the latter counts the batches of the loader's iterator
        self._start: dict[str, Any] = {}  # the random state before those
        self._renewed = False  # whether the iterator is newer than that state

    def load(self, checkpoint: dict[str, Any]) -> None:
        self._stored = checkpoint.get(_KEY)

    def restore(self, trainer: lightning.Trainer) -> None:
        """When training starts."""
        stored, loop = self._stored, trainer.fit_loop
        devices = stored["devices"] if stored else []
        own = devices[trainer.global_rank] if trainer.global_rank < len(devices) else None
        if own is not None:
            _set_random_state(own["now"], trainer)
        elif offset := trainer.global_step * trainer.world_size + trainer.global_rank:
            # Or all devices would draw the same masks, and an old run its first batches again.
            torch.manual_seed(torch.initial_seed() + offset * 1_000_003 & (2**63 - 1))
        self._start = _random_state(trainer)
        if stored is None:
            if trainer.global_step:
                _warn(
                    trainer,
                    "The checkpoint does not hold the order of the data, so the rest of its epoch "
                    "is drawn anew.",
                )
        elif stored["drawn"]:
            self._go_into_epoch(trainer, stored, own or {"start": self._start, "now": self._start})
        else:  # the next epoch starts as any other does
            loop.epoch_loop.restarting = False
            loop.on_iteration_done()

    def _go_into_epoch(self, trainer: Any, stored: dict[str, Any], own: dict[str, Any]) -> None:
        loop, task = trainer.fit_loop, trainer.lightning_module
        for callback in trainer.callbacks:  # Lightning tells none of an epoch that had begun
            if isinstance(callback, ProgressBar | GradientAccumulationScheduler):
                callback.on_train_epoch_start(trainer, task)
        self._drawn, self._renewed, self._start = stored["drawn"], stored["renewed"], own["start"]
        if not (same := stored["shape"] == _shape(trainer)):
            self._drawn = _keep_share(trainer, stored["shape"]["batches"])
        loaders, fetcher = loop._combined_loader, loop._data_fetcher
        for loader in loaders.flattened:
            _set_sampler_epoch(loader, trainer.current_epoch)
        _set_random_state(self._start, trainer)
        if not loaders._state_dicts():
            if self._renewed:
                iter(fetcher)
            with _unbuilt(loaders.flattened):
                for _ in range(self._drawn):
                    next(fetcher, None)
            fetcher.fetched -= self._drawn  # which Lightning adds by itself
        elif loop._combined_loader_states_to_load:  # loaders that keep their own place
            loaders._load_state_dicts(loop._combined_loader_states_to_load)
            iter(fetcher)
        for sampler, order in zip(_by_length(trainer), own.get("orders", ()), strict=False):
            if same and len(order) == len(sampler.order):
                sampler.order = order
        _set_random_state(own["now"], trainer)

    def epoch_starts(self, trainer: lightning.Trainer) -> None:
        loop = trainer.fit_loop
        resuming = loop.is_resuming or loop.epoch_loop.restarting
        self._renewed = trainer.current_epoch > 0 and not resuming
        self._start, self._drawn = _random_state(trainer), 0

    def batch_starts(self, trainer: lightning.Trainer) -> None:
        if not self.moved and trainer.lightning_module.automatic_optimization:
            # This count says which updates are logged, and slips on a resume.
            trainer.fit_loop.epoch_loop._batches_that_stepped = trainer.global_step
        self.moved, self._epoch, self._drawn = True, trainer.current_epoch, self._drawn + 1

    def checkpoint(self, trainer: lightning.Trainer) -> dict[str, Any]:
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

        orders = [list(sampler.order) for sampler in _by_length(trainer)]
        own = {"start": self._start, "now": _random_state(trainer), "orders": orders}
        devices = [own] * trainer.world_size
        if trainer.world_size > 1 and torch.distributed.is_initialized():
            torch.distributed.all_gather_object(devices, own)
        place = {"drawn": 0 if ended else self._drawn, "renewed": self._renewed}
        return checkpoint | {_KEY: place | {"shape": _shape(trainer), "devices": devices}}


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


def validate_aside(trainer: lightning.Trainer) -> None:
    """A whole validation as training starts, which loggers take for a sanity check."""
    steps, trainer.num_sanity_val_steps = trainer.num_sanity_val_steps, float("inf")
    trainer.fit_loop.epoch_loop.val_loop.restarting = False
    with isolate_rng(include_cuda=False):
        trainer._run_sanity_check()
    trainer.num_sanity_val_steps = steps
    if bar := trainer.progress_bar_callback:  # which the check has closed
        bar.on_train_start(trainer, trainer.lightning_module)


def _shape(trainer: lightning.Trainer) -> dict[str, float]:
    return {
        "batches": trainer.num_training_batches,
        "devices": trainer.world_size,
        "accumulated": trainer.accumulate_grad_batches,
    }


def _keep_share(trainer: lightning.Trainer, batches_before: float) -> int:
    """Move to the same share of an epoch that is now cut up in another way."""
    counts: Any = trainer.fit_loop.epoch_loop.batch_progress.current
    made, batches = counts.ready, trainer.num_training_batches
    if batches + batches_before < float("inf"):
        made = int(made * batches // batches_before)
    made -= made % trainer.accumulate_grad_batches
    counts.ready = counts.started = counts.processed = counts.completed = made
    _warn(
        trainer,
        "The data, the batch size or the devices have changed, so the run is no longer the one "
        f"that was stopped. It goes on at the same share of its epoch, after batch {made:,}.",
    )
    return made


def _by_length(trainer: Any) -> list[ByLength]:
    """These draw as the epoch goes on, so the state at its start does not give their order."""
    loaders = trainer.fit_loop._combined_loader.flattened
    samplers = [getattr(loader, "batch_sampler", None) for loader in loaders]
    return [sampler for sampler in samplers if isinstance(sampler, ByLength)]


@contextmanager
def _unbuilt(loaders: list[Any]) -> Iterator[None]:
    """For a while, our own data sets spare the work of making their batches."""
    found = [getattr(loader, "dataset", None) for loader in loaders]
    ours = {examples: examples.batch for examples in found if isinstance(examples, Examples)}
    try:
        for examples in ours:
            examples.batch = list
        yield
    finally:
        for examples, batch in ours.items():
            examples.batch = batch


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


def _warn(trainer: lightning.Trainer, message: str) -> None:
    if trainer.is_global_zero:
        warnings.warn(message, stacklevel=2)
