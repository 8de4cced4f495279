"""What the training readings say of a schema: their spacing, the usual spans, and the scales."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from odeformer.errors import UsageError
from odeformer.tasks.series.clock import duration, in_words
from odeformer.tasks.series.readings import TRAIN, Readings
from odeformer.tasks.series.schema import Columns, Schema
from odeformer.tasks.series.seasons import find_season
from odeformer.tasks.series.sources import Source
from odeformer.tasks.series.timing import MANY, MAX_READINGS, Timing
from odeformer.tasks.series.windows import held

_RARITY = 0.75  # a target that is read a tenth as often weighs 10 to this power as much
_DENSE = 0.7  # the share of cells that must be read, for a history to have a mean of its own


class Plan:
    """A schema comes in two steps, since what is held out depends on the horizon.

    With a `known` one, only the horizon may be another, to score it further ahead.
    """

    def __init__(
        self, source: Source, given: dict[str, Any], known: Schema | None, path: Path
    ) -> None:
        self.source, self.given, self.known, self.path = source, given, known, path
        readings, labelled = source.readings, source.columns.label_column is not None
        self.holds_out_series = labelled or len(readings.names) >= MANY
        if known is not None:
            self.spacing, self.history = known.spacing, known.history
            self.horizon = self._duration("horizon") or known.horizon
            if not math.isclose(self._duration("history") or self.history, self.history):
                raise UsageError(
                    f"The model reads a history of {in_words(self.history, known)}. Leave "
                    "--data.history out."
                )
            return
        self.timing = timing = Timing.of(readings, path)
        self.spacing, self.season = timing.spacing, None
        if labelled:
            self.horizon, self.history = 0.0, self._duration("history") or timing.longest
        else:
            if timing.regular:
                targets = len(source.columns.targets)
                self.season = find_season(readings, targets, source.clock, timing.spacing)
            self.horizon = self._duration("horizon") or timing.usual_horizon(self.season)
            usual = timing.usual_history(self.horizon, self.season, bool(source.columns.inputs))
            self.history = self._duration("history") or usual
        for name in ("history", "horizon"):
            if getattr(self, name) > 1.01 * timing.longest + timing.spacing:
                raise UsageError(
                    f"--data.{name} {given[name]} is longer than all the training data: its "
                    f"longest series spans {in_words(timing.longest, source.clock)}."
                )

    def schema(self) -> Schema:
        """Once the parts are settled."""
        if self.known is not None:
            return replace(self.known, horizon=self.horizon)
        source, width = self.source, self.timing.bin(self.history, self.horizon)
        spans: Any = {"history": self.history, "horizon": self.horizon, "season": self.season}
        scales = _scales(source.readings, source.columns, width)
        schema = Schema(**source.described(), **spans, **scales, spacing=self.spacing, bin=width)
        scaling = self.given["scaling"] or _usual_scaling(source.readings, schema, self.timing)
        return replace(schema, scaling=scaling)

    def _duration(self, name: str) -> float | None:
        if self.given[name] is None:
            return None
        source, flag = self.source, f"--data.{name}"
        length = duration(
            self.given[name], source.clock, source.columns.time_column, self.spacing, flag
        )
        if length > MAX_READINGS * self.spacing:
            raise UsageError(
                f"{flag} {self.given[name]} spans {length / self.spacing:,.0f} readings, and the "
                f"most is {MAX_READINGS:,}. Shorten it, or average the table over longer times."
            )
        return length


def _usual_scaling(readings: Readings, schema: Schema, timing: Timing) -> str:
    """By window if the level moves: between series if there are many, else between quarters of one.

    It must move more if other causes are at hand, which are inputs and where each series started.
    """
    if schema.object_column or schema.label_column:
        return "global"
    training, count = readings.parts == TRAIN, len(schema.targets)
    if readings.counts(slice(count))[training].mean() < _DENSE * count:
        return "global"
    values, series = pd.DataFrame(readings.values[training, :count]), readings.series[training]
    elapsed = readings.times[training] - readings.times[readings.starts[series]]
    chunks = elapsed // (np.inf if timing.many else timing.span / 4)
    between = values.groupby([series, chunks]).transform("mean").var() / values.var()
    return (
        "window" if between.median() > (0.5 if timing.many or schema.inputs else 0.1) else "global"
    )


def _scales(readings: Readings, columns: Columns, width: float) -> dict[str, Any]:
    """The fields of a `Schema` that follow from the values in training, for bins of that width."""
    training = np.repeat(readings.parts == TRAIN, readings.widths)
    # Each row with the same object's row in the next snapshot.
    goes_on = np.append((np.diff(readings.series) == 0) & (readings.parts[1:] == TRAIN), False)
    snapshots = np.repeat(np.arange(len(goes_on)), readings.widths)
    rows = np.flatnonzero(goes_on[snapshots] & training)
    later, gaps = rows + readings.widths[snapshots[rows]], np.diff(readings.times)[snapshots[rows]]

    means, scales, paces, constant = [], [], [], []
    for n, name in enumerate(columns.variables):
        column = readings.values[:, n]
        if not len(known := column[training & np.isfinite(column)]):
            raise UsageError(f"{name} has no reading to train on. Leave it out of --data.targets.")
        varies = np.ptp(known) > 0
        means.append(float(known.mean() if varies else known[0]))
        scales.append(float(known.std()) if varies else 0.0)
        if name in columns.inputs:
            column = held(readings, column[:, None])[:, 0]
            constant += [] if (abs(column[later] - column[rows]) > 0).any() else [name]
        else:
            moves = abs(column[later] - column[rows]) / (scales[-1] or 1) * width / gaps
            paces.append(float(np.nanmean(moves)) if np.isfinite(moves).any() else 1.0)
    counts, targets = readings.counts(slice(len(columns.targets))), len(columns.targets)
    read = (readings.parts == TRAIN) & (counts > 0)
    complete = bool(np.mean((counts == targets * readings.widths)[read]) > 0.9)
    seen = np.isfinite(readings.values[:, :targets])[training].sum(0)
    weights = ((seen.max() / seen) ** _RARITY).tolist()
    found = {"means": means, "scales": scales, "paces": paces, "constant_inputs": constant}
    return found | {"complete": complete, "weights": weights, "readings": int(seen.sum())}
