"""Methods that choose their own steps. torchdiffeq or torchdyn runs them."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from odeformer import internals
from odeformer.integrate import libraries
from odeformer.integrate.grid import Step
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
        accepted: If given, it is filled with the times that the library stepped between.
    """

    settings: ClassVar[tuple[str, ...]] = ("rtol", "atol")
    adaptive: ClassVar[bool] = True
    backends: tuple[str, ...] = ("torchdiffeq",)
    name: str
    margin: float
    rtol: float = 1e-3
    atol: float = 1e-3
    accepted: dict[Step, list[float]] | None = None

    @property
    def library(self) -> str:
        return self.backends[0] if self.backend == "auto" else self.backend

    @property
    def stages(self) -> int:
        return 1  # at least: the library decides

    def scaled_to(self, x: Tensor) -> Method:
        return replace(self, atol=self.atol * float(state_scale(sample_peaks(x, self.real).max())))

    def step(self, f: Field, step: Step, state: State) -> State:
        return (self._solve_noting(System(f, state[0], self.real, False), step, state[0]),)

    def step_with_energy(self, f: Field, step: Step, state: State) -> tuple[State, Tensor]:
        system = System(f, state[0], self.real, kinetic=True)
        z = self._solve_noting(system, step, system.join(state[0]))
        return (system.x(z),), z[-1].abs()  # which falls if time runs backwards

    def _solve_noting(self, system: System, step: Step, z: Tensor) -> Tensor:
        z = self.solve(system, step, z)
        if self.accepted is not None:
            self.accepted[step] = [*system.starts, step.end]
        return z

    def solve(self, system: Any, step: Step, z: Tensor) -> Tensor:
        """`system` is a field with the `norm` and the `callback_step` of a `System`."""
        if self.library == "torchdyn":
            return libraries.torchdyn_odeint(self.name, system, z, step, **self._tolerances())
        return libraries.odeint(system, z, self.odeint_arguments(system, step, z))

    def odeint_arguments(self, system: System, step: Step, z: Tensor) -> dict[str, Any]:
        return libraries.adaptive(self.name, z, step, system.norm) | self._tolerances()

    def _tolerances(self) -> dict[str, float]:
        return {"rtol": self.rtol / self.margin, "atol": self.atol / self.margin}

    def on_a_fixed_grid(self) -> Method:
        """A method that takes the accepted steps again, with the library's own numbers."""
        if self.library == "torchdyn":
            c, a, b, _ = libraries.torchdyn_method(self.name, torch.float64).tableau
        else:
            c, a, b = internals.torchdiffeq_tableau(self.name)
        rows, weights = [(), *[tuple(row.tolist()) for row in a]], tuple(b.tolist())
        # In most methods the last stage lies at the new state, and only estimates the error.
        lags = weights[-1] != 0
        stages = len(weights) if lags else len(weights) - 1
        tableau = Tableau(c=(0, *c.tolist())[:stages], a=tuple(rows[:stages]), b=weights[:stages])
        stops_short = self.library == "torchdiffeq"
        return _Replayed(tableau=tableau, real=self.real, lags=lags, stops_short=stops_short)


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

        (x,) = super().step(as_the_library, step, state[:1])
        return (x, points[-1]) if self.lags else (x,)
