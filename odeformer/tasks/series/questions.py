"""A model's answers for a new table."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from odeformer.errors import UsageError
from odeformer.files.dates import Dates
from odeformer.files.frames import Frame
from odeformer.files.numbers import Numbers
from odeformer.tasks.series import unfamiliar
from odeformer.tasks.series.batches import size_in_use
from odeformer.tasks.series.clock import duration, in_words, read_times, readings_in
from odeformer.tasks.series.columns import known_columns, long_columns
from odeformer.tasks.series.continuing import continued
from odeformer.tasks.series.readings import Places, Readings, read_readings
from odeformer.tasks.series.schema import Schema
from odeformer.tasks.series.windows import Window, Windows
from odeformer.transformer.modes import without_dropout

MAX_HORIZONS = 1000  # that a question may lie ahead
_ENDS = ("", "_low", "_high")


@dataclass
class Forecasts:
    """What a model made of a table.

    Attributes:
        table: The questions, answered.
        readings: The table's, with the questions' times.
        origins: For each series, its last snapshot with a reading.
        values: For each row of `readings`, (3, targets): the forecast and its interval, or NaN.
        zone: That of the table's dates.
    """

    table: pd.DataFrame
    readings: Readings
    origins: np.ndarray
    values: np.ndarray
    zone: Any = None


def numbers_of(table: Any, schema: Schema) -> Numbers:
    if not isinstance(table, pd.DataFrame) or table.empty:
        raise UsageError("Give a pandas frame with the readings so far, as pd.read_csv returns it.")
    return Numbers(Frame.of(table, "the frame", dates=schema.time_column))


def _read(
    numbers: Numbers, schema: Schema, date_format: str | None
) -> tuple[Windows, Places, tuple[np.ndarray, Dates | None]]:
    """A model of one series takes a table of several too."""
    schema = known_columns(numbers.frame, replace(schema, label_column=None), {})
    column = numbers.frame.require(schema.time_column, "the table")
    times, dates = read_times(numbers, column, schema, date_format)
    readings, places = read_readings(numbers, schema, times)
    return Windows(readings, schema), places, (times, dates)


def forecast(
    model: Any, numbers: Numbers, horizon: Any, date_format: str | None = None
) -> Forecasts:
    windows, places, (times, dates) = _read(numbers, model.schema, date_format)
    frame, readings, schema = numbers.frame, windows.readings, windows.schema
    given = len(frame.lines)
    if isinstance(horizon, timedelta):
        horizon = f"{horizon.total_seconds()}s"
    if horizon is not None:
        length = duration(horizon, schema, schema.time_column, schema.spacing, "The horizon")
        _check_lead(schema, length, "The horizon is")
        ahead = length, readings_in(horizon, schema)
        frame, times = continued(numbers, windows, places, _origins(windows), (times, dates), ahead)
        numbers = numbers.like(frame)
        readings, places = read_readings(numbers, schema, times)
        windows = Windows(readings, schema)
    origins = _origins(windows)
    asked = places.snapshots > origins[readings.series[places.snapshots]]
    if places.variables is not None:
        asked &= ~places.unused & (places.variables < len(schema.targets))
        _refuse_unknown_targets(numbers, places)
    if not asked.any():
        raise UsageError(
            f"{frame.source} asks nothing. Give a horizon, or add rows after the last reading "
            "whose targets are blank."
        )
    _check_questions(frame, windows, places, origins, asked, given)
    values = _answers(model, windows, origins, np.unique(readings.series[places.snapshots[asked]]))
    rows = readings.rows[places.snapshots] + places.objects
    table = _answered(numbers, schema, places, asked, values[rows[asked]])
    return Forecasts(table, readings, origins, values, dates and dates.moments.tz)


@torch.no_grad()
def outputs_for_series(
    model: Any, numbers: Numbers, date_format: str | None = None
) -> tuple[list[str], Tensor]:
    """The names of a table's series, in their order there, and a classifier's outputs for each."""
    windows, order = _series_in(model, numbers, date_format)
    lasts = windows.readings.starts[order + 1] - 1
    with without_dropout(model.modules()):
        outputs = [
            model(*window).cpu() for _, window, _ in _batches(model, windows, lasts, lasts + 1)
        ]
    return [windows.readings.names[n] for n in order], torch.cat(outputs).float()


def latest_windows(model: Any, numbers: Numbers) -> Window:
    """At the end of each series, in the table's order. Inputs are held at their last values."""
    windows, order = _series_in(model, numbers, None)
    lasts, ahead = windows.readings.starts[order + 1] - 1, model.schema.bins_ahead
    window = windows.batch(lasts, lasts + 1)[0]
    times = torch.arange(1.0, ahead + 1).repeat(len(lasts), 1)
    return window._replace(times=times, inputs=window.inputs[:, :1].repeat(1, 1 + ahead, 1, 1))


def _series_in(model: Any, numbers: Numbers, date_format: str | None) -> tuple[Windows, np.ndarray]:
    """With the numbers of its series, in the order of its rows."""
    windows, places, _ = _read(numbers, model.schema, date_format)
    return windows, pd.unique(windows.readings.series[places.snapshots])


def _origins(windows: Windows) -> np.ndarray:
    """Each series' last snapshot with a reading."""
    readings, origins = windows.readings, windows.readings.starts[:-1] - 1
    np.maximum.at(origins, readings.series[windows.has_target], np.flatnonzero(windows.has_target))
    if (empty := origins < readings.starts[:-1]).any():
        raise UsageError(
            f"The series {readings.names[empty.argmax()]!r} has no reading of a target to forecast "
            "from."
        )
    return origins


def _refuse_unknown_targets(numbers: Numbers, places: Places) -> None:
    variable, value = long_columns(numbers.frame) or ("", "")
    codes, texts = numbers.frame.distinct(value)
    if (unknown := places.unused & (texts == "").to_numpy()[codes]).any():
        row = int(unknown.argmax())
        raise UsageError(
            f"{numbers.frame.place(row)} asks for {numbers.frame.table[variable][row]!r}, which is "
            "none of the model's targets."
        )


def _check_questions(
    frame: Frame,
    windows: Windows,
    places: Places,
    origins: np.ndarray,
    asked: np.ndarray,
    given: int,
) -> None:
    readings, schema = windows.readings, windows.schema
    own_origins = origins[readings.series[places.snapshots]]
    leads = readings.times[places.snapshots] - readings.times[own_origins]
    furthest = int((leads * asked).argmax())
    _check_lead(schema, leads[furthest], f"The question in {frame.place(furthest)} lies")
    rows, at_origin = (readings.rows[at] + places.objects for at in (places.snapshots, own_origins))
    for n, name in enumerate(schema.inputs):
        known = readings.values[rows, windows.targets + n]
        if name in schema.constant_inputs:
            later, known = known, windows.held_inputs[at_origin, n]
            if (changed := asked & ~np.isnan(later) & (later != known)).any():
                raise UsageError(
                    f"{name} never changed within a series in training, so the question in "
                    f"{frame.place(int(changed.argmax()))} must have that of the last reading."
                )
        if (lacking := asked & np.isnan(known)).any():
            row = int(lacking.argmax())
            if row < given:
                raise UsageError(
                    f"The question in {frame.place(row)} lacks its input {name}. Fill it in."
                )
            raise UsageError(
                f"A horizon adds questions without the input {name}. Add rows with the later times "
                f"and their {name} instead, and leave their targets blank."
            )


def _check_lead(schema: Schema, lead: float, subject: str) -> None:
    if lead > MAX_HORIZONS * schema.horizon:
        raise UsageError(
            f"{subject} {in_words(lead, schema)} ahead, and the most is {MAX_HORIZONS:,} times the "
            f"model's horizon of {in_words(schema.horizon, schema)}."
        )


def _batches(
    model: Any, windows: Windows, origins: np.ndarray, ends: np.ndarray
) -> Iterator[tuple[np.ndarray, Window, np.ndarray]]:
    """With each batch's places among the origins, and its levels."""
    schema, like = windows.schema, next(model.parameters())
    leads = (windows.readings.times[ends - 1] - windows.readings.times[origins]).max()
    size = max(1, int(size_in_use(windows) / max(1, leads / (schema.history + schema.horizon))))
    for start in range(0, len(origins), size):
        chosen = np.arange(start, min(start + size, len(origins)))
        window, _, level = windows.batch(origins[chosen], ends[chosen])
        moved = [
            part.to(like) if part.is_floating_point() else part.to(like.device) for part in window
        ]
        yield chosen, Window(*moved), level


@torch.no_grad()
def _answers(model: Any, windows: Windows, origins: np.ndarray, series: np.ndarray) -> np.ndarray:
    readings, count, calibration = windows.readings, windows.targets, model.calibration
    values = np.full((len(readings.values), len(_ENDS), count), np.nan)
    origins, ends, diverged = origins[series], readings.starts[series + 1], []
    remoteness = np.full((len(series), count), np.nan)
    for chosen, window, level in _batches(model, windows, origins, ends):
        unusable = (window.state.isnan().any(2) & window.real).any(1)
        if model.config.state == "observed" and unusable.any():
            raise UsageError(
                f"The series {readings.names[series[chosen[int(unusable.byte().argmax())]]]!r} has "
                "no time with a reading of every target, which the model needs to start from."
            )
        if model.config.state == "hidden":
            remoteness[chosen] = unfamiliar.remoteness_of(window, count)
        with without_dropout(model.modules()):
            middle = model.trusted(*model.sound_forecasts(window)).cpu().double()
        half = torch.full_like(middle, torch.nan)
        if calibration is not None:
            half = unfamiliar.half_widths(model, window)
        standard = (
            torch.stack([middle, middle - half, middle + half], 3).numpy() + level[:, None, :, None]
        )
        span, snapshot, place, rows = windows.rows(origins[chosen] + 1, ends[chosen])
        found = standard[span, snapshot - origins[chosen][span] - 1, place]
        values[rows] = windows.means[:count] + windows.scales[:count] * found
        diverged += np.unique(series[chosen][span[np.isnan(found[:, 0]).any(1)]]).tolist()
    unfamiliar.check_range(windows, series, remoteness)
    unfamiliar.hold_constants(windows, values)
    if diverged:
        warnings.warn(
            f"The forecast diverged for {len(diverged):,} series, such as "
            f"{readings.names[diverged[0]]!r}, and is left blank there.",
            stacklevel=4,
        )
    return values


def _answered(
    numbers: Numbers, schema: Schema, places: Places, asked: np.ndarray, values: np.ndarray
) -> pd.DataFrame:
    frame = numbers.frame
    table = frame.table[asked].reset_index(drop=True)
    if long := long_columns(frame):
        assert places.variables is not None
        columns = {long[1]: values[np.arange(len(values)), :, places.variables[asked]]}
    else:
        names = [frame.require(name, "the table") for name in schema.targets]
        columns = dict(zip(names, np.moveaxis(values, 2, 0), strict=True))
    for name in (*schema.inputs, *[schema.time_column] * (not schema.dates)):
        if (column := frame.find(name)) and not pd.api.types.is_numeric_dtype(table[column]):
            table[column] = numbers.read(column)[asked]  # under the same decimal mark as the rest
    answers = {
        f"{name}{end}": own[:, n] for name, own in columns.items() for n, end in enumerate(_ENDS)
    }
    if clashing := {name for name in answers if name not in columns and name in schema.variables}:
        raise UsageError(f"An interval would replace the variable {min(clashing)}. Rename that.")
    added = [name for name in answers if name not in table]
    kept = table.drop(columns=[name for name in answers if name in table])
    return pd.concat([kept, pd.DataFrame(answers)], axis=1)[[*table.columns, *added]]
