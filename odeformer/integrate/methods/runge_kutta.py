"""Explicit Runge-Kutta methods on a fixed grid."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from odeformer.integrate import libraries
from odeformer.integrate.grid import Step
from odeformer.integrate.methods.base import Field, Method, State


@dataclass(frozen=True, kw_only=True)
class Tableau:
    """The slopes are k[i] = f(t + c[i]·h, x + h·Σ a[i][j]·k[j]), and a step adds h·Σ b[i]·k[i]."""

    c: tuple[float, ...]
    a: tuple[tuple[float, ...], ...]
    b: tuple[float, ...]


@dataclass(frozen=True, kw_only=True, eq=False)
class RungeKutta(Method):
    tableau: Tableau
    name: str = ""  # in torchdiffeq, if that is among its back ends

    def step(self, f: Field, step: Step, state: State) -> State:
        (x,), h = state, step.size
        if self.backend == "torchdiffeq" and not torch.compiler.is_compiling():
            return (libraries.odeint(f, x, libraries.fixed(self.name, x, [step.t, step.end])),)
        slopes: list[Tensor] = []
        for c, a in zip(self.tableau.c, self.tableau.a, strict=True):
            slopes.append(f(step.t + c * h, _moved(x, h, a, slopes)))
        return (_moved(x, h, self.tableau.b, slopes),)

    @property
    def stages(self) -> int:
        return len(self.tableau.b)

    def energy_weights(self, step: Step) -> Sequence[float]:
        return self.tableau.b


def _moved(x: Tensor, h: float, weights: Sequence[float], slopes: list[Tensor]) -> Tensor:
    for weight, slope in zip(weights, slopes, strict=True):
        if weight:
            x = x.add(slope, alpha=h * weight)
    return x
