"""Methods of two states, in which the older leaps over the newer. They can be undone exactly.

The start and every increment are rounded to multiples of `resolution`. Float addition is exact on
those, so subtracting the same increment gives the earlier state back bit for bit.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from odeformer import internals
from odeformer.integrate.grid import Step
from odeformer.integrate.methods.base import Field, Method, State

_FEWEST_UNITS = 10  # of the resolution in a mean increment, below which it is too coarse
_VISIBLE = 1e-3  # of the state's peak, which rounding must be able to reach to earn a warning


@dataclass(frozen=True, kw_only=True, eq=False)
class TwoStates(Method):
    """Both start at x. A step moves the older by 2h·f(t, newer), which makes it the newer."""

    settings: ClassVar[tuple[str, ...]] = ("steps", "resolution")
    resolution: float | None = None
    _increments: dict[float, Tensor] = field(default_factory=dict, init=False)  # a sample, by time

    def start(self, x: Tensor) -> State:
        unit = self.unit(x.dtype)
        x = _rounded(x / unit) * unit
        return x, x

    def step(self, f: Field, step: Step, state: State) -> State:
        newer, older = state
        if self.restarts(step):
            older = newer
        slope = f(step.t, newer)
        if step.last and not torch.compiler.is_compiling() and step.t not in self._increments:
            self._increments[step.t] = slope.detach().abs().mean() * abs(self._length(step))
        return self._leap(older, slope, self._length(step)), newer

    def unstep(self, f: Field, step: Step, state: State) -> State:
        newer, older = state
        return older, self._leap(newer, f(step.t, older), -self._length(step))

    @property
    def stages(self) -> int:
        return 1

    def _length(self, step: Step) -> float:
        return step.size if self.restarts(step) else 2 * step.size

    def _leap(self, x: Tensor, slope: Tensor, length: float) -> Tensor:
        unit = self.unit(x.dtype)
        return x.add(_rounded(slope * (length / unit)), alpha=unit)

    def unit(self, dtype: torch.dtype) -> float:
        """The resolution, or its default."""
        return self.resolution or (2.0**-40 if dtype == torch.float64 else 2.0**-12)

    def limit(self, dtype: torch.dtype) -> float:
        return 2 * self.unit(dtype) / torch.finfo(dtype).eps  # beyond it, floats skip multiples

    def review(self, dtype: torch.dtype, steps: int, peak: float) -> None:
        unit = self.unit(dtype)
        if (steps + 1) * unit / 2 <= _VISIBLE * peak:
            return
        if 0 < float(torch.stack([*self._increments.values()]).mean()) < _FEWEST_UNITS * unit:
            warnings.warn(
                "The solver's resolution is over a tenth of its mean increment, so rounding adds "
                "up to a visible error. Lower resolution, take fewer steps or use float64.",
                stacklevel=2,
            )


@dataclass(frozen=True, kw_only=True, eq=False)
class Leapfrog(TwoStates):
    """X[n+1] = X[n-1] + 2h·f(t[n], X[n]). On each field it starts afresh, with a step of Euler."""

    def restarts(self, step: Step) -> bool:
        return step.first

    def energy_weights(self, step: Step) -> Sequence[float]:
        """The trapezoid rule. The end is never evaluated, so the last step stands in for it."""
        return [1 - 0.5 * step.first + 0.5 * step.last]


@dataclass(frozen=True, kw_only=True, eq=False)
class Coupled(TwoStates):
    """It never starts afresh, so it can be undone across weight sets. Its result is the mean."""

    def finish(self, state: State) -> Tensor:
        newer, older = state
        return (newer + older) / 2


def _rounded(fresh: Tensor) -> Tensor:
    """To whole numbers, with the gradient of the identity. It may overwrite its argument."""
    if internals.intercepted():
        return fresh + (fresh.round() - fresh).detach()
    fresh.detach().round_()
    return fresh
