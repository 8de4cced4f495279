"""A table's times as numbers, and the durations and moments that users give."""

import re
from typing import Any

import numpy as np
import pandas as pd

from odeformer.errors import UsageError
from odeformer.files.dates import Dates, holds_dates, read_dates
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
    local = dates.local.dropna().unique()
    month_day = None
    if len(local) > 1 and len(local.to_period("M").unique()) == len(local):
        day = 31 if local.is_month_end.all() else int(local.day.max())
        month_day = day if (local.day == np.minimum(day, local.days_in_month)).all() else None
    return Clock(dates=True, month_day=month_day, date_format=dates.form)


def read_times(
    numbers: Numbers, column: str, clock: Clock, date_format: str | None
) -> tuple[np.ndarray, Dates | None]:
    """Each row's time in float64, and its date if it has one."""
    frame, dates = numbers.frame, None
    if clock.dates:
        if not (date_format or holds_dates(frame, column) or _has_format(frame, column, clock)):
            raise UsageError(f"The model reads dates, and {column} of {frame.source} holds none.")
        dates = read_dates(frame, column, date_format, clock.date_format)
        times = as_times(dates.moments, dates.local, clock)
    else:
        times = numbers.read(column)
    if (blank := np.isnan(times)).any():
        raise UsageError(
            f"{column} is blank in {frame.place(blank.argmax())}. Each row needs its time."
        )
    return times, dates


def _has_format(frame: Frame, column: str, clock: Clock) -> bool:
    first = str(frame.table[column].iloc[0])
    return bool(clock.date_format) and pd.notna(
        pd.to_datetime(first, format=clock.date_format, errors="coerce")
    )


def as_times(moments: pd.DatetimeIndex, local: pd.DatetimeIndex, clock: Clock) -> np.ndarray:
    if clock.month_day is None:
        utc = moments if moments.tz is None else moments.tz_convert(None)
        return ((utc - pd.Timestamp(0)) / pd.Timedelta(seconds=1)).to_numpy(np.float64)
    days = local.day - np.minimum(clock.month_day, local.days_in_month)
    return np.asarray(12 * local.year + local.month + days * (12 * DAY / YEAR), np.float64)


def moment(given: Any, clock: Clock, zone: Any, flag: str) -> float:
    """A date without a zone is in the table's."""
    try:
        if not clock.dates:
            return float(given)
        if clock.date_format and not re.match(r"\d{4}", str(given)):
            given = pd.to_datetime(given, format=clock.date_format)
        at = pd.DatetimeIndex([pd.Timestamp(str(given))])
        at = at.tz_localize(zone) if at.tz is None else at
    except ValueError:
        wanted = "a date such as 2024-01-31" if clock.dates else "a number, as the times are"
        raise UsageError(f"{flag} must be {wanted}, not {given!r}.") from None
    return float(as_times(at, at.tz_localize(None), clock)[0])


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
