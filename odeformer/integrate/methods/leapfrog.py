"""Methods of two states, in which the older leaps over the newer. They can be undone exactly.

The start and every increment are rounded to multiples of `resolution`. Float addition is exact on
those, so subtracting the same increment gives the earlier state back bit for bit.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
from torch import Tensor

from odeformer import internals
from odeformer.integrate.grid import Step
from odeformer.integrate.methods.base import Field, Method, State
from odeformer.integrate.norms import SMALL, sample_peaks
from odeformer.integrate.solution import SolveError

_FEWEST_UNITS = 10  # of the resolution in a mean increment or a state, below which it is too coarse
_UNITS = 256  # that a refined resolution gives an increment, and below which a sample is small
_VISIBLE = 1e-3  # of the state's peak, which rounding must be able to reach to count
_ROUNDED_AWAY = (
    "The state is so small that the solver's resolution rounds it away. Lower resolution, scale "
    "the state up, or use float64."
)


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

    def refined(
        self, start: Tensor, end: Tensor, peak: Tensor, steps: int, may_repeat: bool
    ) -> Method | None:
        unit = self.unit(start.dtype)
        if self.resolution is not None or not may_repeat or internals.traced():
            self._check_resolution(unit, peak, steps)
            return None
        sizes = sample_peaks(torch.atleast_2d(start.abs().maximum(end.abs())), self.real)
        smallest = torch.where(sizes > 0, sizes, math.inf).min()
        smallest, largest = torch.stack([smallest, peak]).tolist()
        increment = self._lost_increment(unit, largest, steps)
        wanted = increment / _UNITS if increment else math.inf
        if smallest < _UNITS * unit:
            wanted = min(wanted, smallest / _UNITS * SMALL)
        # The range must still hold twice the largest value.
        finest = max(largest, increment * steps) * torch.finfo(start.dtype).eps
        if max(wanted, finest) > unit / 2:
            return None
        return replace(self, resolution=2.0 ** math.ceil(math.log2(max(wanted, finest))))

    def _check_resolution(self, unit: float, peak: Tensor, steps: int) -> None:
        """Where it cannot be refined."""
        lost = (peak > 0) & (peak < _FEWEST_UNITS * unit)
        if torch.compiler.is_compiling():
            internals.assert_in_graph(~lost, _ROUNDED_AWAY)
        elif internals.largest_value(lost):
            raise SolveError(_ROUNDED_AWAY)
        elif not internals.traced() and self._lost_increment(unit, float(peak), steps):
            warnings.warn(
                "The solver's resolution is over a tenth of its mean increment, so rounding adds "
                "up to a visible error. Lower resolution, take fewer steps or use float64.",
                stacklevel=2,
            )

    def _lost_increment(self, unit: float, peak: float, steps: int) -> float:
        """The mean increment if rounding it adds up to a visible error, or else 0."""
        if (steps + 1) * unit / 2 <= _VISIBLE * peak:
            return 0.0
        increment = float(torch.stack([*self._increments.values()]).mean())
        return increment if increment < _FEWEST_UNITS * unit else 0.0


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
