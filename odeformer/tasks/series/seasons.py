"""Finding the strongest cycle of regular readings, from their autocorrelation."""

import numpy as np

from odeformer.tasks.series.clock import DAY, YEAR
from odeformer.tasks.series.readings import TRAIN, Readings
from odeformer.tasks.series.schema import Clock

_SERIES, _VARIABLES, _READINGS = 50, 50, 20_000  # that are looked at, at most
_LONGEST = 1000  # readings in a cycle
_OF_CALENDAR, _OF_ANY = 0.1, 0.4  # the contrast that shows one; a calendar's needs less proof


def find_season(readings: Readings, targets: int, clock: Clock, spacing: float) -> float | None:
    """Its period. The contrast of a lag is its autocorrelation less that of half the lag."""
    correlations = _autocorrelation(readings, targets, spacing)

    def contrast(lag: float) -> float:
        return correlations[round(lag)] - correlations[round(lag / 2)]

    periods = ([12.0] if clock.month_day else [DAY, 7 * DAY, YEAR]) if clock.dates else []
    lags = [period / spacing for period in periods if 2 <= period / spacing < len(correlations) - 1]
    found = {lag: contrast(lag) for lag in lags if contrast(lag) > _OF_CALENDAR}
    if not found:  # then at least four cycles must show it
        inner = correlations[1:-1]
        peaks = 1 + np.flatnonzero((inner > correlations[:-2]) & (inner >= correlations[2:]))
        peaks = peaks[
            (peaks > 1) & (peaks < len(correlations) / 2) & (correlations[peaks] > _OF_ANY)
        ]
        found = {float(lag): contrast(lag) for lag in peaks.tolist() if contrast(lag) > _OF_ANY}
    # A multiple of a period is a period too.
    strong = [lag for lag, value in found.items() if value >= 0.8 * max(found.values())]
    return min(strong) * spacing if strong else None


def _autocorrelation(readings: Readings, targets: int, spacing: float) -> np.ndarray:
    """The mean over some series and targets, without their trends, up to half their length."""
    curves = []
    for start, stop in zip(readings.starts[:_SERIES], readings.starts[1:], strict=False):
        own = np.arange(start, stop)[readings.parts[start:stop] == TRAIN]
        steps = np.round((readings.times[own] - readings.times[own[-1:]]) / spacing).astype(int)
        own, steps = own[steps > -_READINGS], steps[steps > -_READINGS]
        for column in readings.values[readings.rows[own], : min(targets, _VARIABLES)].T:
            seen = np.isfinite(column)
            if seen.sum() < 8 or np.ptp(column[seen]) == 0 or np.ptp(steps[seen]) == 0:
                continue
            at, values = steps[seen] - steps[seen][0], column[seen] - column[seen].mean()
            grid = np.zeros(at[-1] + 1)
            grid[at] = values - np.polyval(np.polyfit(at, values, 1), at)
            products = np.fft.irfft(abs(np.fft.rfft(grid, 2 * len(grid))) ** 2)
            if products[0] > 1e-12 * (values**2).sum():
                curves.append(products[: min(len(grid) // 2 + 2, 2 * _LONGEST)] / products[0])
    length = int(np.median([len(curve) for curve in curves])) if curves else 0
    return np.mean([c[:length] for c in curves if len(c) >= length], 0) if curves else np.ones(2)
