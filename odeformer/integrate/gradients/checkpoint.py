"""Keeping only the states, and recomputing each evaluation in the backward pass."""

from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from odeformer.integrate.field import BoundField
from odeformer.integrate.gradients.backprop import Backprop
from odeformer.integrate.gradients.heap import HeapTrimmer
from odeformer.integrate.gradients.replay import Replay, differs
from odeformer.integrate.grid import Segment
from odeformer.integrate.methods.base import Field, Method, State
from odeformer.integrate.monitor import Monitor

if TYPE_CHECKING:
    from odeformer.integrate.solver import Solver

_CHANGED = (
    "The field did not repeat its own result, so gradient='checkpoint' would be wrong. Keep it "
    "free of state that changes between the two passes, or use gradient='backprop'."
)


class Checkpoint(Backprop):
    """The graph stays whole, without the activations, so the field may read any tensor."""

    evaluates_again = True

    def __init__(self, solver: "Solver", monitor: Monitor) -> None:
        super().__init__(solver, monitor)
        self.trimmer = HeapTrimmer()

    def cross(self, method: Method, field: BoundField, segment: Segment, state: State) -> State:
        recomputed = Recomputed(field, self.monitor, self.trimmer)
        state = super().cross(method, recomputed.field(), segment, state)
        recomputed.seal()
        return state


class Recomputed:
    """A field under torch's `checkpoint`."""

    def __init__(self, field: BoundField, monitor: Monitor, trimmer: HeapTrimmer) -> None:
        self.bound, self.monitor, self.trimmer = field, monitor, trimmer
        self.replay = None if torch.compiler.is_compiling() else Replay(field)

    def field(self) -> Field:
        if self.replay is None:
            return lambda t, x: checkpoint(lambda x: self.bound(t, x), x, use_reentrant=False)
        draws = self.bound.may_draw
        return partial(checkpoint, self._evaluate, use_reentrant=False, preserve_rng_state=draws)

    def seal(self) -> None:
        """After the forward pass."""
        if self.replay is not None:
            self.replay.seal()

    def _evaluate(self, t: float | Tensor, x: Tensor) -> Tensor:
        assert self.replay is not None
        self.trimmer.note_evaluation(x)
        again = self.replay.restored() if self.replay.sealed else nullcontext()
        with again, self.bound.precision.restore():
            return _Verified.apply(self.bound(t, x), self.monitor)


class _Verified(torch.autograd.Function):
    """The identity. What it saves is dropped and recomputed, so it can compare the two runs."""

    @staticmethod
    def forward(ctx: Any, slope: Tensor, monitor: Monitor) -> Tensor:
        ctx.first, ctx.monitor = torch.linalg.vector_norm(slope), monitor
        ctx.save_for_backward(ctx.first)
        ctx.set_materialize_grads(False)
        return slope.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        if grad is not None:
            ctx.monitor.fail_if(differs(ctx.first, *ctx.saved_tensors), _CHANGED)
        return grad, None
