"""The spacing of a table's readings, and the spans that suit it."""

import math
from dataclasses import dataclass

import numpy as np

from odeformer.errors import UsageError
from odeformer.tasks.series.readings import TRAIN, Readings

MANY = 20  # series, from which whole ones are held out

MAX_READINGS = 10_000  # in a horizon or a history, at the usual spacing

_MOST_BINS = 512  # of either

_USUAL_READINGS = 96  # in a horizon that no season suggests


@dataclass
class Timing:
    """Of the snapshots in training files.

    Attributes:
        spacing: The usual gap if most gaps are multiples of it, and otherwise the mean gap.
        span: From the start to the end of the median series.
        longest: That of the longest.
    """

    spacing: float
    regular: bool
    span: float
    longest: float
    many: bool

    @classmethod
    def of(cls, readings: Readings, source: object) -> "Timing":
        chosen = readings.parts == TRAIN
        series, times = readings.series[chosen], readings.times[chosen]
        gaps = np.diff(times)[np.diff(series) == 0]
        if not len(gaps):
            raise UsageError(
                f"No series of {source} has readings at two times to train on. Check "
                "--data.series_column, --data.valid_from and --data.test_from."
            )
        usual = float(np.quantile(gaps, 0.25, method="lower"))
        multiples = np.round(gaps / usual)
        regular = np.mean((abs(gaps / usual - multiples) < 0.1) & (multiples > 0)) > 0.9
        spacing = float(np.median(gaps[multiples == 1]) if regular else gaps.mean())
        spans = np.bincount(series[1:][np.diff(series) == 0], gaps)
        spans = spans[spans > 0]
        median, longest = float(np.median(spans)), float(spans.max())
        return cls(float(f"{spacing:.6g}"), bool(regular), median, longest, len(spans) >= MANY)

    def usual_horizon(self, season: float | None) -> float:
        """A season, or two short ones, if the series are long enough to learn that from."""
        readings = _USUAL_READINGS if season is None else season / self.spacing
        readings = min(2 * readings if readings < 12 else readings, 2 * _USUAL_READINGS)
        return self._whole(min(readings * self.spacing, self.span / (2 if self.many else 8)))

    def usual_history(self, horizon: float, season: float | None, driven: bool) -> float:
        """Where inputs drive a system, a long history would only let a model learn it by heart."""
        wanted = 16 * self.spacing if driven else max(horizon, 16 * self.spacing)
        wanted = wanted if season is None else max(4 * horizon, 2 * season)
        room = max(self.span - horizon, self.span / 2) if self.many else self.span / 3
        return self._whole(min(wanted, room, MAX_READINGS * self.spacing))

    def bin(self, history: float, horizon: float) -> float:
        """A regular reading has a bin to itself, unless there would be too many."""
        width = self.spacing if self.regular else 2 * self.spacing
        width *= math.ceil(max(history, horizon) / width / _MOST_BINS - 1e-6)
        return width if self.regular else history / math.ceil(history / width)

    def _whole(self, length: float) -> float:
        return self.spacing * max(1, round(length / self.spacing))
