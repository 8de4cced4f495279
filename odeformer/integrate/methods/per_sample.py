"""Methods under which each sample has times of its own."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeformer.integrate.grid import Step
from odeformer.integrate.libraries import StepUnderflow
from odeformer.integrate.methods.adaptive import Adaptive
from odeformer.integrate.methods.base import Field, Method, State
from odeformer.integrate.methods.runge_kutta import RungeKutta, interpolated, moved
from odeformer.integrate.norms import sample_peaks, state_scale
from odeformer.integrate.rows import Rows, RowStep, RowTimes, Wanted, column

# The step size's controller is torchdiffeq's.
_SAFETY, _LEAST_FACTOR, _MOST_FACTOR = 0.9, 0.2, 10.0
_OVERFLOW = 1e8  # tolerances of error, beyond which a trial's graph may hold infinities


class _UnitField:
    """h·f(t + s·h, x) as a field of s, so that each row's step runs from s = 0 to 1.

    Attributes:
        slopes: What f gave.
    """

    def __init__(self, f: Any, rows: Rows, t: np.ndarray, end: np.ndarray, like: Tensor) -> None:
        self.f, self.rows, self.t, self.end = f, rows, t, end
        self.size = column(end - t, like)
        self.slopes: list[Tensor] = []

    def __call__(self, s: float | Tensor, x: Tensor) -> Tensor:
        s = float(s)
        self.slopes.append(self.f(RowTimes((1 - s) * self.t + s * self.end, self.rows), x))
        return self.slopes[-1] * self.size

    def energy(self, weights: Sequence[float], real: Tensor | None, whole: Tensor) -> Tensor:
        """Each row's part in the integral of the whole batch's mean square."""
        power = sum(w * slope.square() for w, slope in zip(weights, self.slopes, strict=False))
        energy = power * self.size.abs()
        if real is None:
            return energy / whole.numel()
        real = real.expand_as(whole)
        return torch.where(self.rows.take(real), energy, 0) / real.sum().clamp(min=1)


@dataclass(frozen=True, kw_only=True, eq=False)
class RowByRow(Method):
    """Lets any fixed method take a `RowStep`. The other rows keep their states."""

    inner: Method

    def start(self, x: Tensor) -> State:
        return self.inner.start(x)

    def step(self, f: Field, step: Step, state: State) -> State:
        return self._on_rows(self.inner.step, f, step, state)[0]

    def unstep(self, f: Field, step: Step, state: State) -> State:
        return self._on_rows(self.inner.unstep, f, step, state)[0]

    def step_with_energy(self, f: Field, step: Step, state: State) -> tuple[State, Tensor]:
        after, field = self._on_rows(self.inner.step, f, step, state)
        return after, field.energy(self.inner.energy_weights(step), self.real, state[0]).sum()

    def _on_rows(
        self, take_step: Callable[..., State], f: Field, step: Any, state: State
    ) -> tuple[State, _UnitField]:
        rows, unit = Rows(step.rows, state[0]), Step(0.0, 1.0, step.first, step.last)
        if step.inside:
            unit = replace(unit, inside=tuple(step.inside.shares), samples=step.inside.samples)
        field = _UnitField(f, rows, step.t, step.end, state[0])
        after = take_step(field, unit, tuple(map(rows.take, state)))
        if self.restarts(step) and not rows.all:  # the others have ended, or restart later
            state = self.start(self.finish(state))
        return (*map(rows.put, state, after), *after[len(state) :]), field

    def finish(self, state: State) -> Tensor:
        return self.inner.finish(state)

    @property
    def stages(self) -> int:
        return self.inner.stages

    @property
    def reversible(self) -> bool:
        return self.inner.reversible

    def restarts(self, step: Step) -> bool:
        return self.inner.restarts(step)


@dataclass
class _Running:
    """The samples that have not ended. Each attribute has a row for each."""

    numbers: np.ndarray
    t: np.ndarray
    end: np.ndarray
    size: np.ndarray  # of the next trial, without its sign
    count: np.ndarray  # of the real entries
    x: Tensor
    slope: Tensor
    atol: Tensor
    real: Tensor | None

    def only(self, kept: np.ndarray) -> "_Running":
        rows, values = Rows(kept, self.x), [getattr(self, each.name) for each in fields(self)]
        return _Running(*[_rows_of(value, rows) for value in values])

    def norm(self, value: Tensor) -> np.ndarray:
        """Each sample's root mean square, or infinity."""
        value = value if self.real is None else torch.where(self.real, value, 0)
        length = torch.linalg.vector_norm(value.reshape(len(value), -1), dim=1)
        return np.fmin(np.array(length.tolist()) / np.sqrt(self.count), np.inf)


def _rows_of(value: Any, rows: Rows) -> Any:
    if isinstance(value, Tensor):
        return rows.take(value)
    return None if value is None else value[rows.numbers]


@dataclass(frozen=True, kw_only=True, eq=False)
class PerSample(Method):
    """An adaptive method whose samples each choose their own steps, and leave when they end.

    One `step` is a whole solve. The sizes carry no gradient.

    Attributes:
        accepted: If given, it gets a list of the accepted steps for each of its own.
    """

    adaptive = True
    method: Adaptive
    wanted: Wanted
    accepted: list[list[Step]] | None = None

    def on_a_fixed_grid(self) -> Method:
        return RowByRow(inner=RungeKutta(tableau=self.method.tableau), real=self.real)

    def step(self, f: Field, step: Step, state: State) -> State:
        return self._solve(f, step, state[0], None)

    def step_with_energy(self, f: Field, step: Step, state: State) -> tuple[State, Tensor]:
        energies = [state[0].new_zeros(())]
        return self._solve(f, step, state[0], energies), torch.stack(energies).sum()

    def _solve(self, f: Field, step: Any, whole: Tensor, energies: list[Tensor] | None) -> State:
        tableau, rows = self.method.tableau, Rows(step.rows, whole)
        now = self._start(f, step, rows, whole)
        ended: list[tuple[np.ndarray, Tensor]] = []
        found: list[tuple[np.ndarray, Tensor]] = []
        steps: list[Step] = []
        while True:
            reach = self._reach(now)
            field = _UnitField(f, rows, now.t, reach, whole)
            new, increments = self._trial(field, now)
            good = self._judge(now, new, increments, np.abs(reach - now.t))
            if not good.any():
                continue
            numbers, t, end = now.numbers[good], now.t[good], reach[good]
            if inside := self.wanted.within(numbers, t, end):
                samples = good.nonzero()[0][inside.samples]
                states = interpolated(now.x, 1.0, increments, tableau, inside.shares, samples)
                found.append((inside.numbers, states))
            if self.accepted is not None:
                steps.append(RowStep(t, end, not steps, False, inside, rows=numbers))
            if energies is not None:
                energy = field.energy(tableau.b, self.real, whole)
                energies.append((energy * column(good, whole)).sum())
            if good.all():
                now.x, now.slope, now.t = new, field.slopes[-1], reach
            else:
                moves = column(good, whole).bool()
                now.x, now.slope = new.where(moves, now.x), field.slopes[-1].where(moves, now.slope)
                now.t = np.where(good, reach, now.t)
            if (done := now.t == now.end).any():
                leaving = Rows(done.nonzero()[0], now.x)
                ended.append((now.numbers[done], leaving.take(now.x)))
                if leaving.all:
                    break
                now = now.only((~done).nonzero()[0])
                rows = Rows(now.numbers, whole)
        if self.accepted is not None:
            self.accepted.append([*steps[:-1], replace(steps[-1], last=True)])
        after = Rows(step.rows, whole).put(whole, _in_order(ended))
        return (after, _in_order(found)) if step.inside else (after,)

    def _start(self, f: Any, step: RowStep, rows: Rows, whole: Tensor) -> _Running:
        method, x = self.method, rows.take(whole)
        real = None if self.real is None else rows.take(self.real.expand_as(whole))
        count = [x[0].numel()] * len(x) if real is None else real.flatten(1).sum(1).tolist()
        atol = column(np.full(len(x), method.atol / method.margin), x)
        if method.scales_atol:
            atol = atol * state_scale(sample_peaks(x, real)).view_as(atol)
        slope, span = f(RowTimes(step.t, rows), x), np.abs(step.size)
        now = _Running(
            step.rows, step.t, step.end, span, np.maximum(count, 1), x, slope, atol, real
        )
        with torch.no_grad(), np.errstate(all="ignore"):
            now.size = np.fmax(self._first_size(f, now, rows), method.min_step)
        return now

    def _first_size(self, f: Any, now: _Running, rows: Rows) -> np.ndarray:
        """Hairer, Nørsett and Wanner (1993), section II.4, but never past the end."""
        scale = now.atol.add(now.x.abs(), alpha=self.method.rtol / self.method.margin)
        state, speed = now.norm(now.x / scale), now.norm(now.slope / scale)
        guess = np.fmin(
            np.where(np.minimum(state, speed) < 1e-5, 1e-6, state / speed / 100), now.size
        )
        signed = np.copysign(guess, now.end - now.t)
        ahead = f(RowTimes(now.t + signed, rows), now.x + column(signed, now.x) * now.slope)
        change = np.maximum(speed, now.norm((ahead - now.slope) / scale) / guess)
        size = np.where(change <= 1e-15, 1e-6, (0.01 / change) ** (1 / self.method.order))
        return np.minimum(100 * guess, np.where(size > 0, size, guess))

    def _reach(self, now: _Running) -> np.ndarray:
        """Where the next trials end."""
        goal = now.end
        if not self.method.keeps_tolerance_between:
            goal = self.wanted.next_stop(now.numbers, now.t, now.end)
        ahead = goal - now.t
        lands = now.size >= np.abs(ahead)
        stuck = ~lands & (now.size <= np.spacing(np.maximum(np.abs(now.t), np.abs(now.end))))
        if stuck.any():
            raise StepUnderflow(now.t[stuck][0], now.numbers[stuck].tolist())
        return np.where(lands, goal, now.t + np.copysign(now.size, ahead))

    def _trial(self, field: _UnitField, now: _Running) -> tuple[Tensor, list[Tensor]]:
        """The new state, and each slope times the step size. The last slope is at that state."""
        tableau, increments = self.method.tableau, [now.slope * field.size]
        field.slopes.append(now.slope)
        for c, a in zip(tableau.c[1:], tableau.a[1:], strict=True):
            point = moved(now.x, 1.0, a, increments)
            increments.append(field(c, point))
        return point, increments

    def _judge(
        self, now: _Running, new: Tensor, increments: list[Tensor], length: np.ndarray
    ) -> np.ndarray:
        """Which trials are accepted. It also sets the size of each sample's next."""
        method, weights = self.method, self.method.tableau.error
        with torch.no_grad():
            estimate = moved(increments[0] * weights[0], 1.0, weights[1:], increments[1:])
            largest = now.x.abs().maximum(new.abs())
            error = now.norm(estimate / now.atol.add(largest, alpha=method.rtol / method.margin))
        shortest = np.minimum(now.size, length) <= method.min_step
        if (diverged := shortest & (error == math.inf)).any():
            raise StepUnderflow(now.t[diverged][0], now.numbers[diverged].tolist())
        good = (error <= 1) | shortest
        factor = np.minimum(_SAFETY * (error + 1e-30) ** (-1 / method.order), _MOST_FACTOR)
        factor = np.maximum(factor, np.where(error < 1, 1, _LEAST_FACTOR))
        size = np.maximum(length * factor, method.min_step)
        # A gradient of zero times an infinity is NaN, so the others take such a trial again.
        if new.requires_grad and (overflowed := ~good & (error > _OVERFLOW)).any():
            now.size = np.where(overflowed, size, now.size)
            return np.zeros_like(good)
        now.size = size
        return good


def _in_order(parts: list[tuple[np.ndarray, Tensor]]) -> Tensor:
    """The rows of all the tensors, sorted by their numbers."""
    numbers, values = zip(*parts, strict=True)
    if len(parts) == 1:
        return values[0]
    order = torch.from_numpy(np.concatenate(numbers).argsort())
    return torch.cat(values).index_select(0, order.to(values[0].device))
