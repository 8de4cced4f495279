"""First layers, rounds of the solve, last layers: with an exit for each token."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from odeformer import checks
from odeformer.integrate.solution import Stats
from odeformer.tasks.text.stepping import Stepper
from odeformer.transformer.loop import PlainNorm, one_round
from odeformer.transformer.parts import Parts

_NORM = PlainNorm()


@dataclass(frozen=True)
class Rounds:
    """How long a token stays in the loop.

    Attributes:
        most: The most rounds that it gets.
        settle: It leaves once a round moves its state by less, as a root mean square.
        graded: If given, only so many of the last rounds carry a gradient.
    """

    most: int
    settle: float = 0.0
    graded: int | None = None

    def __post_init__(self) -> None:
        checks.whole("rounds", self.most)
        checks.non_negative("settle", self.settle)

    def run(
        self,
        parts: Parts | Stepper,
        x: Tensor,
        real: Tensor | None,
        solves: list[Stats] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The final states, and each token's count of rounds. `real` is false for padding.

        `solves` gets the statistics of each round.
        """

        def solve(x: Tensor, rows: Tensor | None = None) -> Tensor:
            x = parts.solve(x, rows)
            if solves is not None:
                solves.append(parts.transformer.stats)
            return x

        inputs = _NORM(parts.before(x))
        if self.settle:
            state, counts = self._until_settled(solve, parts.takes_rows, inputs, real)
        else:
            state = self._all(solve, inputs)
            counts = torch.full_like(x[..., 0], self.most, dtype=torch.long)
        return parts.after(state), counts

    def _all(self, solve: Callable[..., Tensor], inputs: Tensor) -> Tensor:
        state = None
        ungraded = 0 if self.graded is None else max(0, self.most - self.graded)
        for _ in range(ungraded):
            with torch.no_grad():
                state = one_round(solve, _NORM, inputs, state, {})
        for _ in range(self.most - ungraded):
            state = one_round(solve, _NORM, inputs, state, {})
        assert state is not None
        return state

    def _until_settled(
        self, solve: Callable[..., Tensor], takes_rows: bool, inputs: Tensor, real: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Where tokens pass together, later ones still attend to one that has left.

        So it goes on entering each round as it entered its last, and its results are ignored.
        """
        entering = result = torch.zeros_like(inputs)
        stays = torch.ones_like(inputs[..., 0], dtype=torch.bool) if real is None else real
        counts = torch.zeros_like(stays, dtype=torch.long)
        for _ in range(self.most):
            if takes_rows and not stays.all():
                rows = stays[:, 0].nonzero()[:, 0]
                moved = one_round(solve, _NORM, inputs[rows], entering[rows], {"rows": rows})
                state = entering.index_copy(0, rows, moved)
            else:
                state = one_round(solve, _NORM, inputs, entering, {})
            result, counts = torch.where(stays[..., None], state, result), counts + stays
            stays = stays & ((state - entering).square().mean(-1) >= self.settle**2)
            if not stays.any():
                break
            entering = torch.where(stays[..., None], state, entering)
        return result, counts
