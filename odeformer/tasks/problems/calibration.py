"""How far to trust a confidence. It is learned on training examples, so new ones must test it."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

_CAUTIONS = torch.tensor([1, 1.5, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256, 512, 1024])
_SURE_AND_WRONG = 0.01  # the share of validation inputs that the chosen caution allows
_MORE_DOUBT = 64  # that a larger input may leave, as a multiple of nine in ten validation inputs'
_LEAST_SUSPICION = 1.0  # at which an answer is rejected
_ACCEPTED = 0.99  # the least share of right validation answers that the verifier accepts


class Outcomes(NamedTuple):
    """Of an evaluation, with an entry for each input."""

    confidence: Tensor
    right: Tensor  # 1 or 0
    cells: Tensor
    suspicion: Tensor


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """What training has found out. It is stored with the model.

    Attributes:
        trained_cells: Those of the largest input of training.
        tested_cells: Those of the largest validation input that was confident and right.
        caution: In use, the confidence is raised to this power.
        caution_when_larger: A further power, beyond `trained_cells`.
        most_suspicion: An answer of which the verifier has more gets a confidence of 0.
    """

    trained_cells: int | None = None
    tested_cells: int = 0
    caution: float = 1.0
    caution_when_larger: float = 4.0
    most_suspicion: float | None = None

    def is_larger(self, cells: Tensor) -> Tensor:
        if self.trained_cells is None:
            return torch.zeros_like(cells, dtype=torch.bool)
        return cells > self.trained_cells

    def cautions(self, cells: Tensor) -> Tensor:
        return self.caution * torch.where(self.is_larger(cells), self.caution_when_larger, 1)

    def fitted(self, outcomes: Outcomes, bar: float, strict: bool) -> tuple[Self, Tensor]:
        """To the outcomes under this one, which is not fitted yet, with their new confidences.

        With `strict`, the bar is as high as the right answers allow, and not as low as is safe.
        """
        right = outcomes.right > 0
        usual = float(outcomes.suspicion[right].quantile(_ACCEPTED)) if right.any() else 0
        most_suspicion = max(_LEAST_SUSPICION, usual)
        confidence = outcomes.confidence * (outcomes.suspicion <= most_suspicion)
        confident = confidence ** _CAUTIONS[:, None] >= bar  # (cautions, inputs)
        too_often = (confident & ~right).float().mean(1) > _SURE_AND_WRONG
        safe, counts = min(int(too_often.sum()), len(_CAUTIONS) - 1), confident.sum(1)

        def strictest(least: int, share: float) -> int:
            """The place of the highest caution that keeps that share of the confident inputs."""
            return max(least, int(((counts >= share * counts[least]) & (counts > 0)).sum()) - 1)

        chosen = strictest(safe, 0.97) if strict else safe
        caution, highest = _CAUTIONS[[chosen, strictest(chosen, 0.9)]].tolist()
        passed = confident[chosen] & right & ~too_often[chosen]
        return replace(
            self,
            tested_cells=int((outcomes.cells * passed).max()),
            caution=caution,
            caution_when_larger=max(self.caution_when_larger, highest / caution / _MORE_DOUBT),
            most_suspicion=most_suspicion,
        ), confidence**caution
