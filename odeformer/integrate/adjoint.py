"""The continuous adjoint: a second solve, backwards, for the state and its gradient."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torchdiffeq
from torch import Tensor

from odeformer.integrate import backends
from odeformer.integrate.dependencies import Dependencies
from odeformer.integrate.field import Function
from odeformer.integrate.monitor import Monitor
from odeformer.integrate.solution import SolveError


@dataclass
class _Job:
    f: Function
    grid: Sequence[float]
    norm: backends.Norm
    monitor: Monitor
    dependencies: Dependencies

    def field(self, t: Tensor, x: Tensor) -> Tensor:
        if self.monitor.backward:
            value = self.f(t.detach(), x)
            return value if value.requires_grad else value + 0 * x  # torchdiffeq needs a graph
        before = _random_state(x.device)
        value = self.dependencies.evaluate(self.f, t, x)
        if not torch.equal(before, _random_state(x.device)):
            raise SolveError(
                f"The field drew random numbers at t={float(t):.6g}, so it does not repeat its "
                "own result and the adjoint would differentiate another function. Draw dropout "
                "masks once, before the solve, or use gradient='checkpoint'."
            )
        return value

    def backward_norm(self, parts: Sequence[Tensor]) -> Tensor:
        x, adjoint, *grads = parts
        others = [grad.square().mean().sqrt() for grad in grads if grad.numel()]
        return torch.stack([self.norm(x), self.norm(adjoint), *others]).max()


def integrate(
    f: Function,
    x: Tensor,
    grid: Sequence[float],
    norm: backends.Norm,
    params: Sequence[Tensor],
    monitor: Monitor,
) -> Tensor:
    job = _Job(f, grid, norm, monitor, Dependencies(params, "adjoint"))
    return _Adjoint.apply(job, x, *params)


class _Adjoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: _Job, x: Tensor, *params: Tensor) -> Tensor:
        solver = job.monitor.solver
        start = x.detach().requires_grad_()
        if backends.backend_name(solver, x.device) == "torchdiffeq":
            arguments = backends.odeint_arguments(x, job.grid, solver, job.norm)
            # The backward state starts with the gradient in time, which nobody asked for.
            norm = {"norm": lambda parts: job.backward_norm(parts[1:])}
            with torch.enable_grad():
                end = torchdiffeq.odeint_adjoint(
                    backends.StallGuard(job.field, solver),
                    start,
                    adjoint_params=params,
                    adjoint_options=arguments["options"] | norm,
                    **arguments,
                )[-1]
        else:
            end = backends.integrate(job.field, x, job.grid, solver, job.norm)
        ctx.job = job
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(start, end, *params)
        return end.detach().clone()  # the caller may change it in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        job: _Job = ctx.job
        start, end, *params = ctx.saved_tensors
        if grad is None:
            return (None,) * (2 + len(params))
        with job.dependencies.backward_pass():
            # atol is absolute, so bring the gradient to unit size: then the scale of the loss
            # does not change the accuracy.
            scale = grad.abs().max().clamp(min=torch.finfo(grad.dtype).tiny).log2().round().exp2()
            try:
                if end.requires_grad:
                    grads = job.dependencies.pull_back([end], [grad / scale], start)
                else:
                    grads = _solve_backwards(job, end, grad / scale)
            except backends.Stalled:
                raise job.monitor.stalled() from None
        job.monitor.check()
        in_x, *in_params = [None if g is None else g * scale for g in grads]
        return None, in_x, *job.dependencies.only_used(in_params)


def _solve_backwards(job: _Job, end: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The adjoint system on a back end that has no working one of its own."""
    like = [end, grad, *job.dependencies.params]

    def pack(parts: Sequence[Tensor | None]) -> Tensor:
        return torch.cat(
            [
                end.new_zeros(shape.numel()) if part is None else part.flatten().to(end.dtype)
                for part, shape in zip(parts, like, strict=True)
            ]
        )

    def unpack(z: Tensor) -> list[Tensor]:
        parts = z.split([shape.numel() for shape in like])
        return [part.view(shape.shape) for part, shape in zip(parts, like, strict=True)]

    def field(t: Tensor, z: Tensor) -> Tensor:
        x, adjoint, *_ = unpack(z)
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            value = job.field(t, x)
        return pack([value.detach(), *job.dependencies.pull_back([value], [-adjoint], x)])

    z = pack([end, grad, *[None for _ in job.dependencies.params]])
    z = backends.integrate(
        field, z, job.grid[::-1], job.monitor.solver, lambda e: job.backward_norm(unpack(e))
    )
    return tuple(unpack(z)[1:])


def _random_state(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)
