"""The gradient modes. A mode runs a whole solve, forwards and backwards, with any method."""

from odeformer.integrate.gradients.adjoint import ContinuousAdjoint
from odeformer.integrate.gradients.backprop import Backprop
from odeformer.integrate.gradients.backsolve import Backsolve
from odeformer.integrate.gradients.binomial import Binomial
from odeformer.integrate.gradients.checkpoint import Checkpoint
from odeformer.integrate.gradients.reversible import Reversible
from odeformer.integrate.methods.base import Method

__all__ = ["MODES", "Backprop", "mode_for"]

# For each name, the first class that `serves` the solver is used.
MODES: dict[str, tuple[type[Backprop], ...]] = {
    "backprop": (Backprop,),
    "checkpoint": (Checkpoint, Binomial),
    "adjoint": (Reversible, ContinuousAdjoint, Binomial),
    "reversible": (Reversible,),
    "backsolve": (Backsolve,),
}


def mode_for(
    gradient: str, method: Method, checkpoints: int | None, per_sample: bool = False
) -> type[Backprop] | None:
    """`per_sample` says whether the samples have times of their own."""
    for mode in MODES.get(gradient, ()):
        if mode.serves(method, checkpoints) and (mode.per_sample or not per_sample):
            return mode
    return None
