"""Which readings are held out, which windows a part has, and how a run knows them again."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from odeformer.files.labels import class_key
from odeformer.tasks.common.splitting import by_content, marks_of
from odeformer.tasks.series.readings import TRAIN, VAL, Readings
from odeformer.tasks.series.schema import Columns
from odeformer.tasks.series.windows import Windows

_SAME_BY_CHANCE = 8  # snapshots: fewer that were trained on do not show a series to be the same
LEFT_OUT = -1  # the part of a snapshot that is neither trained on nor scored


class Spans(NamedTuple):
    """Windows, by the snapshot of each one's origin and the one after its last."""

    origins: np.ndarray
    ends: np.ndarray

    def at(self, chosen: np.ndarray | list[int] | slice) -> "Spans":
        return Spans(self.origins[chosen], self.ends[chosen])

    def thinned(self, most: int) -> "Spans":
        """A fixed random choice, since a stride could fall in step with a season."""
        count = len(self.origins)
        return self.at(np.sort(np.random.default_rng(0).permutation(count)[:most]))


def hold_out(readings: Readings, many: bool, horizon: float, classes: list[str] | None) -> None:
    """Unless there is a validation part: a tenth of `many` series, or else the end of each."""
    if (readings.parts == VAL).any():
        return
    if many:
        own = np.unique(readings.series[readings.parts == TRAIN])
        marks = marks_of(readings.names[n] for n in own)
        held = own[by_content(marks, [class_key(classes[n]) if classes else None for n in own])]
        readings.parts[np.isin(readings.series, held) & (readings.parts == TRAIN)] = VAL
        return
    for start, stop in pairwise(readings.starts):
        own = np.arange(start, stop)[readings.parts[start:stop] == TRAIN]
        if len(own) > 2:  # a tenth, or if that is more a horizon, up to a third
            times = readings.times[own]
            span = times[-1] - times[0]
            cut = times[-1] - min(max(span / 10, horizon), span / 3)
            readings.parts[own[times > cut + 1e-9 * span]] = VAL


def leave_out_trained(
    readings: Readings, marks: np.ndarray, trained: np.ndarray, scoring: bool
) -> int:
    """Keep snapshots with the `trained` marks out of the held-out parts, and count those.

    For `scoring` data without a validation part, all that was not trained on becomes that.
    """
    known = np.isin(marks, trained)
    for series in np.unique(
        readings.series[known & (readings.parts != TRAIN)]
        if not scoring
        else readings.series[known]
    ):
        own = known[readings.starts[series] : readings.starts[series + 1]]
        places = np.flatnonzero(own)
        by_chance = len(places) < min(len(own), _SAME_BY_CHANCE) or 2 * len(places) < np.ptp(places)
        own &= not by_chance
    copies = known & (readings.parts != TRAIN)
    if scoring and not (readings.parts == VAL).any():
        readings.parts[~known & (readings.parts == TRAIN)] = VAL
    readings.parts[copies] = LEFT_OUT
    return int(copies.sum())


def whole_series(readings: Readings, part: int) -> Spans:
    """Each series with a label that ends in the part, as one history."""
    lasts = readings.starts[1:] - 1
    lasts = lasts[(readings.parts[lasts] == part) & np.array(readings.labels).astype(bool)]
    return Spans(lasts, lasts + 1)


def training_spans(windows: Windows, lead: int | None = None) -> tuple[Spans, np.ndarray]:
    """With their weights, which favour whole ones. With a `lead`, only so many snapshots follow."""
    spans = all_spans(windows, TRAIN)
    if lead is None:
        return spans, np.minimum(*shares(windows, spans, TRAIN)).clip(max=1) ** 2
    spans = Spans(spans.origins, np.minimum(spans.ends, spans.origins + 1 + lead))
    return spans, windows.is_complete[spans.origins].astype(float)


def all_spans(windows: Windows, part: int) -> Spans:
    """Each origin with a reading, and the part's readings that follow it within the horizon."""
    readings, inside = windows.readings, windows.readings.parts == part
    origins = np.flatnonzero(windows.has_target[:-1] & inside[1:] & (np.diff(readings.series) == 0))
    outside = np.append(np.flatnonzero(~inside), len(inside))
    limits = outside[np.searchsorted(outside, origins, "right")]
    ends = np.minimum(readings.after(origins, windows.schema.horizon + windows.slack), limits)
    read = np.concatenate([[0], windows.has_target.cumsum()])
    return Spans(origins, ends).at(read[ends] > read[origins + 1])


def shares(windows: Windows, spans: Spans, part: int) -> tuple[np.ndarray, np.ndarray]:
    """How much of a whole history, and of a whole horizon in the part, each window has room for."""
    readings, schema = windows.readings, windows.schema
    series, now = readings.series[spans.origins], readings.times[spans.origins]
    last = np.full(len(readings.names), -np.inf)
    np.maximum.at(
        last, readings.series[readings.parts == part], readings.times[readings.parts == part]
    )
    behind = now - readings.times[readings.starts[series]] + schema.spacing + windows.slack
    return behind / schema.history, (last[series] - now + windows.slack) / schema.horizon


def scored_spans(windows: Windows, part: int) -> Spans:
    """Those with a whole history and a whole horizon. A series that has none gives its best."""
    spans = all_spans(windows, part)
    wholeness = np.minimum(*shares(windows, spans, part))
    series = windows.readings.series[spans.origins]
    best = np.zeros(len(windows.readings.names))
    np.maximum.at(best, series, wholeness)
    return spans.at(wholeness >= np.minimum(best[series], 1))


def snapshot_marks(readings: Readings, columns: Columns) -> np.ndarray:
    """64 bits for each snapshot, from its series' name, its time and its readings.

    Stored runs depend on them.
    """
    sums = np.zeros(len(readings.values), np.uint64)
    for salt, column in zip(marks_of(columns.variables), readings.values.T, strict=True):
        seen = np.flatnonzero(np.isfinite(column))
        sums[seen] += _mixed((column[seen] + 0.0).view(np.uint64) ^ salt)
    marks = np.add.reduceat(sums, readings.rows[:-1]) + marks_of(readings.names)[readings.series]
    return _mixed(marks ^ _mixed((readings.times + 0.0).view(np.uint64)))


def _mixed(bits: np.ndarray) -> np.ndarray:
    """The last step of SplitMix64."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return bits ^ bits >> np.uint64(31)
