"""Explicit Runge-Kutta methods on a fixed grid."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from odeformer.integrate import libraries
from odeformer.integrate.grid import Step
from odeformer.integrate.methods.base import Field, Method, State


@dataclass(frozen=True, kw_only=True)
class Tableau:
    """The slopes are k[i] = f(t + c[i]·h, x + h·Σ a[i][j]·k[j]), and a step adds h·Σ b[i]·k[i].

    There may be one more slope than weights in b. It lies at the new state, and serves these:

    Attributes:
        error: The weights that estimate a step's error.
        dense: After a share θ of the step, slope i has the weight Σ dense[p][i]·θ^(p + 1).
    """

    c: tuple[float, ...]
    a: tuple[tuple[float, ...], ...]
    b: tuple[float, ...]
    error: tuple[float, ...] = ()
    dense: tuple[tuple[float, ...], ...] = ()


@dataclass(frozen=True, kw_only=True, eq=False)
class RungeKutta(Method):
    tableau: Tableau
    name: str = ""  # in torchdiffeq, if that is among its back ends

    def step(self, f: Field, step: Step, state: State) -> State:
        (x,), h = state, step.size
        if self.backend == "torchdiffeq" and not torch.compiler.is_compiling():
            return (libraries.odeint(f, x, libraries.fixed(self.name, x, [step.t, step.end]))[0],)
        slopes: list[Tensor] = []
        tableau = self.tableau
        for n in range(len(tableau.c) if step.inside else self.stages):
            slopes.append(f(step.t + tableau.c[n] * h, moved(x, h, tableau.a[n], slopes)))
        after = moved(x, h, tableau.b, slopes[: self.stages])
        if not step.inside:
            return (after,)
        shares = [(time - step.t) / h for time in step.inside]
        return after, interpolated(x, h, slopes, tableau, shares, step.samples)

    @property
    def interpolates(self) -> bool:
        return bool(self.tableau.dense) and self.backend != "torchdiffeq"

    @property
    def stages(self) -> int:
        return len(self.tableau.b)

    def energy_weights(self, step: Step) -> Sequence[float]:
        return self.tableau.b


def interpolated(
    x: Tensor, h: float, slopes: list[Tensor], tableau: Tableau, shares: Any, samples: Any
) -> Tensor:
    """The states after those shares of a step: of the whole batch, or each of one of `samples`."""
    dense = torch.tensor(tableau.dense, dtype=torch.float64, device="cpu")
    powers = dense.new_tensor(shares) ** torch.arange(1, len(dense) + 1, device="cpu")[:, None]
    weights = torch.cat([torch.ones_like(powers[:1]), h * dense.T @ powers]).to(x)
    terms = torch.stack([x, *slopes])
    if samples is None:
        terms = terms[:, None]
    else:
        terms = terms.index_select(1, torch.from_numpy(samples).to(x.device))
    return (weights.view(*weights.shape, *[1] * (terms.ndim - 2)) * terms).sum(0)


def moved(x: Tensor, h: float, weights: Sequence[float], slopes: list[Tensor]) -> Tensor:
    for weight, slope in zip(weights, slopes, strict=True):
        if weight:
            x = x.add(slope, alpha=h * weight)
    return x
