"""Methods that choose their own steps. torchdiffeq or torchdyn runs them."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from odeformer import internals
from odeformer.integrate import libraries
from odeformer.integrate.grid import Step, steps_through
from odeformer.integrate.libraries import System
from odeformer.integrate.methods.base import Field, Method, State
from odeformer.integrate.methods.runge_kutta import RungeKutta, Tableau
from odeformer.integrate.norms import sample_peaks, state_scale


@dataclass(frozen=True, kw_only=True, eq=False)
class Adaptive(Method):
    """One `step` is a whole solve by the library, from one time that it must land on to the next.

    Attributes:
        margin: Errors add up, so each of the library's steps is held to the tolerance divided by
            this. That bounds no result: it is enough for a pendulum's swing, but not for orbits.
        scales_atol: Whether `atol` is a default, which a sample far below 1 lowers.
        accepted: If given, it gets a list of the library's steps for each of its own.
    """

    settings: ClassVar[tuple[str, ...]] = ("rtol", "atol", "min_step", "per_sample")
    adaptive: ClassVar[bool] = True
    backends: tuple[str, ...] = ("torchdiffeq",)
    name: str
    order: int
    margin: float
    rtol: float = 1e-3
    atol: float = 1e-3
    min_step: float = 0.0
    scales_atol: bool = False
    accepted: list[list[Step]] | None = None

    @property
    def library(self) -> str:
        return self.backends[0] if self.backend == "auto" else self.backend

    @property
    def stages(self) -> int:
        return 1  # at least: the library decides

    @property
    def tableau(self) -> Tableau:
        return _tableau(self.name, self.library)

    @property
    def keeps_tolerance_between(self) -> bool:
        """Whether its tableau's interpolant does. That is a cubic, or for dopri5 a quartic."""
        return self.order <= len(self.tableau.dense) + 1

    @property
    def interpolates(self) -> bool:
        return self.name == "dopri5" and self.library == "torchdiffeq"  # its others are too coarse

    def scaled_to(self, x: Tensor) -> Method:
        return replace(self, atol=self.atol * float(state_scale(sample_peaks(x, self.real).max())))

    def step(self, f: Field, step: Step, state: State) -> State:
        return self._noted(System(f, state[0], self.real, False), step, state[0])[0]

    def step_with_energy(self, f: Field, step: Step, state: State) -> tuple[State, Tensor]:
        system = System(f, state[0], self.real, kinetic=True)
        after, z = self._noted(system, step, system.join(state[0]))
        return after, z[-1].abs()  # which falls if time runs backwards

    def _noted(self, system: System, step: Step, z: Tensor) -> tuple[State, Tensor]:
        """The state after the step, and z at its end."""
        path = self.solve(system, step, z)
        if self.accepted is not None:
            self.accepted.append(steps_through([*system.starts, step.end], step.inside))
        return system.state(path), path[-1]

    def solve(self, system: Any, step: Step, z: Tensor) -> Tensor:
        """z at each time inside the step and at its end, stacked.

        `system` is a field with the `norm` and the `callback_step` of a `System`.
        """
        if self.library == "torchdyn":
            return libraries.torchdyn_odeint(self.name, system, z, step, **self._tolerances())[None]
        return libraries.odeint(system, z, self.odeint_arguments(system, step, z))

    def odeint_arguments(self, system: System, step: Step, z: Tensor) -> dict[str, Any]:
        arguments = libraries.adaptive(self.name, z, step, system.norm, self.min_step)
        return arguments | self._tolerances()

    def _tolerances(self) -> dict[str, float]:
        return {"rtol": self.rtol / self.margin, "atol": self.atol / self.margin}

    def on_a_fixed_grid(self) -> Method:
        lags, stops_short = self.name == "adaptive_heun", self.library == "torchdiffeq"
        return _Replayed(tableau=self.tableau, real=self.real, lags=lags, stops_short=stops_short)


@cache
def _tableau(name: str, library: str) -> Tableau:
    """The library's own numbers, with a last slope at the new state, and an interpolant."""
    if library == "torchdyn":
        times, rows, weights, errors = libraries.torchdyn_method(name, torch.float64).tableau
    else:
        times, rows, weights, errors = internals.torchdiffeq_tableau(name)
    c, a = [0, *times.tolist()], [(), *[tuple(row.tolist()) for row in rows]]
    b, error = weights.tolist(), errors.tolist()
    if b[-1] != 0:  # in the others, the last slope is at the new state already
        c, a, b, error = [*c, 1], [*a, tuple(b)], [*b, 0], [*error, 0]
    # Hermite's cubic has the states and the slopes of both ends.
    whole, (first, *_, last) = np.array(b), np.eye(len(b))
    dense = np.array([first, 3 * whole - 2 * first - last, first + last - 2 * whole])
    if name == "dopri5":  # a multiple of 16·θ²·(1 − θ)² takes it through Shampine's midpoint
        missing = np.array(internals.torchdiffeq_midpoint(name)) - [1 / 2, 1 / 4, 1 / 8] @ dense
        dense = np.array([*dense, 0 * whole]) + np.outer([0, 16, -32, 16], missing)
    return Tableau(
        c=tuple(c[: len(b)]),
        a=tuple(a[: len(b)]),
        b=tuple(b[:-1]),
        error=tuple(error),
        dense=tuple(map(tuple, dense.tolist())),
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class _Replayed(RungeKutta):
    """With two habits of the libraries.

    Attributes:
        lags: Whether a step's first slope is the last of the step before, though that was not
            taken at the new state. The state then also holds where it was taken.
        stops_short: Whether the end of a step is evaluated just before its time.
    """

    lags: bool
    stops_short: bool

    def start(self, x: Tensor) -> State:
        return (x, x) if self.lags else (x,)

    def step(self, f: Field, step: Step, state: State) -> State:
        ends = torch.tensor([step.end, step.t], dtype=state[0].dtype, device="cpu")
        latest = float(ends[0].nextafter(ends[1])) if self.stops_short else step.end
        points: list[Tensor] = []

        def as_the_library(t: float | Tensor, x: Tensor) -> Tensor:
            lagging = self.lags and not points and not step.first
            points.append(state[1] if lagging else x)
            return f(min(t, latest) if step.size > 0 else max(t, latest), points[-1])

        after = super().step(as_the_library, step, state[:1])
        return (after[0], points[-1]) if self.lags else after
