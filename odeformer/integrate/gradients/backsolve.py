"""The continuous adjoint: a second solve, backwards, for the state and its gradient."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from odeformer.integrate import libraries
from odeformer.integrate.field import BoundField
from odeformer.integrate.gradients.backprop import Backprop
from odeformer.integrate.gradients.node import Grads, Node, leaf, pull_back
from odeformer.integrate.grid import Segment, Step
from odeformer.integrate.libraries import StepUnderflow, System
from odeformer.integrate.methods.adaptive import Adaptive
from odeformer.integrate.methods.base import Method, State
from odeformer.integrate.methods.runge_kutta import RungeKutta
from odeformer.integrate.noise import drew_since, random_state
from odeformer.integrate.solution import SolveError

_CHANGED = (
    "The field did not repeat its own result, so the adjoint would differentiate another function. "
    "Keep it free of state that changes its result, or use gradient='backprop'."
)
_BLEW_UP = (
    "The state became non-finite (NaN or infinite) in the backward solve. Take more steps, or use "
    "gradient='adjoint', which on a fixed grid does not solve backwards."
)


class Backsolve(Backprop):
    """It trusts the backward solve, whose gradient is only as good as its steps."""

    evaluates_again = True
    traceable = False
    shardable = False
    per_sample = False
    interpolates = False

    @staticmethod
    def serves(method: Method, checkpoints: int | None) -> bool:
        return isinstance(method, RungeKutta | Adaptive) and checkpoints is None

    def cross(self, method: Method, field: BoundField, segment: Segment, state: State) -> State:
        node, x = Node(field, state[:1], self.solver), state[0].detach()
        kinetic, first = method is not method.base, _FirstEvaluation(node)
        system = System(first, x, method.base.real, kinetic)
        random = random_state(x.device) if field.may_draw else None
        solve = Solve(method.base, system, node, segment.steps, system.join(x.clone()))
        if random and drew_since(random, x.device) and not _repeats(node, segment.steps[0].t, x):
            raise SolveError(
                "The field drew random numbers, so it does not repeat its own result and the "
                "adjoint would differentiate another function. Draw dropout masks once, before "
                "the solve, or use gradient='checkpoint'."
            )
        (path,) = node.link(
            (solve.path.detach().clone(),), [], partial(self._backward, solve, first)
        )
        end, *inside = system.state(path)
        self.monitor.record(segment.steps[-1].end, end)
        return end, *([state[1] + path[-1, -1].abs()] if kinetic else []), *inside

    def _backward(
        self, solve: "Solve", first: "_FirstEvaluation", kept: Sequence[Tensor], grads: Grads
    ) -> Grads:
        (grad,), node = grads, solve.node
        assert grad is not None
        if first.seen is not None:  # buffers can change a field, and no backward solve shows it
            t, x, slope = first.seen
            self.monitor.fail_if((node.slope(t, x) - slope).norm() > 1e-4 * slope.norm(), _CHANGED)
        # atol is absolute, so bring the gradient to unit size: then the scale of the loss does
        # not change the accuracy. In float16 its size is GradScaler's to lower.
        scaled = node.field.precision.enabled and node.field.precision.dtype == torch.float16
        least = 1.0 if scaled else torch.finfo(grad.dtype).tiny
        scale = grad.abs().max().clamp(min=least).log2().round().exp2()
        may_overflow = scaled or (self.solver.adaptive and not grad.isfinite().all())
        try:
            found = self.gradients(solve, grad / scale, may_overflow)
        except StepUnderflow as underflow:
            if not may_overflow:
                raise self.monitor.underflow(*underflow.args) from None
            found = [
                torch.full_like(each, torch.nan) for each in (grad[0], *node.used)
            ]  # as backprop
        grad_z, *others = [None if each is None else each * scale for each in found]
        return None if grad_z is None else solve.system.x(grad_z), *others

    def gradients(self, solve: "Solve", grad: Tensor, may_overflow: bool) -> Grads:
        """In the solve's start and in the inputs, from the one in its path."""
        found = solve.backwards(grad)
        if not self.solver.adaptive:
            self.monitor.fail_if(~solve.system.latest.isfinite().all(), _BLEW_UP)
        return found


def _repeats(node: Node, t: float, x: Tensor) -> bool:
    """The generator also moves when another thread draws."""
    first, second = node.slope(t, x), node.slope(t, x)
    return bool((first - second).norm() <= 1e-5 * first.norm())


class _FirstEvaluation:
    """The node's field, with a graph if grad mode is on. With buffers it notes its first result."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self.seen: tuple[float | Tensor, Tensor, Tensor] | None = None

    def __call__(self, t: float | Tensor, x: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            slope = self.node.slope_with_graph(t.detach() if isinstance(t, Tensor) else t, x)
            return slope if slope.requires_grad else slope + 0 * x  # torchdiffeq needs a graph
        slope = self.node.slope(t, x)
        if self.seen is None and self.node.replay.stateful:
            self.seen = t, x.clone(), slope
        return slope


class Solve:
    """A solve from `start`, which it makes at once, and the way back.

    Attributes:
        path: The states at the times inside its step, if any, and at its end.
    """

    def __init__(
        self, method: Any, system: System, node: Node, steps: Sequence[Step], start: Tensor
    ) -> None:
        self.method, self.system, self.node, self.steps = method, system, node, steps
        self.start = leaf(start)
        self.by_torchdiffeq = "torchdiffeq" in method.backends
        self.by_torchdiffeq &= method.backend in ("auto", "torchdiffeq")
        if self.by_torchdiffeq:
            with torch.enable_grad():
                self.path = self._odeint_adjoint()
        else:
            with torch.no_grad():
                self.path = self._integrate(system, steps, start)[None]

    def backwards(self, grad: Tensor) -> Grads:
        if self.by_torchdiffeq:
            return pull_back([self.path], [grad], [self.start, *self.node.used])
        system = _AdjointSystem(self.system, [self.path[0], grad[0], *self.node.used])
        z = system.pack([self.path, grad, *[None for _ in self.node.used]])
        steps = [Step(step.end, step.t) for step in reversed(self.steps)]
        return system.unpack(self._integrate(system, steps, z))[1:]

    def _odeint_adjoint(self) -> Tensor:
        system, start = self.system, self.start
        field: Callable[..., Tensor]
        if self.method.adaptive:
            (step,) = self.steps
            field, arguments = system, self.method.odeint_arguments(system, step, start)
        else:  # without the callbacks, which only an adaptive method takes
            nodes = [self.steps[0].t, *[step.end for step in self.steps]]
            field, arguments = system.__call__, libraries.fixed(self.method.name, start, nodes)
        # The backward state starts with the gradient in time, which nobody asked for.
        options = arguments["options"] | {"norm": lambda parts: _adjoint_norm(system, parts[1:])}
        if self.method.adaptive:  # the gradient jumps at each wanted time
            options["step_t"] = arguments["t"]
        return libraries.odeint_adjoint(field, start, self.node.inputs, options, arguments)

    def _integrate(self, system: Any, steps: Sequence[Step], z: Tensor) -> Tensor:
        for step in steps:
            if self.method.adaptive:
                (z,) = self.method.solve(system, step, z)
            else:
                (z,) = self.method.step(system, step, (z,))
        return z


class _AdjointSystem:
    """z, its gradient and those of the inputs as one flat state, for methods torchdiffeq lacks."""

    def __init__(self, system: System, like: Sequence[Tensor]) -> None:
        self.system, self.like, self.callback_step = system, like, system.callback_step

    def __call__(self, t: float | Tensor, flat: Tensor) -> Tensor:
        z, grad, *_ = self.unpack(flat)
        with torch.enable_grad():
            slope = self.system(t, z := leaf(z))
        return self.pack([slope.detach(), *pull_back([slope], [-grad], [z, *self.like[2:]])])

    def pack(self, parts: Grads) -> Tensor:
        end = self.like[0]
        return torch.cat(
            [
                end.new_zeros(like.numel()) if part is None else part.flatten().to(end.dtype)
                for part, like in zip(parts, self.like, strict=True)
            ]
        )

    def unpack(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([like.numel() for like in self.like])
        return [part.view(like.shape) for part, like in zip(parts, self.like, strict=True)]

    def norm(self, error: Tensor) -> Tensor:
        return _adjoint_norm(self.system, self.unpack(error))


def _adjoint_norm(system: System, parts: Sequence[Tensor]) -> Tensor:
    z, grad, *others = parts
    sizes = [
        torch.linalg.vector_norm(each) / each.numel() ** 0.5 for each in others if each.numel()
    ]
    return libraries.bounded(torch.stack([system.norm(z), system.norm(grad), *sizes]).max())
