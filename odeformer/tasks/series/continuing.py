"""Adding questions that continue each series' own spacing or calendar."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from odeformer.errors import UsageError
from odeformer.files.dates import Dates, written
from odeformer.files.frames import Frame
from odeformer.files.numbers import Numbers
from odeformer.tasks.series.clock import as_times, clock_for, month_day
from odeformer.tasks.series.columns import long_columns
from odeformer.tasks.series.readings import Places
from odeformer.tasks.series.windows import Windows

_RECENT = 30  # times of a series, which show its spacing
_FOR_CALENDAR = 3000  # and the days and hours at which it is read
_MOST_ROWS = 20_000_000
_LEEWAY = 0.1  # of the spacing, by which the last may pass the horizon, as a month passes 30 days
_DAY, _WEEK = pd.Timedelta(days=1), pd.Timedelta(days=7)


def continued(
    numbers: Numbers,
    windows: Windows,
    places: Places,
    origins: np.ndarray,
    clock: tuple[np.ndarray, Dates | None],
    horizon: tuple[float, float | None],
) -> tuple[Frame, np.ndarray]:
    """The frame with the new rows at its end, and each row's time.

    Args:
        clock: The times and dates of the old rows.
        horizon: Its length, and the readings that it counts if it does so.
    """
    frame, readings, schema, (times, dates) = numbers.frame, windows.readings, windows.schema, clock
    long, column = long_columns(frame), frame.require(schema.time_column, "the table")
    each, (length, count) = len(schema.targets) if long else 1, horizon
    own_clock = clock_for(dates, schema) if dates else schema
    row_of = np.zeros(len(readings.times), int)  # a row of the table for each snapshot
    row_of[places.snapshots] = np.arange(len(times))
    # The first row of each object of each series names the new ones, which come in that order.
    tokens = readings.series[places.snapshots] * int(readings.widths.max()) + places.objects
    firsts = pd.Series(np.flatnonzero(~pd.Series(tokens).duplicated()))
    owners = firsts.groupby(readings.series[places.snapshots[firsts]], sort=False)

    sources, new_times, cells = [], [], []
    for series, own in owners:
        origin, (start, stop) = origins[series], readings.starts[series : series + 2]
        rows, past = own.to_numpy(), np.arange(max(start, origin + 1 - _FOR_CALENDAR), origin + 1)
        gaps = np.diff(readings.times[past[-_RECENT:]])
        gap = float(f"{np.median(gaps):.6g}") if len(gaps) else schema.spacing
        steps = int(count or 1.5 * length / gap + 2)
        if len(firsts) * each * (count or length / gap) > _MOST_ROWS:
            raise UsageError(
                f"That horizon would add over {_MOST_ROWS:,} rows. Ask for fewer series at a time."
            )
        if dates is None:
            later = readings.times[origin] + gap * np.arange(1, steps + 1)
            new: Any = np.array([float(f"{time:.15g}") for time in later])
            later = new
        else:
            new = _later_dates(dates.at(row_of[past]), steps, gap, own_clock.month_day)
            later = as_times(new, new.tz_localize(None), own_clock)
        if count is None:
            within = later <= readings.times[origin] + length + _LEEWAY * gap
            later, new = later[within], new[within]
        if not len(later):
            which = f" of {readings.names[series]!r}" * bool(readings.names[series])
            raise UsageError(f"The horizon ends before the next reading{which}. Give a longer one.")
        later = _snapped(later, readings.times[origin:stop], min(windows.slack, gap / 4))
        sources.append(np.tile(rows.repeat(each), len(later)))
        new_times.append(later.repeat(len(rows) * each))
        cells.append(pd.Series(new.repeat(len(rows) * each)))

    source, later = np.concatenate(sources), np.concatenate(new_times)
    variables = np.arange(len(source)) % each
    old = [tokens, times, 0 * tokens if places.variables is None else places.variables]
    kept = ~pd.MultiIndex.from_arrays([tokens[source], later, variables]).isin(
        pd.MultiIndex.from_arrays(old)
    )
    named = [frame.find(name) for name in (schema.series_column, schema.object_column) if name]
    added = frame.table.iloc[source][named].reset_index(drop=True)
    table = frame.table.assign(**{column: _as_written(frame.table[column], times, dates)})
    added[column] = _like(table[column], pd.concat(cells, ignore_index=True), dates)
    if long:
        added[long[0]] = np.array(schema.targets, object)[variables]
    table = pd.concat([table, added[kept]], ignore_index=True)
    lines = np.concatenate([frame.lines, frame.lines[source[kept]]])
    return Frame(frame.source, table, lines, frame.unit), np.concatenate([times, later[kept]])


def _snapped(later: np.ndarray, known: np.ndarray, slack: float) -> np.ndarray:
    """A time that the table nearly has is that one."""
    near = known[np.searchsorted(known, later - slack).clip(max=len(known) - 1)]
    return np.where(abs(near - later) <= slack, near, later)


def _later_dates(dates: Dates, count: int, usual: float, day: int | None) -> pd.DatetimeIndex:
    """The next so many. A single date goes on by the `usual` gap: months if they have a `day`."""
    local, zone, steps = dates.local, dates.moments.tz, np.arange(1, count + 1)
    recent, time_of_day = local[-_RECENT:], local[-1] - local[-1].normalize()
    if day := month_day(recent, day) if day or len(local) > 1 else None:
        gaps = np.diff(12 * recent.year + recent.month)
        months = max(1, round(np.median(gaps) if len(gaps) else usual)) * steps
        firsts = pd.PeriodIndex(local[-1].to_period("M") + months).to_timestamp()
        days = pd.to_timedelta(np.minimum(day, firsts.days_in_month) - 1, unit="D")
        return _in_zone(firsts + days + time_of_day, zone)
    gap = (recent[1:] - recent[:-1]).median() if len(local) > 1 else pd.Timedelta(seconds=usual)
    if len(local) == 1 or not (recent - recent.normalize() == time_of_day).all():
        # The hours go on evenly through daylight saving, unless the clocks keep them.
        moments = dates.moments[-_RECENT:]
        gap = (moments[1:] - moments[:-1]).median() if len(local) > 1 else gap
        if (later := _when_read(local, gap, count)) is None:
            return pd.DatetimeIndex(moments[-1] + gap * pd.Index(steps))
    elif (later := _when_read(local, gap, count)) is None:
        with warnings.catch_warnings(action="ignore"):  # a text now, an offset later: both serve
            step = pd.infer_freq(recent) if len(recent) > 2 else None
        later = pd.date_range(local[-1], periods=count + 1, freq=step or gap.round("D"))[1:]
    return _in_zone(later, zone)


def _when_read(local: pd.DatetimeIndex, gap: pd.Timedelta, count: int) -> pd.DatetimeIndex | None:
    """The next so many, if a regular series is never read on some weekdays or at some hours."""
    span, is_regular = local[-1] - local[0], (local[1:] - local[:-1] == gap).sum() > len(local) / 2
    if span <= _WEEK or not is_regular or _DAY % gap:
        return None
    weekdays, hours = local.day_of_week.unique(), (local - local.normalize()).unique()
    if span < 2 * _WEEK and weekdays.max() > 4:  # too short to tell a day off from a gap
        weekdays = pd.RangeIndex(7)
    if (in_week := len(weekdays) * len(hours)) >= _WEEK / gap:
        return None
    later = pd.date_range(local[-1], local[-1] + (count // in_week + 2) * _WEEK, freq=gap)[1:]
    later = later[later.day_of_week.isin(weekdays) & (later - later.normalize()).isin(hours)]
    return later[:count]


def _in_zone(local: pd.DatetimeIndex, zone: Any) -> pd.DatetimeIndex:
    return local.tz_localize(zone, np.ones(len(local), bool), "shift_forward")


def _as_written(cells: pd.Series, times: np.ndarray, dates: Dates | None) -> Any:
    if dates is None and not pd.api.types.is_numeric_dtype(cells):
        return times
    return cells.astype(object) if isinstance(cells.dtype, pd.CategoricalDtype) else cells


def _like(column: pd.Series, new: pd.Series, dates: Dates | None) -> pd.Series:
    """The new times in the column's type, or in the format of its texts."""
    if dates is None:
        return (
            new.astype(column.dtype)
            if pd.api.types.is_integer_dtype(column) and (new % 1 == 0).all()
            else new
        )
    if isinstance(column.dtype, pd.PeriodDtype):
        return new.dt.to_period(column.dtype.freq)
    if pd.api.types.is_datetime64_any_dtype(column):
        return new
    texts = written(new, dates.form)
    return texts.astype(column.dtype) if pd.api.types.is_numeric_dtype(column) else texts
