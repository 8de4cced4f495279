"""The continuous adjoint: a second solve, backwards, for the state and its gradient."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torchdiffeq
from torch import Tensor

from odeformer.integrate import backends
from odeformer.integrate.backends import BACKENDS, Guarded, Norm, Stalled, System
from odeformer.integrate.field import random_state
from odeformer.integrate.gradients.graphless import Grads, Graphless, leaf, pull_back
from odeformer.integrate.monitor import after_backward_pass
from odeformer.integrate.solution import SolveError
from odeformer.integrate.solver import Solver


class Adjoint(Graphless):
    marches = False

    @staticmethod
    def backend(solver: Solver, device: torch.device) -> str:
        if solver.backend == "auto" and not solver.adaptive and device.type == "cpu":
            return "torchdiffeq"  # which would wait for a GPU at each step
        return Graphless.backend(solver, device)

    def integrator(self, backend: str) -> Callable[..., Tensor]:
        return partial(self._forwards, backend)

    def _forwards(
        self, backend: str, f: System, z: Tensor, grid: Sequence[float], solver: Solver, norm: Norm
    ) -> Tensor:
        self.start, start, field = z, leaf(z), _Field(self, f)
        if backend == "torchdiffeq":
            arguments = backends.odeint_arguments(z, grid, solver, norm)
            # The backward state starts with the gradient in time, which nobody asked for.
            options = arguments["options"] | {"norm": lambda parts: _norm(norm, parts[1:])}
            end = torchdiffeq.odeint_adjoint(
                field, start, adjoint_params=self.inputs, adjoint_options=options, **arguments
            )[-1]
        else:
            with torch.no_grad():
                end = BACKENDS[backend](field, z.detach(), grid, solver, norm)
        backward = partial(self._backwards, backend, field, grid)
        return self.link([end.detach().clone()], [start, end], backward)[0]

    def _backwards(
        self,
        backend: str,
        field: "_Field",
        grid: Sequence[float],
        kept: Sequence[Tensor],
        grads: Grads,
        inputs: Sequence[Tensor],
    ) -> Grads:
        (start, end), (grad,) = kept, grads
        assert grad is not None
        field.check_repeats()
        # atol is absolute, so bring the gradient to unit size: then the scale of the loss does
        # not change the accuracy. In float16 its size is GradScaler's to lower.
        scaled = self.field.precision.enabled and self.field.precision.dtype == torch.float16
        least = 1.0 if scaled else torch.finfo(grad.dtype).tiny
        scale = grad.abs().max().clamp(min=least).log2().round().exp2()
        try:
            if backend == "torchdiffeq":
                found = pull_back([end], [grad / scale], [start, *inputs])
            else:
                system = _Backwards(field, [end, grad / scale, *inputs])
                z = system.pack([end, grad / scale, *[None for _ in inputs]])
                z = BACKENDS[backend](system, z, grid[::-1], self.monitor.solver, system.norm)
                found = system.unpack(z)[1:]
        except Stalled:
            if not scaled and grad.isfinite().all():
                raise field.system.stalled() from None
            return [torch.full_like(each, torch.nan) for each in (start, *inputs)]  # as backprop
        self.monitor.check_later()
        return [None if each is None else each * scale for each in found]


class _Field(Guarded):
    """The system with no graph forwards, and as it was then backwards."""

    def __init__(self, mode: Adjoint, system: System) -> None:
        super().__init__(mode.monitor.solver)
        self.mode, self.system = mode, system
        self._first: tuple[Tensor, Tensor, Tensor] | None = None

    def __call__(self, t: Tensor, z: Tensor) -> Tensor:
        mode, system, first = self.mode, self.system, self.system.time is None
        t, x = system.arguments(t.detach(), z)
        if mode.monitor.backward:
            with mode.field.precision.restore():
                value = system.f(t, x)
            if torch.is_grad_enabled():
                mode.inspect(value, x)
            slope = system.slope(value, False)
            return slope if slope.requires_grad else slope + 0 * z  # torchdiffeq needs a graph
        watched = not mode.field.built_in and mode.field.draws is None
        before = random_state(x.device) if watched else []
        with torch.enable_grad():
            x = mode.cut(x)
            value = system.f(t, x)
            mode.inspect(value, x)
        if watched and not all(map(torch.equal, before, random_state(x.device))):
            raise SolveError(
                f"The field drew random numbers at t={float(t):.6g}, so it does not repeat its "
                "own result and the adjoint would differentiate another function. Draw dropout "
                "masks once, before the solve, or use gradient='checkpoint'."
            )
        if self._first is None and mode.replay.stateful:
            self._first = t, x.detach().clone(), value.detach()
        return system.slope(value.detach(), first)

    def check_repeats(self) -> None:
        """Buffers can change what a field computes, and no backward solve would show it."""
        if self._first is not None:
            t, x, value = self._first
            with torch.enable_grad(), self.mode.field.precision.restore():
                again = self.system.f(t, leaf(x)).detach()
            after_backward_pass([(again - value).norm() > 1e-4 * value.norm()], _judge)


def _judge(changed: float) -> None:
    if changed:
        raise SolveError(
            "The field did not repeat its own result, so the adjoint would differentiate another "
            "function. Keep it free of state that changes its result, or use gradient='backprop'."
        )


class _Backwards:
    """The adjoint system as one flat state, for a back end with no working one of its own."""

    def __init__(self, field: _Field, like: Sequence[Tensor]) -> None:
        self.field, self.like = field, like

    def __call__(self, t: Tensor, z: Tensor) -> Tensor:
        x, adjoint, *_ = self.unpack(z)
        with torch.enable_grad():
            value = self.field(t, x := leaf(x))
        return self.pack([value.detach(), *pull_back([value], [-adjoint], [x, *self.like[2:]])])

    def pack(self, parts: Grads) -> Tensor:
        end = self.like[0]
        return torch.cat(
            [
                end.new_zeros(like.numel()) if part is None else part.flatten().to(end.dtype)
                for part, like in zip(parts, self.like, strict=True)
            ]
        )

    def unpack(self, z: Tensor) -> list[Tensor]:
        parts = z.split([like.numel() for like in self.like])
        return [part.view(like.shape) for part, like in zip(parts, self.like, strict=True)]

    def norm(self, error: Tensor) -> Tensor:
        return _norm(self.field.system.norm, self.unpack(error))


def _norm(norm: Norm, parts: Sequence[Tensor]) -> Tensor:
    x, adjoint, *grads = parts
    others = [grad.square().mean().sqrt() for grad in grads if grad.numel()]
    return backends.bounded(torch.stack([norm(x), norm(adjoint), *others]).max())
