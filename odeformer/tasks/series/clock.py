"""A table's times as numbers, and the durations and moments that users give."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from odeformer.errors import UsageError
from odeformer.files.dates import Dates, holds_dates, parsed, read_dates
from odeformer.files.frames import Frame
from odeformer.files.numbers import Numbers
from odeformer.files.rows import key
from odeformer.tasks.series.schema import Clock

DAY = 86_400.0
YEAR = 365.25 * DAY
_UNITS = {
    "ms millisecond": 1e-3,
    "s sec second": 1.0,
    "min minute": 60.0,
    "h hr hour": 3600.0,
    "d day": DAY,
    "w week": 7 * DAY,
    "mo month": YEAR / 12,
    "q quarter": YEAR / 4,
    "y yr year": YEAR,
}
_SECONDS = {name: seconds for names, seconds in _UNITS.items() for name in names.split()}


def find_clock(frame: Frame, column: str, date_format: str | None) -> Clock:
    if not date_format and not holds_dates(frame, column):
        return Clock()
    dates = read_dates(frame, column, date_format)
    day = month_day(dates.local) if dates.local.nunique() > 1 else None
    return Clock(dates=True, month_day=day, date_format=dates.form)


def month_day(local: pd.DatetimeIndex, usual: int | None = None) -> int | None:
    """The day on which those dates fall, if it is one a month: the `usual` one if that fits."""
    local = local.dropna().unique()
    if local.empty or len(local.to_period("M").unique()) < len(local):
        return None
    for day in (usual, 31, int(local.day.max())):
        if day and (local.day == np.minimum(day, local.days_in_month)).all():
            return day
    return None


def clock_for(dates: Dates, clock: Clock) -> Clock:
    """One table dates its months by their first day, and another by their last."""
    day = clock.month_day and month_day(dates.local, clock.month_day)
    return replace(clock, month_day=day) if day else clock


def read_times(
    numbers: Numbers, column: str, clock: Clock, date_format: str | None
) -> tuple[np.ndarray, Dates | None]:
    """Each row's time in float64, and its date if it has one."""
    frame, dates = numbers.frame, None
    if clock.dates:
        if not (date_format or holds_dates(frame, column) or _has_format(frame, column, clock)):
            raise UsageError(f"The model reads dates, and {column} of {frame.source} holds none.")
        dates = read_dates(frame, column, date_format, clock.date_format)
        if clock.month_day and dates.local.normalize().nunique() < dates.local.nunique():
            raise UsageError(f"The model reads months, and {frame.source} has times of day.")
        times = as_times(dates.moments, dates.local, clock_for(dates, clock))
    elif not numbers.fills(column) and (text := numbers.some_text(column)):
        if holds_dates(frame, column):
            raise UsageError(f"The model reads numbers, and {column} of {frame.source} has dates.")
        raise UsageError(
            f"{column} of {frame.source} holds neither numbers nor dates of a known format, but "
            f"{text!r}. Give --data.date_format, or another --data.time_column."
        )
    else:
        times = numbers.read(column)
    if (blank := np.isnan(times)).any():
        raise UsageError(
            f"{column} is blank in {frame.place(blank.argmax())}. Each row needs its time."
        )
    return times, dates


def _has_format(frame: Frame, column: str, clock: Clock) -> bool:
    first = frame.distinct(column)[1][:1]
    return bool(clock.date_format and parsed(first, clock.date_format).notna().all())


def as_times(moments: pd.DatetimeIndex, local: pd.DatetimeIndex, clock: Clock) -> np.ndarray:
    if clock.month_day is None:
        utc = moments if moments.tz is None else moments.tz_convert(None)
        return ((utc - pd.Timestamp(0)) / pd.Timedelta(seconds=1)).to_numpy(np.float64)
    days = local.day - np.minimum(clock.month_day, local.days_in_month)
    return np.asarray(12 * local.year + local.month + days * (12 * DAY / YEAR), np.float64)


def moment(given: Any, clock: Clock, dates: Dates | None, flag: str) -> float:
    """A date without a zone is by the clocks of the table, which has those `dates`."""
    text = str(given).removesuffix(".0")  # a flag makes a float of a year
    try:
        if dates is None:
            return float(given)
        at = parsed(pd.Series([text]), clock.date_format or "ISO8601")
        if at.hasnans:  # any other format must start with the year, to leave no doubt
            at = pd.DatetimeIndex([pd.Timestamp(text if re.match(r"\d{4}", text) else "?")])
        local = at.tz_localize(None)
        if at.tz is None:
            nearest = abs(dates.local - local[0]).argmin()
            at = dates.moments[[nearest]] + (local[0] - dates.local[nearest])
    except ValueError:
        wanted = "a date such as 2024-01-31" if clock.dates else "a number, as the times are"
        raise UsageError(f"{flag} must be {wanted}, not {given!r}.") from None
    return float(as_times(at, local, clock_for(dates, clock))[0])


def duration(given: Any, clock: Clock, column: str, spacing: float, flag: str) -> float:
    """A bare number is in the column's unit. Among dates, that is the spacing of the readings."""
    found = re.fullmatch(r"\s*([\d.]+(?:e[-+]?\d+)?)\s*([a-z]*)\s*", str(given).lower())
    try:
        count = float(found[1]) if found else 0.0
    except ValueError:
        count = 0.0
    if not found or not 0 < count < np.inf or (found[2] and not _seconds_in(found[2])):
        raise UsageError(
            f"{flag} must be a number above 0, or a duration such as 30min, 96h, 7d or 12mo, not "
            f"{given!r}."
        )
    if not found[2]:
        return count * spacing if clock.dates else count
    unit = (YEAR / 12 if clock.month_day else 1.0) if clock.dates else _seconds_in(key(column))
    if unit is None:
        raise UsageError(f"The unit of {column} is not known, so give {flag} as a number in it.")
    return count * (_seconds_in(found[2]) or 0) / unit


def readings_in(given: Any, clock: Clock) -> float | None:
    """How many a valid duration counts, if it is a bare number among dates."""
    return float(given) if clock.dates and not str(given).strip()[-1].isalpha() else None


def _seconds_in(unit: str) -> float | None:
    return _SECONDS.get(unit) or _SECONDS.get(unit.removesuffix("s"))


def in_words(length: float, clock: Clock) -> str:
    """A duration, as a flag would take it."""
    if not clock.dates:
        return f"{length:.4g}"
    if clock.month_day:
        return f"{length:.4g}mo"
    unit = next((name for name in ("d", "h", "min") if length >= 2 * _SECONDS[name]), "s")
    return f"{length / _SECONDS[unit]:.4g}{unit}"
