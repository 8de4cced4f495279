"""Measurements in arrays: sorted by series, then by time, then by object."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from odeformer.errors import UsageError
from odeformer.files.frames import Frame
from odeformer.files.labels import MISSING, class_key
from odeformer.files.numbers import Numbers
from odeformer.files.rows import is_number, key
from odeformer.tasks.series.columns import SYMBOL, long_columns
from odeformer.tasks.series.schema import Columns

MAX_OBJECTS = 500  # in a series
_MAX_CELLS = 300_000_000  # of 8 bytes each
PARTS = ("train", "val", "test")
TRAIN, VAL, TEST = range(3)


@dataclass
class Readings:
    """A snapshot is one time of one series. It has a row of `values` for each of its objects.

    Attributes:
        names: Of each series.
        objects: The names of each one's objects. Without any, it has one with an empty name.
        series: Of each snapshot.
        times: Of each snapshot.
        parts: Of each snapshot: TRAIN, VAL or TEST.
        values: (rows, variables), with NaN for a missing reading.
        labels: Of each series, if the table has any.
    """

    names: list[str]
    objects: list[tuple[str, ...]]
    series: np.ndarray
    times: np.ndarray
    parts: np.ndarray
    values: np.ndarray
    labels: list[str] | None = None

    @cached_property
    def starts(self) -> np.ndarray:
        """The first snapshot of each series, and then their count."""
        return np.searchsorted(self.series, np.arange(len(self.names) + 1))

    @cached_property
    def widths(self) -> np.ndarray:
        """The objects of each snapshot."""
        return np.array([len(own) for own in self.objects])[self.series]

    @cached_property
    def rows(self) -> np.ndarray:
        """The first row of each snapshot, and then their count."""
        return np.concatenate([[0], self.widths.cumsum()])

    def counts(self, variables: slice) -> np.ndarray:
        """How many readings of those variables each snapshot has."""
        return np.add.reduceat(np.isfinite(self.values[:, variables]).sum(1), self.rows[:-1])

    def after(self, snapshots: np.ndarray, offset: float | np.ndarray) -> np.ndarray:
        """For each snapshot, the first of its series that is later than its time plus `offset`."""
        wanted, series = self.times[snapshots] + offset, self.series[snapshots]
        low, high = self.starts[series], self.starts[series + 1]
        while (open_ := low < high).any():  # a binary search within each one's own series
            middle = (low + high) // 2
            early = open_ & (self.times[middle.clip(max=len(self.times) - 1)] <= wanted)
            low, high = np.where(early, middle + 1, low), np.where(early | ~open_, high, middle)
        return low


class Places(NamedTuple):
    """Where each row of a table went."""

    snapshots: np.ndarray
    objects: np.ndarray
    variables: np.ndarray | None  # in a long table; -1 for one that is not used

    @property
    def unused(self) -> np.ndarray:
        """Which rows are of no variable of the model's."""
        return np.zeros(len(self.snapshots), bool) if self.variables is None else self.variables < 0


def read_readings(numbers: Numbers, columns: Columns, times: np.ndarray) -> tuple[Readings, Places]:
    """The order of the table's rows makes no difference."""
    frame = numbers.frame
    series, names = _sorted_codes(frame, columns.series_column, "--data.series_column")
    order = np.lexsort((times, series))
    is_new = np.ones(len(order), bool)
    is_new[1:] = (np.diff(series[order]) != 0) | (np.diff(times[order]) != 0)
    snapshots = np.empty(len(order), np.int32)
    snapshots[order] = is_new.cumsum() - 1
    firsts = order[is_new]
    del order
    places, objects = _objects(frame, columns, series, len(names))
    parts = np.zeros(len(firsts), np.int8)
    readings = Readings(names, objects, series[firsts], times[firsts], parts, np.empty(0))

    if (cells := int(readings.rows[-1]) * len(columns.variables)) > _MAX_CELLS:
        raise UsageError(
            f"With a cell for each time, object and variable, {frame.source} has {cells:,}, and "
            f"the most is {_MAX_CELLS:,}. Round its times, or pick fewer --data.targets."
        )
    readings.values = np.full((readings.rows[-1], len(columns.variables)), np.nan)
    variables = _fill(numbers, columns, readings.values, readings.rows[snapshots] + places)
    if columns.label_column and (column := frame.find(columns.label_column)):
        readings.labels = _labels(frame, column, series, names)
    return readings, Places(snapshots, places, variables)


def _sorted_codes(frame: Frame, column: str | None, flag: str) -> tuple[np.ndarray, list[str]]:
    """Each row's number among the column's sorted texts."""
    if column is None:
        return np.zeros(len(frame.lines), np.int32), [""]
    codes, texts = frame.distinct(frame.require(column, flag))
    if (blank := (texts == "").to_numpy()[codes]).any():
        raise UsageError(f"{column} is blank in {frame.place(blank.argmax())}. Fill it in.")
    order = np.argsort(texts.to_numpy())
    return order.argsort().astype(np.int32)[codes], texts.to_numpy()[order].tolist()


def _objects(
    frame: Frame, columns: Columns, series: np.ndarray, count: int
) -> tuple[np.ndarray, list[tuple[str, ...]]]:
    """Each row's place among its series' objects, and their names."""
    codes, names = _sorted_codes(frame, columns.object_column, "--data.object_column")
    if columns.object_column is None:
        return codes, [("",)] * count
    pairs, places = np.unique(series.astype(np.int64) * len(names) + codes, return_inverse=True)
    starts = np.searchsorted(pairs // len(names), np.arange(count + 1))
    if (most := int(np.diff(starts).max())) > MAX_OBJECTS:
        raise UsageError(
            f"A series of {frame.source} has {most:,} objects, and the most is {MAX_OBJECTS}, "
            "since each acts on every other. If they do not, give that column as "
            "--data.series_column."
        )
    own = np.split(np.array(names, object)[pairs % len(names)], starts[1:-1])
    return places - starts[series], [tuple(one) for one in own]


def _fill(
    numbers: Numbers, columns: Columns, values: np.ndarray, rows: np.ndarray
) -> np.ndarray | None:
    """Put the readings into `values`. For a long table, it gives each row's variable."""
    frame, variables, in_rows = numbers.frame, None, set()
    if long := long_columns(frame):
        codes, texts = frame.distinct(long[0])
        spelled = set(texts)  # beside T, t is another variable
        places = {
            key(name): n
            for n, name in enumerate(columns.variables)
            if len(name) > SYMBOL or name not in spelled
        }
        places |= {name: n for n, name in enumerate(columns.variables)}
        found = np.array([places.get(text, places.get(key(text), -1)) for text in texts], np.int16)
        variables, in_rows = found[codes], set(found.tolist())
        read = np.where(variables < 0, np.nan, numbers.read(long[1], variables >= 0))
        _put(frame, columns, values, rows, variables, read)
    for n, name in enumerate(columns.variables):
        if n not in in_rows and (not long or frame.find(name)):
            flag = "--data.inputs" if name in columns.inputs else "--data.targets"
            read = numbers.read(frame.require(name, flag))
            _put(frame, columns, values, rows, np.broadcast_to(n, rows.shape), read)
    return variables


def _put(
    frame: Frame,
    columns: Columns,
    values: np.ndarray,
    rows: np.ndarray,
    variables: np.ndarray,
    read: np.ndarray,
) -> None:
    cells, given = rows * values.shape[1] + variables, ~np.isnan(read)
    values.flat[cells[given]] = read[given]
    if not (differ := given & (values.flat[cells] != read)).any():
        return
    one = differ.argmax()
    other = ((cells == cells[one]) & given & ~differ).argmax()
    raise UsageError(
        f"{columns.variables[variables[one]]} has two readings at one time: {read[one]:.15g} in "
        f"{frame.place(one)}, and {read[other]:.15g} in {frame.unit} {frame.lines[other]}. Remove "
        "one. If they are of different series or objects, train with --data.series_column or "
        f"--data.object_column. {columns.time_column} must hold the whole time, with the time of "
        "day, and with its zone if daylight saving repeats an hour."
    )


def _labels(frame: Frame, column: str, series: np.ndarray, names: list[str]) -> list[str]:
    """One row of a series is enough to give it. Among numbers, NA is a blank."""
    codes, texts = frame.distinct(column)
    blank = texts.map(key).isin(MISSING)
    if texts[~blank].map(is_number).mean() > 0.5:
        texts = texts.mask(blank, "")
    given = np.flatnonzero((texts != "").to_numpy()[codes])
    own, meaning = np.full(len(names), -1), pd.factorize(texts.map(class_key))[0]
    own[series[given]] = codes[given]
    if (differ := meaning[own[series[given]]] != meaning[codes[given]]).any():
        row = given[differ.argmax()]
        raise UsageError(
            f"The series {names[series[row]]!r} has two labels: {texts[own[series[row]]]!r}, and "
            f"{texts[codes[row]]!r} in {frame.place(row)}. Give it one."
        )
    return [texts[code] if code >= 0 else "" for code in own.tolist()]


def joined(parts: list[Readings]) -> Readings:
    """A series goes on in a later part if it starts there after it has ended. Else it is another.

    It empties the list as it goes, so that few readings are ever held twice.
    """
    if len(parts) == 1:
        return parts.pop()
    names: list[tuple[str, tuple[str, ...]]] = []  # with the objects
    latest: dict[object, tuple[int, float]] = {}  # by those, the series and its last time
    labels: dict[int, str] = {}
    numbers = []
    for part in parts:
        own = []
        for n, name in enumerate(zip(part.names, part.objects, strict=True)):
            series, end = latest.get(name, (0, np.inf))
            if part.times[part.starts[n]] <= end:
                series = len(names)
                names.append(name)
            latest[name] = series, part.times[part.starts[n + 1] - 1]
            labels[series] = (part.labels and part.labels[n]) or labels.get(series, "")
            own.append(series)
        numbers.append(np.array(own)[part.series])
    order = np.argsort(np.concatenate(numbers), kind="stable")
    whole = Readings(
        [name for name, _ in names],
        [objects for _, objects in names],
        np.concatenate(numbers)[order],
        np.concatenate([part.times for part in parts])[order],
        np.concatenate([part.parts for part in parts])[order],
        np.empty((sum(len(part.values) for part in parts), parts[0].values.shape[1])),
        list(labels.values()) if parts[0].labels else None,
    )
    for snapshots in np.split(order.argsort(), np.cumsum([len(own) for own in numbers])[:-1]):
        part = parts.pop(0)
        shifts = np.repeat(whole.rows[snapshots] - part.rows[:-1], part.widths)
        whole.values[np.arange(len(shifts)) + shifts] = part.values
    return whole
