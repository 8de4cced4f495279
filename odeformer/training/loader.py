"""A loader whose pass follows from one seed, so that it can start at any batch."""

import multiprocessing
import os
import random
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import BatchSampler, DataLoader, Dataset

_SORTED_TOGETHER = 50  # batches


class Examples(Dataset[Any]):
    """A data set that makes a whole batch at once, which costs far less than one by one.

    `batch` may draw from the global generators of torch, NumPy and Python. A worker may get it as
    a pickle, so it should hold what is large in a `SharedArray`. With `lengths`, training batches
    hold examples of similar length, so that little time goes into padding.
    """

    def __init__(
        self, count: int, batch: Callable[[list[int]], Any], lengths: Sequence[int] | None = None
    ) -> None:
        self.count, self.batch, self.lengths = count, batch, lengths

    def __len__(self) -> int:
        return self.count

    def __getitems__(self, indices: list[int]) -> Any:
        return self.batch(indices)


@dataclass(frozen=True)
class _Pass:
    seed: int | None = None  # until it is drawn
    given: int = 0  # the batches that have been handed out


class SeededLoader(DataLoader[Any]):
    """Each batch is made under a seed of its own, so neither workers nor a resume change it."""

    _latest = _Pass()
    _resuming = False

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._latest if self._latest.given < len(self) else _Pass())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._latest, self._resuming = _Pass(**state), True

    def __iter__(self) -> Any:
        self._latest, self._resuming = self._latest if self._resuming else _Pass(), False
        return self._batches(self._latest)  # which starts once the sampler has been told its epoch

    def _batches(self, start: _Pass) -> Iterator[Any]:
        examples: Any = self.dataset
        seed = int(torch.randint(2**31, ())) if start.seed is None else start.seed
        with _seeded(seed):
            order = self._order(examples.lengths)
        jobs = [(seed + 1 + indices[0], indices) for indices in order[start.given :]]
        batches = DataLoader(
            _SeededBatches(examples.batch),
            batch_size=None,
            sampler=jobs,
            num_workers=self.num_workers,
            collate_fn=as_is,
            pin_memory=self.pin_memory,
            worker_init_fn=self.worker_init_fn,
            generator=torch.Generator(),  # so that it takes no number from the training's
        )
        for given, batch in enumerate(batches, start.given + 1):
            self._latest = _Pass(seed, given)
            yield batch

    def _order(self, lengths: Sequence[int] | None) -> list[list[int]]:
        size = self.batch_size or 1
        if lengths is None:
            return list(BatchSampler(self.sampler, size, drop_last=False))
        batches: list[list[int]] = []
        for pool in BatchSampler(self.sampler, size * _SORTED_TOGETHER, drop_last=False):
            batches += BatchSampler(sorted(pool, key=lengths.__getitem__), size, drop_last=False)
        random.shuffle(batches)
        return batches


class _SeededBatches(Dataset[Any]):
    def __init__(self, batch: Callable[[list[int]], Any]) -> None:
        self.batch = batch

    def __getitem__(self, job: tuple[int, list[int]]) -> Any:
        seed, indices = job
        with _seeded(seed):
            return self.batch(indices)


def as_is(batch: Any) -> Any:
    return batch


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with isolate_rng(include_cuda=False):
        random.seed(seed)
        np.random.seed(random.getrandbits(32))
        torch.default_generator.manual_seed(random.getrandbits(63))
        yield


def leave_signals_to_parent(_worker: int) -> None:
    """A run that is told to stop first finishes its update and saves, and needs its workers."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        stops = {signal.SIGTERM, signal.SIGHUP}
        parent: Any = multiprocessing.parent_process()

        def exit_when_parent_says() -> None:
            while signal.sigwaitinfo(stops).si_pid != parent.pid:
                pass
            os._exit(0)

        signal.pthread_sigmask(signal.SIG_BLOCK, stops)
        threading.Thread(target=exit_when_parent_says, daemon=True).start()
