"""What a solve returns or raises."""

from dataclasses import dataclass

from torch import Tensor


@dataclass
class Stats:
    """Evaluations of the field.

    Attributes:
        nfe: In the forward pass.
        nfe_backward: In the latest backward pass, which fills it in. `backprop` needs none.
    """

    nfe: int = 0
    nfe_backward: int = 0


@dataclass(frozen=True)
class Solution:
    """The result of a solve.

    Attributes:
        state: The state at the end.
        stats: The evaluations that it took.
        path: The states at `times`, stacked along a new first dimension, if asked for.
        kinetic: The integral over time of the field's mean square, if asked for.
    """

    state: Tensor
    stats: Stats
    path: Tensor | None = None
    kinetic: Tensor | None = None


class SolveError(RuntimeError):
    """A solve could not give a right answer. The message names the cause and the cure."""
