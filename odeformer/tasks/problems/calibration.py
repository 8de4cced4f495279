"""How far to trust a confidence. It is learned on training examples, so new ones must test it."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

_CAUTIONS = torch.tensor([1, 1.5, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256, 512, 1024])
_SURE_AND_WRONG = 0.01  # the share of validation inputs that the chosen caution allows
_MORE_DOUBT = 64  # that a larger input may leave, as a multiple of nine in ten validation inputs'


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """What training has found out. It is stored with the model.

    Attributes:
        trained_cells: Those of the largest input of training.
        caution: In use, the confidence is raised to this power.
        caution_when_larger: A further power, beyond `trained_cells`.
    """

    trained_cells: int | None = None
    caution: float = 1.0
    caution_when_larger: float = 4.0

    def is_larger(self, cells: Tensor) -> Tensor:
        if self.trained_cells is None:
            return torch.zeros_like(cells, dtype=torch.bool)
        return cells > self.trained_cells

    def cautions(self, cells: Tensor) -> Tensor:
        return self.caution * torch.where(self.is_larger(cells), self.caution_when_larger, 1)

    def fitted(self, confidence: Tensor, right: Tensor, bar: float, strict: bool) -> Self:
        """To the validation inputs' confidences under this one, which has the least caution.

        With `strict`, the bar is as high as the right answers allow, and not as low as is safe.
        """
        confident = confidence ** _CAUTIONS[:, None] >= bar  # (cautions, inputs)
        too_often = (confident & ~right).float().mean(1) > _SURE_AND_WRONG
        safe = min(int(too_often.sum()), len(_CAUTIONS) - 1)
        counts = confident.sum(1)

        def strictest(least: int, share: float) -> int:
            """The place of the highest caution that keeps that share of the confident inputs."""
            return max(least, int(((counts >= share * counts[least]) & (counts > 0)).sum()) - 1)

        chosen = strictest(safe, 0.97) if strict else safe
        caution, usual = _CAUTIONS[[chosen, strictest(chosen, 0.9)]].tolist()
        when_larger = max(self.caution_when_larger, usual / caution / _MORE_DOUBT)
        return replace(self, caution=caution, caution_when_larger=when_larger)
