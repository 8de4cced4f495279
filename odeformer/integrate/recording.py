"""Seeing the solves inside a model's forward pass without changing its signature."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch
from torch import Tensor

from odeformer.integrate.solution import Stats


@dataclass
class Recording:
    kinetic: bool
    stats: list[Stats] = field(default_factory=list)
    energies: list[Tensor] = field(default_factory=list)
    ends: list[Tensor] | None = None  # each solve's last state, where they are asked for

    @property
    def nfe(self) -> float:
        return sum(stats.nfe for stats in self.stats)

    @property
    def nfe_backward(self) -> float:
        return sum(stats.nfe_backward for stats in self.stats)


_ACTIVE: ContextVar[Recording | None] = ContextVar("recording", default=None)


@contextmanager
def recording(*, kinetic: bool = False, ends: bool = False) -> Iterator[Recording]:
    """Collect each solve's statistics; with `kinetic`, make it give its kinetic energy too."""
    outer = _ACTIVE.get()
    record = Recording(kinetic, ends=[] if ends else outer.ends if outer else None)
    token = _ACTIVE.set(record)
    try:
        yield record
    finally:
        _ACTIVE.reset(token)
        if outer is not None:
            outer.stats += record.stats


@contextmanager
def unrecorded() -> Iterator[None]:
    token = _ACTIVE.set(None)
    try:
        yield
    finally:
        _ACTIVE.reset(token)


def active_recording() -> Recording | None:
    return None if torch.compiler.is_compiling() else _ACTIVE.get()
