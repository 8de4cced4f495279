"""Reading a table, or a folder of parts, into readings."""

from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from odeformer.errors import UsageError
from odeformer.files.dates import Dates
from odeformer.files.frames import read_frame
from odeformer.files.naming import part_files
from odeformer.files.numbers import Numbers
from odeformer.files.report import Report
from odeformer.files.rows import TableOptions
from odeformer.tasks.series.clock import find_clock, moment, read_times
from odeformer.tasks.series.columns import USUAL_NAMES, find_columns, known_columns
from odeformer.tasks.series.readings import PARTS, TEST, TRAIN, VAL, Readings, joined, read_readings
from odeformer.tasks.series.schema import Clock, Columns, Schema

TABLES = "a table, or a folder with tables named train, valid and test"


@dataclass
class Source:
    """The readings, in the parts that the files and the flags give them."""

    readings: Readings
    columns: Columns
    clock: Clock

    def described(self) -> dict[str, Any]:
        """Those fields of a `Schema`."""
        return asdict(self.columns) | asdict(self.clock)


def read_source(
    path: Path, options: TableOptions, given: dict[str, Any], known: Schema | None, report: Report
) -> Source:
    """`given` has the settings of `Series`. A `known` schema says how to read the columns."""
    files = part_files(path, report, shards=False) if path.is_dir() else {"train": [path]}
    if "train" not in files and not (files and known):
        raise UsageError(f"{path} has no train file. --data.path must be {TABLES}.")
    columns, clock = (known and _part_of(known, kind) for kind in (Columns, Clock))
    if known and given["scaling"] not in (None, known.scaling):
        raise UsageError(f"The model's scaling is {known.scaling}. Leave --data.scaling out.")
    parts: list[Readings] = []
    calendar, decimal = None, None
    for part in sorted(files, key=PARTS.index):
        frame = read_frame(files[part][0], options, report, USUAL_NAMES)
        numbers = Numbers(frame, given["decimal"], decimal)
        if known and columns and not parts:
            columns = known_columns(frame, columns, given)
        columns = columns or find_columns(numbers, given, report)
        time_column = frame.require(columns.time_column, "--data.time_column")
        clock = clock or find_clock(frame, time_column, given["date_format"])
        times, dates = read_times(numbers, time_column, clock, given["date_format"])
        readings, places = read_readings(numbers, columns, times)
        if columns.label_column and readings.labels is None:
            frame.require(columns.label_column, "--data.label_column")
        if not given["targets"] and (unused := places.unused.sum()):
            report.leave_out(int(unused), f"row(s) of {frame.source} with no variable of training.")
        readings.parts[:] = PARTS.index(part)
        calendar = calendar or (dates and dates.at(np.unique(times, return_index=True)[1]))
        decimal = "," if numbers.decimal == "," else decimal
        parts.append(readings)
        del frame, numbers, times, readings, places
    assert columns is not None and clock is not None
    source = Source(joined(parts), columns, clock)
    _cut(source, given, calendar, bool(known))
    return source


def _cut(source: Source, given: dict[str, Any], dates: Dates | None, may_be_empty: bool) -> None:
    readings, earlier = source.readings, -float("inf")
    training = readings.parts == TRAIN
    for name, part in ("valid_from", VAL), ("test_from", TEST):
        if given[name] is None:
            continue
        start = moment(given[name], source.clock, dates, f"--data.{name}")
        later = training & (readings.times >= start - 1e-14 * abs(start))
        if start <= earlier:
            raise UsageError("--data.test_from must be later than --data.valid_from.")
        if not later.any() and not may_be_empty:
            raise UsageError(f"--data.{name} {given[name]} is after the table's last reading.")
        readings.parts[later], earlier = part, start


def _part_of(schema: Schema, kind: Any) -> Any:
    return kind(**{declared.name: getattr(schema, declared.name) for declared in fields(kind)})
