"""Autograd records every evaluation. The other modes say where they differ from this one."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from odeformer.integrate.field import BoundField, Problem
from odeformer.integrate.grid import Grid, Piece, Segment, Step
from odeformer.integrate.methods.base import Method, State
from odeformer.integrate.monitor import Monitor
from odeformer.integrate.sharding import Gathering, check_parts

if TYPE_CHECKING:
    from odeformer.integrate.solver import Solver


@dataclass
class Result:
    state: State  # at the end
    end: Tensor  # the x that it stands for
    ends: list[tuple[Any, Tensor]]  # the steps whose ends are wanted, each with that x
    insides: list[tuple[Any, Tensor]]  # the steps that interpolate, each with those states


class Backprop:
    """Serves one solve. A subclass usually overrides `cross` alone.

    Attributes:
        evaluates_again: Whether its backward pass evaluates the field.
        traceable: Whether one compiled graph can hold a whole solve.
        shardable: Whether it can run on sharded weights.
        per_sample: Whether it can run samples that have times of their own.
        interpolates: Whether it lets a method interpolate the wanted times.
    """

    evaluates_again = False
    traceable = True
    shardable = True
    per_sample = True
    interpolates = True

    def __init__(self, solver: "Solver", monitor: Monitor) -> None:
        self.solver, self.monitor = solver, monitor

    @staticmethod
    def serves(method: Method, checkpoints: int | None) -> bool:
        """Whether it can run that method, and honour that value of `Solver.checkpoints`."""
        return checkpoints is None

    def run(self, method: Method, problem: Problem, grid: Grid, x: Tensor) -> Result:
        state, ends, insides = method.start(x), [], []
        for piece in grid:
            with Gathering() as gathering:
                state = gathering.take(problem.modules_at(piece.middle), state)
                field = self._bind(problem, piece, state[0])
                for segment in piece.segments:
                    for step in segment.side_steps:
                        ends.append((step, self._side_step(method, field, step, state)))
                        gathering.note(ends[-1][1])
                    state, last = self.cross(method, field, segment, state), segment.steps[-1]
                    gathering.note(*state)
                    if last.inside:
                        insides.append((last, state[-1]))
                        state = state[:-1]
                    if segment.stop:
                        ends.append((last, method.finish(state)))
        return Result(state, ends[-1][1] if ends else x, ends, insides)

    def cross(self, method: Method, field: Any, segment: Segment, state: State) -> State:
        """The state after the segment, ready for a backward pass.

        `run` gives a `BoundField`. A subclass may hand on any f(t, x) in its place.
        """
        for step in segment.steps:
            state = method.step(field, step, state)
            self.monitor.record(step.end, state[0])
        return state

    def _side_step(self, method: Method, field: BoundField, step: Step, state: State) -> Tensor:
        """It is a solve of its own, so a new mode serves it."""
        mode, start = type(self)(self.solver, self.monitor), method.start(method.finish(state))
        return method.finish(mode.cross(method, field, Segment((step,)), start))

    def _bind(self, problem: Problem, piece: Piece, x: Tensor) -> BoundField:
        field = problem.bind(piece.middle, x)
        if not field.built_in and (self.evaluates_again or self.solver.adaptive):
            check_parts(field.module)
        low, high = piece.bounds
        bounds = min(low, problem.latest), min(high, problem.latest)
        # A counter inside torch's checkpoint would break a compiled graph.
        count = None if torch.compiler.is_compiling() else self.monitor.count
        field = replace(field, bounds=bounds, count=count, batch=problem.batch)
        if problem.batch is not None:
            problem.batch.check(field.select, field.args)
        if problem.origin is not None:
            field.origin, field.time_dtype = problem.origin, torch.float64
        return field
