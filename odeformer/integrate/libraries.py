"""Calling torchdiffeq and torchdyn. Each is imported on first use, since that takes a while."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from odeformer.integrate.grid import Step
from odeformer.integrate.norms import mean_square, sample_sizes

_OVERFLOW = 1e12  # the error of a trial step that overflowed: it is rejected, and shortened most


class StepUnderflow(Exception):
    """An adaptive method cannot get past a time: the arguments are that, and the rows if known."""


class System:
    """A field as a library calls it, on a state z that is x, or x with the energy behind it.

    Attributes:
        starts: The times from which an adaptive method has stepped.
        latest: The x of the latest evaluation.
        on_backward_step: Is called with the start of each accepted step of a backward solve.
    """

    def __init__(
        self, f: Callable[..., Tensor], like: Tensor, real: Tensor | None, kinetic: bool
    ) -> None:
        self.f, self.shape, self.real, self.kinetic = f, like.shape, real, kinetic
        self.starts: list[float] = []
        self.latest = like.detach()
        self._errors: Tensor | None = None
        self.on_backward_step: Callable[[float], None] | None = None

    def __call__(self, t: float | Tensor, z: Tensor) -> Tensor:
        x = self.x(z)
        self.latest, slope = x.detach(), self.f(t, x)
        return self.join(slope, mean_square(slope, self.real)) if self.kinetic else slope

    def join(self, x: Tensor, energy: Tensor | None = None) -> Tensor:
        if not self.kinetic:
            return x
        return torch.cat([x.flatten(), x.new_zeros(1) if energy is None else energy[None]])

    def x(self, z: Tensor) -> Tensor:
        return z[:-1].view(self.shape) if self.kinetic else z

    def state(self, path: Tensor) -> tuple[Tensor, ...]:
        """From z inside a step and at its end, what a method returns for that step."""
        if self.kinetic:
            path = path[:, :-1].reshape(-1, *self.shape)
        return (path[-1], path[:-1]) if len(path) > 1 else (path[-1],)

    def norm(self, error: Tensor) -> Tensor:
        self._errors = sample_sizes(self.x(error), self.real)
        size = self._errors.max()
        return bounded(size.maximum(error[-1].detach().abs()) if self.kinetic else size)

    def callback_step(self, t: Tensor, z: Tensor | Sequence[Tensor], dt: Tensor) -> None:
        """torchdiffeq shows each step here before it asserts on it."""
        parts = [z] if isinstance(z, Tensor) else z
        time, total = float(t), torch.stack([part.detach().sum() for part in parts]).sum()
        if not abs(time) + abs(float(dt)) > abs(time) or not math.isfinite(total):
            raise StepUnderflow(time, self._worst_row())
        if time not in self.starts[-1:]:  # or the last trial was rejected
            self.starts.append(time)

    def _worst_row(self) -> list[int]:
        """In the latest estimate of the error."""
        return [] if self._errors is None else [int(self._errors.argmax())]  # NaN is the largest

    callback_step_adjoint = callback_step

    def callback_accept_step_adjoint(self, t: Tensor, z: object, dt: Tensor) -> None:
        if self.on_backward_step is not None:
            self.on_backward_step(float(t))


def bounded(error: Tensor) -> Tensor:
    return error.nan_to_num(_OVERFLOW, _OVERFLOW)


def odeint(f: Callable[..., Tensor], x: Tensor, arguments: dict[str, Any]) -> Tensor:
    import torchdiffeq

    return torchdiffeq.odeint(f, x, **arguments)[1:]


def odeint_adjoint(
    f: Callable[..., Tensor],
    x: Tensor,
    params: Sequence[Tensor],
    backward_options: dict[str, Any],
    arguments: dict[str, Any],
) -> Tensor:
    import torchdiffeq

    return torchdiffeq.odeint_adjoint(
        f, x, adjoint_params=params, adjoint_options=backward_options, **arguments
    )[1:]


def fixed(name: str, x: Tensor, nodes: Sequence[float]) -> dict[str, Any]:
    """What torchdiffeq needs, besides the field and the state, to step from node to node."""
    grid = _times(nodes, x)

    def in_order(_f: object, _x: object, t: Tensor) -> Tensor:
        return torch.where(t[0] == grid[0], grid, grid.flip(0))  # the adjoint runs backwards

    return {"t": grid[[0, -1]], "method": name, "options": {"grid_constructor": in_order}}


def adaptive(
    name: str, x: Tensor, step: Step, norm: Callable[..., Tensor], min_step: float
) -> dict[str, Any]:
    """Likewise for an adaptive method, but for the tolerances."""
    times = _times([step.t, *step.inside, step.end], x)
    # Without step_t it would step past the end and interpolate back, far less accurately.
    options = {"norm": norm, "step_t": times[[0, -1]], "dtype": times.dtype, "min_step": min_step}
    return {"t": times, "method": name, "options": options}


def _times(times: Sequence[float], x: Tensor) -> Tensor:
    dtype = torch.float32 if x.device.type == "mps" else torch.float64  # MPS has no float64
    return torch.tensor(times, dtype=dtype, device=x.device)


def torchdyn_method(name: str, dtype: torch.dtype) -> Any:
    try:
        from torchdyn.numerics import odeint  # noqa: F401
        from torchdyn.numerics.solvers.ode import str_to_solver
    except ImportError as error:
        raise ImportError(
            f"{name} on the torchdyn back end needs the torchdyn extra. In a checkout of "
            "odeformer-torch, run: pip install '.[torchdyn]'"
        ) from error
    return str_to_solver(name, dtype)


def torchdyn_odeint(
    name: str, system: Any, x: Tensor, step: Step, rtol: float, atol: float
) -> Tensor:
    """It finds the end by comparing floats, so it is given a time s that runs from 0 to 1."""
    method = torchdyn_method(name, x.dtype)
    from torchdyn.numerics import odeint

    unguarded = method.step

    def rescaled(s: Tensor, y: Tensor) -> Tensor:
        t = step.t + step.size * s.detach().reshape(())
        return step.size * system(t, y.view_as(x)).view_as(y)

    def guarded(f: Any, y: Tensor, s: Tensor, ds: Tensor, **rest: Any) -> tuple[Any, ...]:
        t = _times([step.t + step.size * float(s.detach())], x)[0]
        if not s + ds > s:
            raise StepUnderflow(float(t))
        system.callback_step(t, y, step.size * ds)
        slope, y_next, error, stages = unguarded(f, y, s.detach(), ds.detach(), **rest)
        if not y_next.isfinite().all():  # rejected, by the error below
            y_next, error = y, torch.full_like(y, torch.inf)
        # torchdyn's norm is fixed: the root mean square. Hand it an error that has our norm.
        scale = atol + rtol * torch.maximum(y.abs(), y_next.abs())
        return slope, y_next, (system.norm(error / scale) * scale).detach(), stages

    method.step = guarded
    ends = x.new_tensor([0, 1])
    _, states = odeint(rescaled, torch.atleast_1d(x), ends, method, rtol=rtol, atol=atol)
    return states[-1].view_as(x)
