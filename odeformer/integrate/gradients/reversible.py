"""The exact gradient in constant memory: the backward pass undoes each step."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from odeformer.integrate.field import BoundField
from odeformer.integrate.gradients.backprop import Backprop
from odeformer.integrate.gradients.node import Grads, Node, accumulate, detached, leaf, pull_back
from odeformer.integrate.grid import Segment, Step
from odeformer.integrate.methods.base import Method, State

_MISSED = (
    "The reversible backward pass did not arrive at the start, so the field does not repeat its "
    "own result. Draw dropout masks once, before the solve; keep the field free of state; or use "
    "gradient='checkpoint'."
)


class Reversible(Backprop):
    """A segment keeps its end only if the next one's backward pass may not rebuild it."""

    evaluates_again = True
    traceable = False
    _start_is_kept = True  # of the next segment
    _rebuilt: State = ()  # what the backward pass of a segment leaves for the one before

    @staticmethod
    def serves(method: Method, checkpoints: int | None) -> bool:
        return method.reversible and checkpoints is None

    def cross(self, method: Method, field: BoundField, segment: Segment, state: State) -> State:
        node, start = Node(field, state, self.solver), detached(state)
        end = super().cross(method, node.slope, segment, start)
        if method.base.restarts(segment.steps[0]):
            start = method.start(method.finish(start))
        last = segment.steps[-1]
        keeps_end = segment.stop or (last.last and method.base.restarts(Step(last.end, last.end)))
        # The caller may change its output in place, hence the copy.
        kept_end = (end[0].clone(), *end[1:]) if keeps_end else ()
        kept_start = start if self._start_is_kept or not state[0].requires_grad else ()
        self._start_is_kept = keeps_end
        undo = partial(self._undo, method, node, segment, len(kept_start))
        return node.link(end, [*kept_start, *kept_end], undo)

    def _undo(
        self,
        method: Method,
        node: Node,
        segment: Segment,
        split: int,
        kept: Sequence[Tensor],
        grads: Grads,
    ) -> Grads:
        start, state = tuple(kept[:split]), tuple(kept[split:]) or self._rebuilt
        self._rebuilt = ()
        totals: list[Tensor | None] = [None for _ in node.used]
        for step in reversed(segment.steps):
            state, found = _step_back(method, node, step, state, grads)
            grads = found[: len(state)]
            accumulate(totals, found[len(state) :])
            del found
        if start:
            for rebuilt, real in zip(method.without_energy(state), start, strict=False):
                self.monitor.fail_if((rebuilt != real).any(), _MISSED)
        else:
            self._rebuilt = state
        return *grads, *totals


def _step_back(
    method: Method, node: Node, step: Step, after: State, grads: Grads
) -> tuple[State, Grads]:
    """The state before the step, and the gradients in it and in the inputs.

    It undoes the step and takes it again with a graph. Both share their evaluations of the field.
    """
    evaluations: list[tuple[float | Tensor, Tensor, Tensor]] = []

    def f(t: float | Tensor, x: Tensor) -> Tensor:
        for earlier_t, earlier_x, slope in evaluations:
            if earlier_x is x and earlier_t == t:
                return slope
        evaluations.append((t, x, node.slope_with_graph(t, x)))
        return evaluations[-1][-1]

    with torch.enable_grad():
        before = method.unstep(f, step, tuple(map(leaf, after)))
        before = tuple(part if part.is_leaf else leaf(part) for part in before)
        after = method.step(f, step, before)
    return detached(before), pull_back(after, grads, [*before, *node.used])
