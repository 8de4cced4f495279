"""What a solve returns or raises."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor


@dataclass
class Stats:
    """Evaluations of the field. Under `per_sample` they are the mean for a sample.

    Attributes:
        nfe: In the forward pass.
        nfe_backward: In the latest backward pass, which fills it in. `backprop` needs none.
        nfe_per_sample: Under `per_sample`, each sample's in the forward pass, of shape (batch,).
    """

    nfe: float = 0
    nfe_backward: float = 0
    nfe_per_sample: Tensor | None = field(default=None, compare=False)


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
    """A solve could not give a right answer. The message names the cause and the cure.

    Attributes:
        rows: Those of the batch that are at fault, where they are known.
    """

    def __init__(self, message: str, rows: Sequence[int] = ()) -> None:
        self.rows = list(rows)
        named = ", ".join(map(str, rows[:8])) + f" and {len(rows) - 8} more" * (len(rows) > 8)
        noun = "row" if len(rows) == 1 else "rows"
        super().__init__(f"{message} This is in {noun} {named} of the batch." if rows else message)
