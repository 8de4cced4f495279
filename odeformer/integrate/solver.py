"""How a solve is integrated and differentiated, as plain values."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, asdict, dataclass, fields, replace
from typing import Any, Self

import torch

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.integrate.gradients import MODES, mode_for
from odeformer.integrate.methods import METHODS, Adaptive, Method
from odeformer.integrate.methods.leapfrog import TwoStates

BACKENDS = ("auto", "torchdiffeq", "torchdyn", "native")
_PER_METHOD = ("steps", "rtol", "atol", "resolution", "min_step", "per_sample")


@dataclass(frozen=True)
class Solver:
    """A method, its step control and a gradient mode.

    Args:
        method: Fixed: `euler`, `midpoint`, `heun2`, `heun3`, `rk4`, `leapfrog`, `coupled`.
            Adaptive: `adaptive_heun`, `bosh3`, `dopri5`, `dopri8`, `tsit5`.
        steps: Steps of a fixed method over the whole interval. By default one per unit of
            time, rounded up.
        rtol: Relative tolerance of an adaptive method, by default 1e-3. Like `atol` it bounds
            each step's error; the result's can be far larger.
        atol: Absolute tolerance of an adaptive method. By default it is 1e-3, times the size of
            the start if that is far below 1.
        per_sample: Whether each sample of an adaptive method chooses its own steps, and leaves
            the batch when it ends. Its result then does not depend on the others.
        min_step: The least step size of an adaptive method. A step of that size is accepted
            whatever its error, which bounds the work.
        resolution: What `leapfrog` and `coupled` round to, a power of two. By default 2**-12
            in float32 and 2**-40 in float64, and finer where that would lose digits.
        max_nfe: A pass, forward or backward, that needs more evaluations raises `SolveError`.
            Those that are repeated from a checkpoint do not count.
        gradient: `backprop`, `checkpoint`, `adjoint`, `backsolve`, or with `leapfrog` and
            `coupled` also `reversible`.
        checkpoints: The most states to keep; the rest are computed again. By default
            `checkpoint` keeps all, and `adjoint` 8.
        backend: `torchdiffeq`, `torchdyn`, `native` or `auto`.
    """

    method: str = "euler"
    _: KW_ONLY
    steps: int | None = None
    rtol: float | None = None
    atol: float | None = None
    per_sample: bool = False
    min_step: float | None = None
    resolution: float | None = None
    max_nfe: int = 10_000
    gradient: str = "backprop"
    checkpoints: int | None = None
    backend: str = "auto"

    def __new__(cls, *args: Any, **settings: Any) -> Self:
        for name in settings:
            checks.one_of("solver setting", name, [field.name for field in fields(cls)])
        return super().__new__(cls)

    def __post_init__(self) -> None:
        checks.one_of("method", self.method, METHODS)
        checks.one_of("gradient", self.gradient, MODES)
        checks.one_of("backend", self.backend, BACKENDS)
        for name, value in asdict(self).items():
            if not _usable(self.method, name, value):
                raise UsageError(_refusal(self.method, name, value))
        for name in ("steps", "max_nfe", "checkpoints", "rtol", "atol", "min_step", "resolution"):
            value = getattr(self, name)
            if value is None and name != "max_nfe":
                continue
            count = name in ("steps", "max_nfe", "checkpoints")
            (checks.whole if count else checks.positive)(name, value)
            object.__setattr__(self, name, int(value) if count else float(value))  # not NumPy's
        if mode_for(self.gradient, METHODS[self.method], self.checkpoints) is None:
            raise UsageError(
                f"checkpoints={self.checkpoints} limits the states that checkpoint and adjoint "
                f"keep, but gradient is {self.gradient!r}. Set gradient='checkpoint' or 'adjoint', "
                "or leave checkpoints out."
            )
        if not isinstance(self.per_sample, bool):
            raise UsageError(f"per_sample must be True or False, not {self.per_sample!r}.")
        if self.per_sample and not mode_for(self.gradient, METHODS[self.method], None, True):
            raise UsageError(f"gradient={self.gradient!r} cannot serve per_sample. Use 'adjoint'.")
        if self.min_step and not self.per_sample and _library(self) == "torchdyn":
            raise UsageError("torchdyn has no min_step. Set per_sample=True, or use dopri5.")
        if self.resolution is not None and math.frexp(self.resolution)[0] != 0.5:
            raise UsageError(
                f"resolution must be a power of two, such as 2**-12 = {2**-12}, "
                f"not {self.resolution}."
            )

    @property
    def adaptive(self) -> bool:
        """Whether the method chooses its own steps."""
        return METHODS[self.method].adaptive

    def replace(self, **changes: Any) -> "Solver":
        """A copy with `changes`. A new method or mode drops the settings that it cannot use."""
        return Solver(**merged(asdict(self), changes))


def merged(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`Solver.replace` on settings that may be incomplete."""
    if "method" in changes:
        checks.one_of("method", changes["method"], METHODS)
        settings = {name: v for name, v in settings.items() if _usable(changes["method"], name, v)}
    result = {**settings, **changes}
    if result.get("checkpoints") and "checkpoints" not in changes:
        method = METHODS.get(result.get("method", Solver.method))
        if method and not mode_for(result.get("gradient", Solver.gradient), method, 1):
            del result["checkpoints"]
    return result


def method_of(solver: Solver, **more: Any) -> Method:
    """Its method, with its settings."""
    method = METHODS[solver.method]
    given = {name: getattr(solver, name) for name in method.settings}
    given |= {"steps": None, "per_sample": None}  # which shape the grid
    given = {name: value for name, value in given.items() if value is not None}
    return replace(method, backend=solver.backend, **given, **more)


def gradients_of(method: str, per_sample: bool = False) -> list[str]:
    return [name for name in MODES if mode_for(name, METHODS[method], None, per_sample)]


def label(solver: Solver, span: float) -> str:
    """Such as `rk4, 4 steps` or `dopri5, 0.001`."""
    if solver.adaptive:
        each = ", per sample" if solver.per_sample else ""
        return f"{solver.method}, {tolerances(solver)['rtol']:g}{each}"
    steps = step_count(solver, span)
    return f"{solver.method}, {steps} step{'s' * (steps != 1)}"


def as_solver(value: Solver | Mapping[str, Any] | None) -> Solver:
    """A solver from its stored form."""
    if isinstance(value, Solver):
        return value
    if value is None or isinstance(value, Mapping):
        return Solver(**(value or {}))
    raise UsageError(f"solver must be a Solver, such as Solver('rk4', steps=4), not {value!r}.")


def step_count(solver: Solver, span: float) -> int:
    """The steps that a fixed method takes over an interval of length `span`."""
    # The margin keeps a span such as 4.4 - 1.4 from rounding up to one step too many.
    return solver.steps or max(1, math.ceil(abs(span) - 1e-9))


def tolerances(solver: Solver) -> dict[str, float]:
    return {"rtol": solver.rtol or Adaptive.rtol, "atol": solver.atol or Adaptive.atol}


def resolution(solver: Solver) -> float:
    """What its method rounds a state of float32 to, or 0 if it does not round."""
    method = method_of(solver)
    return method.unit(torch.float32) if isinstance(method, TwoStates) else 0.0


def _library(solver: Solver) -> str:
    return METHODS[solver.method].backends[0] if solver.backend == "auto" else solver.backend


def _usable(method: str, name: str, value: object) -> bool:
    row = METHODS[method]
    if name == "gradient":
        return value in gradients_of(method)
    if name == "backend":
        return value == "auto" or value in row.backends
    unset = value is None or value is False
    return unset or name not in _PER_METHOD or name in row.settings


def _refusal(method: str, name: str, value: object) -> str:
    row = METHODS[method]
    choices = {"gradient": gradients_of(method), "backend": ["auto", *row.backends]}
    valid = choices.get(name, row.settings)
    others = [other for other in METHODS if _usable(other, name, value)]
    return (
        f"{method} cannot use {name}={value!r}; it takes: {', '.join(valid)}. "
        f"For {name}={value!r}, set the method to one of: {', '.join(others)}."
    )
