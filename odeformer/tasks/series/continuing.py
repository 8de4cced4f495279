"""Adding questions that continue each series' own spacing or calendar."""

from typing import Any

import numpy as np
import pandas as pd

from odeformer.errors import UsageError
from odeformer.files.dates import Dates
from odeformer.files.frames import Frame
from odeformer.files.numbers import Numbers
from odeformer.tasks.series.clock import DAY, as_times
from odeformer.tasks.series.columns import long_columns
from odeformer.tasks.series.readings import Places
from odeformer.tasks.series.windows import Windows

_RECENT = 30  # times of a series, which show its spacing
_MOST_ROWS = 20_000_000


def continued(
    numbers: Numbers,
    windows: Windows,
    places: Places,
    origins: np.ndarray,
    clock: tuple[np.ndarray, Dates | None],
    horizon: float,
) -> tuple[Frame, np.ndarray]:
    """The frame with the new rows at its end, and each row's time. `clock` has those of the old."""
    frame, readings, schema, (times, dates) = numbers.frame, windows.readings, windows.schema, clock
    long, column = long_columns(frame), frame.require(schema.time_column, "the table")
    each = len(schema.targets) if long else 1
    if len(origins) * int(readings.widths.max()) * each * horizon / schema.spacing > _MOST_ROWS:
        raise UsageError(
            f"That horizon would add over {_MOST_ROWS:,} rows. Ask for fewer series at a time."
        )
    row_of = np.zeros(len(readings.times), int)  # a row of the table for each snapshot
    row_of[places.snapshots] = np.arange(len(times))
    # The first row of each object of each series names the new ones, which come in that order.
    tokens = readings.series[places.snapshots] * int(readings.widths.max()) + places.objects
    firsts = pd.Series(np.flatnonzero(~pd.Series(tokens).duplicated()))
    owners = firsts.groupby(readings.series[places.snapshots[firsts]], sort=False)

    sources, new_times, cells = [], [], []
    for series, own in owners:
        origin, (start, stop) = origins[series], readings.starts[series : series + 2]
        rows = own.to_numpy()
        recent = np.arange(max(start, origin + 1 - _RECENT), origin + 1)
        later, written = _later(
            readings.times[recent], dates and dates.at(row_of[recent]), schema, horizon
        )
        new = later <= readings.times[origin] + horizon + windows.slack
        new &= (abs(later[:, None] - readings.times[origin + 1 : stop]) > windows.slack).all(1)
        sources.append(np.tile(rows.repeat(each), new.sum()))
        new_times.append(later[new].repeat(len(rows) * each))
        cells.append(pd.Series(written[new].repeat(len(rows) * each)))

    named = [frame.find(name) for name in (schema.series_column, schema.object_column) if name]
    added = frame.table.iloc[np.concatenate(sources)][named].reset_index(drop=True)
    table = frame.table.assign(**{column: _as_written(frame.table[column], times, dates)})
    added[column] = _like(table[column], pd.concat(cells, ignore_index=True), dates)
    if long:
        added[long[0]] = np.tile(schema.targets, len(added) // each)
    table = pd.concat([table, added], ignore_index=True)
    lines = np.concatenate([frame.lines, frame.lines[np.concatenate(sources)]])
    return Frame(frame.source, table, lines, frame.unit), np.concatenate([times, *new_times])


def _later(
    times: np.ndarray, dates: Dates | None, schema: Any, horizon: float
) -> tuple[np.ndarray, Any]:
    """At least a horizon of them, as numbers and as the table has them."""
    gap = float(np.median(np.diff(times))) if len(times) > 1 else schema.spacing
    gap = max(1, round(gap)) if schema.month_day else float(f"{gap:.6g}")
    steps = np.arange(1, int(horizon / gap * 1.5) + 3)
    if dates is None:
        later = np.array([float(f"{time:.15g}") for time in times[-1] + gap * steps])
        return later, later
    moments, zone = dates.moments, dates.moments.tz
    if schema.month_day:
        months = pd.PeriodIndex([dates.local[-1].to_period("M") + int(gap * n) for n in steps])
        days = pd.to_timedelta(np.minimum(schema.month_day, months.days_in_month) - 1, unit="D")
        written = (
            months.to_timestamp() + days + (dates.local[-1] - dates.local[-1].normalize())
        ).tz_localize(zone)
    else:
        step: Any = pd.infer_freq(moments) if len(moments) > 2 else None
        if gap == DAY and len(moments) > 7 and (dates.local.dayofweek < 5).all():
            step = "B"  # though a holiday has broken the pattern
        written = pd.date_range(
            moments[-1], periods=len(steps) + 1, freq=step or pd.Timedelta(seconds=gap)
        )[1:]
    return as_times(written, written.tz_localize(None), schema), written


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
    return new.dt.strftime(dates.form) if dates.form and not new.dt.tz else new.astype(str)
