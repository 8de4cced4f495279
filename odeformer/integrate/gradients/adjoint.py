"""The continuous adjoint of an adaptive method, held to the states of the forward pass.

Where the field contracts, the backward solve magnifies its own errors, and ends up differentiating
along another path. That shows in its not coming back to the start.
"""

from torch import Tensor

from odeformer.integrate.gradients.backsolve import Backsolve, Solve
from odeformer.integrate.gradients.binomial import CHECKPOINTS
from odeformer.integrate.gradients.node import Grads, accumulate
from odeformer.integrate.grid import Step
from odeformer.integrate.libraries import StepUnderflow
from odeformer.integrate.methods.base import Method
from odeformer.integrate.norms import worst_sample
from odeformer.integrate.solution import SolveError

_DRIFT = 10  # times the tolerance, within which a backward solve has come back to its start


class ContinuousAdjoint(Backsolve):
    """A backward solve that drifts is done again in two halves, from a state stored between."""

    @staticmethod
    def serves(method: Method, checkpoints: int | None) -> bool:
        return method.adaptive

    def gradients(self, solve: Solve, grad: Tensor, may_overflow: bool) -> Grads:
        return self._bisected(solve, grad, may_overflow, self.solver.checkpoints or CHECKPOINTS)

    def _bisected(self, solve: Solve, grad: Tensor, may_overflow: bool, checkpoints: int) -> Grads:
        try:
            found = solve.backwards(grad)
            if _drift(solve) <= _DRIFT:
                return found
            del found
        except StepUnderflow:
            if may_overflow:  # which is no fault of the state's
                raise
        (step,) = solve.steps
        if checkpoints == 1:
            raise SolveError(
                f"The adjoint's backward solve from t={step.end:.6g} does not come back to its "
                f"start at t={step.t:.6g}, so its gradient would be wrong. Use "
                "gradient='checkpoint' or a fixed method, which are exact, or raise checkpoints."
            )
        middle = (step.t + step.end) / 2
        parts = solve.method, solve.system, solve.node
        early = Solve(*parts, [Step(step.t, middle)], solve.start)
        late = Solve(*parts, [Step(middle, step.end)], early.end)
        grad_middle, *totals = self._bisected(late, grad, may_overflow, checkpoints - 1)
        assert grad_middle is not None
        grad_start, *others = self._bisected(early, grad_middle, may_overflow, checkpoints - 1)
        accumulate(totals, others)
        return grad_start, *totals


def _drift(solve: Solve) -> float:
    """How far from the start the backward solve ended, in tolerances, for the worst sample."""
    start, arrival = solve.system.x(solve.start.detach()), solve.system.latest
    allowed = solve.method.atol + solve.method.rtol * start.abs()
    return float(worst_sample((arrival - start) / allowed, solve.system.real))
