"""What validation says of a forecaster: how far to trust it, and how wide its intervals are."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

COVERAGE = 0.8
_LEADS = 8  # spans of the horizon, each twice as long as the one before
_FEWEST = 20  # errors, from which a span or a target gets a width of its own


class Misses(NamedTuple):
    """For each reading that was forecast, in standard deviations.

    Attributes:
        target: Its number.
        lead: How far ahead it lay, in bins.
        spread: That of its history.
        own: The error of the model's own forecast.
        baselines: (readings, 3): those of the linear forecast, the last value and the last season.
    """

    target: Tensor
    lead: Tensor
    spread: Tensor
    own: Tensor
    baselines: Tensor

    def at(self, trust: float) -> Tensor:
        """The error of a forecast that goes so far from the linear one to the model's own."""
        return self.own if trust == 1 else self.baselines[:, 0].lerp(self.own, trust)


@dataclass(frozen=True)
class Calibration:
    """Half of an interval is spread · `widths`[target] · the `growth` at its lead.

    Attributes:
        trust: The share of the hidden state's correction that is added to the linear forecast.
        leads: In bins, at which `growth` is known. Past the last it goes on as a square root.
    """

    trust: float
    leads: list[float]
    growth: list[float]
    widths: list[float]

    @classmethod
    def fit(cls, misses: Misses, targets: int, corrects: bool) -> Self:
        trust = _best_trust(misses, targets) if corrects else 1.0
        errors = (misses.at(trust).abs() / misses.spread).nan_to_num(math.inf).clamp(max=1e30)
        sizes, target, lead = (part.cpu().numpy() for part in (errors, misses.target, misses.lead))
        own = [target == n for n in range(targets)]
        usual = np.array([_bound(sizes[chosen]) if chosen.any() else 1 for chosen in own])
        leads, growth = _growth(lead, sizes / usual.clip(min=1e-12)[target])
        sizes = sizes / np.interp(lead, leads, growth)
        widths = [_bound(sizes[chosen] if chosen.sum() >= _FEWEST else sizes) for chosen in own]
        return cls(trust, leads, growth, widths)

    def half_widths(self, target: Tensor, lead: Tensor) -> Tensor:
        """In units of the spread."""
        ahead = lead.cpu().double().numpy()
        growth = np.interp(ahead, self.leads, self.growth) * np.sqrt(
            (ahead / self.leads[-1]).clip(min=1)
        )
        return torch.from_numpy(np.array(self.widths)[target.cpu().numpy()] * growth).to(lead)


def _best_trust(misses: Misses, targets: int) -> float:
    """By Huber's loss, which a slip among the readings cannot rule. Each target weighs the same."""
    weights = 1 / misses.target.bincount(minlength=targets)[misses.target]

    def loss(trust: float) -> float:
        errors = misses.at(trust).nan_to_num(1e6)
        return float((weights * F.huber_loss(errors, 0 * errors, reduction="none", delta=3)).sum())

    return min((n / 10 for n in range(11)), key=loss)


def _growth(lead: np.ndarray, sizes: np.ndarray) -> tuple[list[float], list[float]]:
    """The errors' bound in spans of the lead, made never to shrink."""
    order = np.argsort(lead, kind="stable")
    lead, sizes, leads, bounds, start = lead[order], sizes[order], [], [], 0
    for edge in lead[-1] / 2.0 ** np.arange(_LEADS - 1, -1, -1):
        stop = int(np.searchsorted(lead, edge, "right"))
        if stop == len(lead) or min(stop - start, len(lead) - stop) >= _FEWEST:
            leads.append(float(lead[start:stop].mean()))
            bounds.append(max(_bound(sizes[start:stop]), 1e-6))
            start = stop
    return leads, np.maximum.accumulate(bounds).tolist()


def _bound(sizes: np.ndarray) -> float:
    """The size that a new error stays within at the wanted rate, as in conformal prediction."""
    share = min(1, COVERAGE * (len(sizes) + 1) / len(sizes))
    return float(np.quantile(sizes, share, method="inverted_cdf"))
