"""The exact gradient from a few kept states: the steps between them are taken again."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from odeformer.integrate.field import BoundField, Problem
from odeformer.integrate.gradients.backprop import Backprop, Result
from odeformer.integrate.gradients.node import Grads, Node, accumulate, detached, leaf, pull_back
from odeformer.integrate.gradients.replay import differs
from odeformer.integrate.gradients.schedule import Checkpoints
from odeformer.integrate.grid import Grid, Segment, Step, segments
from odeformer.integrate.methods.base import Method, State, WithEnergy
from odeformer.integrate.noise import RandomState, drawing_from, drew_since, random_state

CHECKPOINTS = 8  # unless the solver says otherwise
_SMALL = (
    2**14
)  # numbers in a state, up to which saving one step's activations is not worth its time
_CHANGED = (
    "The steps between the checkpoints did not come out as they had, so the gradient would be "
    "wrong: the field does not repeat its own result, or it magnifies rounding. Keep it free of "
    "state that changes between the two passes, or use gradient='backprop'."
)


@dataclass
class _Taken:
    """A step of the forward pass, with what it takes to repeat it."""

    node: Node
    step: Step
    random: RandomState | None  # before it, if it drew any numbers

    def drawing(self, device: torch.device) -> AbstractContextManager[None]:
        return nullcontext() if self.random is None else drawing_from(self.random, device)


class _Chain:
    """`length` steps that follow one another, and so share their checkpoints."""

    def __init__(self, method: Method, start: State, length: int, most: int | None) -> None:
        self.method, self.length = method, length
        self.small = most is None and start[0].numel() <= _SMALL
        self.taken: list[_Taken] = []
        self.sizes = start[0].new_empty(length)  # of each step's slopes
        # Where a state is two tensors, each checkpoint but the first counts twice.
        slots = 1 + ((most or CHECKPOINTS) - 1) // len(method.without_energy(start))
        first = tuple(part.clone() for part in start)  # the caller may change its own
        self.checkpoints = Checkpoints(first, slots, length)

    def take(self, node: Node, step: Step, state: State) -> State:
        n, device = len(self.taken), state[0].device
        if self.checkpoints.wants(n):
            self.checkpoints.keep(n, state)
        random = random_state(device) if node.field.may_draw else None
        state, self.sizes[n] = _measured_step(self.method, node.slope, step, state)
        self.taken.append(
            _Taken(node, step, random if random and drew_since(random, device) else None)
        )
        return state

    def take_again(self, restored: Node, n: int, state: State) -> State:
        """`restored` is the node whose backward pass is running, and has put its module back."""
        taken = self.taken[n]
        replay = nullcontext() if taken.node is restored else taken.node.replay.restored()
        with replay, taken.drawing(state[0].device):
            state = self.method.step(taken.node.slope, taken.step, state)[: len(state)]
        if taken.step.last:
            taken.node.field.release()
        return state

    def step_back(self, n: int, grads: Grads) -> tuple[Grads, Tensor]:
        """The gradients in the state before step n and in the inputs, and its slopes' size."""
        taken, stages = self.taken[n], self.method.base.stages
        before = tuple(map(leaf, self.checkpoints.recall(n, partial(self.take_again, taken.node))))

        def f(t: float | Tensor, x: Tensor) -> Tensor:
            """Unless they are small, only one evaluation holds its activations at a time."""
            nonlocal stages
            stages -= 1
            if not stages or self.small:
                return taken.node.slope_with_graph(t, x)
            draws = taken.random is not None
            evaluate = taken.node.slope_with_graph
            return checkpoint(evaluate, t, x, use_reentrant=False, preserve_rng_state=draws)

        with torch.enable_grad(), taken.drawing(before[0].device):
            after, size = _measured_step(self.method, f, taken.step, before)
        return pull_back(after, grads, [*before, *taken.node.used]), size


def _measured_step(method: Method, f: Any, step: Step, state: State) -> tuple[State, Tensor]:
    """Also the sum of its slopes' sizes, by which a repeat is known."""
    size = state[0].new_zeros(())

    def measured(t: float | Tensor, x: Tensor) -> Tensor:
        slope = f(t, x)
        size.add_(torch.linalg.vector_norm(slope.detach()))
        return slope

    return method.step(measured, step, state), size


class Binomial(Backprop):
    evaluates_again = True
    traceable = False
    _chain: _Chain | None = None
    _lengths: Sequence[int] = (1,)  # of the chains to come; a side step is one step

    @staticmethod
    def serves(method: Method, checkpoints: int | None) -> bool:
        return True

    def run(self, method: Method, problem: Problem, grid: Grid, x: Tensor) -> Result:
        if method.base.adaptive:
            method, grid = self._as_fixed(method.base, method is not method.base, problem, grid, x)
        lengths = [len(piece.steps) for piece in grid]
        # A backward pass finds only one sharded weight set whole, so none may lean on another.
        self._lengths = lengths if problem.sharded else [sum(lengths)]
        return super().run(method, problem, grid, x)

    def cross(self, method: Method, field: BoundField, segment: Segment, state: State) -> State:
        node, state = Node(field, state, self.solver), detached(state)
        if self._chain is None or len(self._chain.taken) == self._chain.length:
            length, *self._lengths = self._lengths
            self._chain = _Chain(method, state, length, self.solver.checkpoints)
        chain, first = self._chain, len(self._chain.taken)
        for step in segment.steps:
            state = chain.take(node, step, state)
            self.monitor.record(step.end, state[0])
        numbers = range(first, len(chain.taken))
        return node.link(state, [], partial(self._retrace, chain, node, numbers))

    def _retrace(
        self, chain: _Chain, node: Node, numbers: range, kept: Sequence[Tensor], grads: Grads
    ) -> Grads:
        totals: list[Tensor | None] = [None for _ in node.used]
        sizes = chain.sizes[numbers.start : numbers.stop]
        sizes_again = torch.empty_like(sizes)
        for n in reversed(numbers):
            found, sizes_again[n - numbers.start] = chain.step_back(n, grads)
            carried = len(found) - len(totals)
            accumulate(totals, found[carried:])
            grads = found[:carried]
            del found
        self.monitor.fail_if(differs(sizes, sizes_again).any(), _CHANGED)
        return *grads, *totals

    def _as_fixed(
        self, method: Any, kinetic: bool, problem: Problem, grid: Grid, x: Tensor
    ) -> tuple[Method, Grid]:
        """Solve once without a graph, to learn which steps the method accepts."""
        accepted: list[list[Step]] = []
        noting, fixed = replace(method, accepted=accepted), method.on_a_fixed_grid()
        with torch.no_grad():
            first_pass = Backprop(self.solver, self.monitor)
            first_pass.run(WithEnergy(inner=noting) if kinetic else noting, problem, grid, x)
        self.monitor.max_nfe, self.monitor.backward = None, True  # what follows is a repeat
        taken = iter(accepted)

        def cut(segment: Segment) -> list[Segment]:
            steps = [each for _ in segment.steps for each in next(taken)]
            return segments(steps, [len(steps) - 1] if segment.stop else [], {})

        grid = [
            replace(piece, segments=tuple(part for each in piece.segments for part in cut(each)))
            for piece in grid
        ]
        return WithEnergy(inner=fixed) if kinetic else fixed, grid
