"""A fixed solve that is planned and bound once, to run many times without gradients."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from odeformer.integrate.field import BoundField, Function, Problem
from odeformer.integrate.monitor import Monitor
from odeformer.integrate.plan import make_plan
from odeformer.integrate.recording import active_recording
from odeformer.integrate.solution import Stats
from odeformer.integrate.solver import Solver
from odeformer.integrate.steps import make_step


class _Stride(NamedTuple):
    times: list[Tensor]
    size: float
    end: float
    afresh: bool


class Run(NamedTuple):
    state: Tensor
    peaks: Tensor  # the largest magnitude after each step
    slope: Tensor  # in the last step


class Unrolled:
    """From t = 0 to `end`. It is a pure function, so one compiled graph can hold a whole run.

    Attributes:
        fields: The bound field of each evaluation, in order.
    """

    def __init__(self, problem: Problem, x: Tensor, end: float, solver: Solver) -> None:
        self.solver, self.dtype = solver, torch.promote_types(x.dtype, torch.float32)
        x = x.to(self.dtype)
        step = make_step(solver, x, False, None)
        assert step is not None
        self.step, self.limit, self.checked = step, step.limit(self.dtype), False
        self.fields: list[BoundField] = []
        self.strides: list[_Stride] = []
        eps = torch.finfo(self.dtype).eps
        for segment in make_plan(problem, (0.0, end), end, solver, (), (), eps)[0]:
            field = problem.bind(segment.middle, x)
            for n in range(segment.steps):
                times, size = segment.times(n, step.tableau.c, x), step.size(segment.spacing, n)
                self.strides.append(_Stride(times, size, segment.grid[n + 1], n == 0))
                self.fields += [field] * len(times)

    def __call__(self, fields: Sequence[Function], x: Tensor) -> Run:
        """With a function in the place of each of `self.fields`."""
        waiting, peaks = iter(fields), []
        x = previous = x.to(self.dtype)
        for times, size, _, afresh in self.strides:
            if afresh:
                x = previous = self.step.start(x)
            outcome = self.step(lambda t, x: next(waiting)(t, x), times, x, previous, size)
            previous, x = x, outcome.state
            peaks.append(outcome.largest)
        return Run(x, torch.stack(peaks), outcome.slope)

    def check(self, run: Run) -> Stats:
        """Raise, warn and count as a solve does. Only the first run can warn."""
        if not self.checked or not float(run.peaks.max()) < self.limit:
            monitor, self.checked = Monitor(self.solver, run.state, 0.0, self.limit), True
            for stride, peak in zip(self.strides, run.peaks, strict=True):
                monitor.see(stride.end, peak)
            if self.step.resolution:
                monitor.note_increment(self.strides[-1].size / self.step.resolution, run.slope)
            monitor.check()
        stats = Stats(len(self.fields))
        if (record := active_recording()) is not None:
            record.stats.append(stats)
        return stats
