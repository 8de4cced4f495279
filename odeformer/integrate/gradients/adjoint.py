"""The continuous adjoint of an adaptive method, held to the states of the forward pass.

Where the field contracts, the backward solve magnifies its own errors, and ends up differentiating
along another path. That shows in its not coming back to the start.
"""

from bisect import bisect_left

import torch
from torch import Tensor

from odeformer.integrate.gradients.backsolve import Backsolve, Solve
from odeformer.integrate.gradients.binomial import CHECKPOINTS
from odeformer.integrate.gradients.node import Grads, accumulate
from odeformer.integrate.grid import Step
from odeformer.integrate.libraries import StepUnderflow
from odeformer.integrate.methods.base import Method
from odeformer.integrate.norms import sample_sizes
from odeformer.integrate.solution import SolveError

_DRIFT = 10  # times the tolerance, within which a backward solve has come back to its start


class ContinuousAdjoint(Backsolve):
    """A backward solve that drifts is done again in two halves, from a state stored between."""

    interpolates = True

    @staticmethod
    def serves(method: Method, checkpoints: int | None) -> bool:
        return method.adaptive

    def gradients(self, solve: Solve, grad: Tensor, may_overflow: bool) -> Grads:
        return self._bisected(solve, grad, may_overflow, self.solver.checkpoints or CHECKPOINTS)

    def _bisected(self, solve: Solve, grad: Tensor, may_overflow: bool, checkpoints: int) -> Grads:
        try:
            found, drift = _backwards(solve, grad)
            if drift <= _DRIFT:
                return found
            del found
        except StepUnderflow:
            if may_overflow:  # which is no fault of the state's
                raise
        (step,) = solve.steps
        if checkpoints == 1 and not step.inside:
            raise SolveError(
                f"The adjoint's backward solve from t={step.end:.6g} does not come back to its "
                f"start at t={step.t:.6g}, so its gradient would be wrong. Use "
                "gradient='checkpoint' or a fixed method, which are exact, or raise checkpoints."
            )
        half = len(step.inside) // 2
        if step.inside:  # whose states are kept anyway
            middle, grad_early, grad_late = (
                step.inside[half],
                grad[: half + 1].clone(),
                grad[half + 1 :],
            )
        else:
            middle, grad_early, grad_late = (step.t + step.end) / 2, torch.zeros_like(grad), grad
            checkpoints -= 1
        parts = solve.method, solve.system, solve.node
        early = Solve(*parts, [Step(step.t, middle, inside=step.inside[:half])], solve.start)
        late = Solve(
            *parts, [Step(middle, step.end, inside=step.inside[half + 1 :])], early.path[-1]
        )
        grad_middle, *totals = self._bisected(late, grad_late, may_overflow, checkpoints)
        assert grad_middle is not None
        grad_early[-1] += grad_middle
        grad_start, *others = self._bisected(early, grad_early, may_overflow, checkpoints)
        accumulate(totals, others)
        return grad_start, *totals


def _backwards(solve: Solve, grad: Tensor) -> tuple[Grads, float]:
    """Also by how many tolerances the worst sample missed the start, or a wanted state."""
    (step,), system, method = solve.steps, solve.system, solve.method
    known, drifts = [solve.start, *solve.path[:-1]], {}

    def drift(n: int) -> Tensor:
        wanted = system.x(known[n].detach())
        allowed = method.atol + method.rtol * wanted.abs()
        return sample_sizes((system.latest - wanted) / allowed, system.real).max()

    def note(t: float) -> None:
        """The last step that starts after a wanted time is the one that lands on it."""
        if n := bisect_left(step.inside, t * step.size, key=lambda time: time * step.size):
            drifts[n] = drift(n)

    system.on_backward_step = note
    found = solve.backwards(grad)
    system.on_backward_step = None
    return found, float(torch.stack([drift(0), *drifts.values()]).max())
