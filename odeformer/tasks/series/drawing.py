"""Pictures of forecasts: against time, or as the paths of bodies."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from odeformer.files.rows import key
from odeformer.tasks.series.questions import Forecasts
from odeformer.tasks.series.schema import Schema

_PANELS = 6


def forecast_figure(model: Any, forecasts: Forecasts) -> Figure:
    """Of the first few series that were asked about, and their first few targets."""
    readings, schema = forecasts.readings, model.schema
    asked = np.flatnonzero(forecasts.origins + 1 < readings.starts[1:])[:_PANELS]
    if plane := _plane(model):
        figure = Figure(
            figsize=(4.2 * min(3, len(asked)) + 1, 4.5 * -(-len(asked) // 3)), layout="constrained"
        )
        for n, series in enumerate(asked, 1):
            axes = figure.add_subplot(-(-len(asked) // 3), min(3, len(asked)), n)
            _draw_paths(axes, schema, forecasts, series, plane)
        return figure
    panels = [(series, n) for series in asked for n in range(len(schema.targets))][:_PANELS]
    figure = Figure(figsize=(9, 0.6 + 2.1 * len(panels)), layout="constrained")
    for axes, (series, target) in zip(
        figure.subplots(len(panels), squeeze=False)[:, 0], panels, strict=True
    ):
        _draw_against_time(axes, schema, forecasts, series, target)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), ncols=3, loc="outside upper right")
    return figure


def _draw_paths(
    axes: Any, schema: Schema, forecasts: Forecasts, series: int, plane: list[int]
) -> None:
    """A dot where each body was last seen, its history dotted, and its forecast as a line."""
    _, past, _, future = _of_series(schema, forecasts, series)
    for n in range(past.shape[1]):
        seen, ahead = past[:, n][:, plane], future[:, n, 0][:, plane]
        axes.plot(*seen.T, ":", color=f"C{n}", linewidth=1)
        axes.plot(*np.concatenate([seen[-1:], ahead]).T, color=f"C{n}", linewidth=1.5)
        axes.plot(*seen[-1], "o", color=f"C{n}", markersize=4)
    axes.set_aspect("equal", "datalim")
    axes.set_title(forecasts.readings.names[series], parse_math=False)
    axes.set_xlabel(schema.targets[plane[0]], parse_math=False)
    axes.set_ylabel(schema.targets[plane[1]], parse_math=False)


def _plane(model: Any) -> list[int] | None:
    """The two targets that say where a body is, if there are any."""
    names = [key(name) for name in model.schema.targets]
    position = [key(name) for name in (model.config.vectors or [["x", "y"]])[0][:2]]
    spatial = model.schema.object_column or model.config.vectors
    return (
        [names.index(name) for name in position]
        if spatial and len({*position} & {*names}) == 2
        else None
    )


def _draw_against_time(
    axes: Any, schema: Schema, forecasts: Forecasts, series: int, target: int
) -> None:
    before, past, after, future = _of_series(schema, forecasts, series)
    before, after = (_shown_times(schema, times, forecasts.zone) for times in (before, after))
    for n in range(min(past.shape[1], _PANELS)):
        read, (middle, low, high) = np.isfinite(past[:, n, target]), future[:, n, :, target].T
        labels = ["history", "forecast", "80% interval"] if not n else [None] * 3
        axes.plot(
            before[read], past[read, n, target], "k.-", markersize=2, linewidth=1, label=labels[0]
        )
        axes.plot(after, middle, ".-", color=f"C{n}", markersize=2, label=labels[1])
        axes.fill_between(after, low, high, color=f"C{n}", alpha=0.2, linewidth=0, label=labels[2])
        if len(after) == 1:  # of which a band has no width
            axes.vlines(after, low, high, color=f"C{n}", alpha=0.2, linewidth=6)
    name = forecasts.readings.names[series]
    axes.set_title(
        ", ".join(filter(None, [name, schema.targets[target]])), loc="left", parse_math=False
    )
    axes.set_xlabel(schema.time_column, parse_math=False)
    axes.grid(alpha=0.3)


def _of_series(schema: Schema, forecasts: Forecasts, series: int) -> tuple[np.ndarray, ...]:
    """The times and values (times, objects, ...) of its recent history, and of its forecast."""
    readings, origin = forecasts.readings, forecasts.origins[series]
    start, stop = readings.starts[series : series + 2]
    shown = max(schema.history, 2 * (readings.times[stop - 1] - readings.times[origin]))
    start += np.searchsorted(readings.times[start:origin], readings.times[origin] - shown)
    first, middle, last = readings.rows[[start, origin + 1, stop]]
    objects = readings.widths[origin]
    past = readings.values[first:middle].reshape(-1, objects, readings.values.shape[1])
    future = forecasts.values[middle:last].reshape(-1, objects, *forecasts.values.shape[1:])
    return readings.times[start : origin + 1], past, readings.times[origin + 1 : stop], future


def _shown_times(schema: Schema, times: np.ndarray, zone: Any) -> np.ndarray:
    if not schema.dates:
        return times
    if schema.month_day:
        return (times.round() - 12 * 1970 - 1).astype(int).astype("datetime64[M]")
    moments = pd.to_datetime((1e6 * times).astype(np.int64), unit="us", utc=True)
    return moments.tz_convert(zone).tz_localize(None).to_numpy()
