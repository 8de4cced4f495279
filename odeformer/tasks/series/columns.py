"""Finding the columns of a table of measurements, which is wide or long."""

from collections.abc import Sequence
from typing import Any

from odeformer.errors import UsageError
from odeformer.files.dates import holds_dates
from odeformer.files.frames import Frame
from odeformer.files.numbers import Numbers
from odeformer.files.report import Report, listed
from odeformer.files.rows import key
from odeformer.tasks.series.schema import Columns

MAX_VARIABLES = 1000
_UNITS = ("second", "minute", "hour", "day", "week", "month", "quarter", "year", "period", "step")
TIME_NAMES: tuple[str, ...] = ("time", "timestamp", "datetime", "date", "ds", "t", *_UNITS)
TIME_NAMES += tuple(f"{unit}s" for unit in _UNITS[:-2])
_SERIES_NAMES = ("id", "series", "unique_id")
USUAL_NAMES = (*TIME_NAMES, *_SERIES_NAMES, "variable", "value")
_COUNTERS = ("index", "idx", "#", "row", "unnamed: 0", "__index_level_0__")


def long_columns(frame: Frame) -> tuple[str, str] | None:
    """Those of the variables' names and values, if the table is long."""
    variable, value = frame.find("variable"), frame.find("value")
    return (variable, value) if variable and value else None


def find_columns(numbers: Numbers, given: dict[str, Any], report: Report) -> Columns:
    """`given` has the user's choice, or None, for each field of `Columns`."""
    frame = numbers.frame
    roles = {
        name: None if given[name] is None else frame.require(given[name], f"--data.{name}")
        for name in ("time_column", "series_column", "object_column", "label_column")
    }
    listed_names = {key(name) for name in (*(given["inputs"] or ()), *(given["targets"] or ()))}
    free = [
        name for name in frame.table if name not in roles.values() and key(name) not in listed_names
    ]
    roles["time_column"] = roles["time_column"] or _time_column(frame, free)
    if roles["series_column"] is None:
        roles["series_column"] = next(iter(_named(free, _SERIES_NAMES)), None)
    taken = [name for name in roles.values() if name]
    if len(set(taken)) < len(taken):
        raise UsageError(f"One column has two roles among {listed(taken)}. Check the --data flags.")

    others = [name for name in frame.table if name not in taken]
    if long := long_columns(frame):
        usual = sorted(filter(None, frame.distinct(long[0])[1]))
        known = [*usual, *[name for name in others if name not in long]]
    else:
        known, usual = others, [name for name in others if key(name) not in _COUNTERS]
    inputs = _variables(frame, known, given["inputs"] or (), "--data.inputs")
    if given["targets"]:
        targets = _variables(frame, known, given["targets"], "--data.targets")
    else:
        targets = [name for name in usual if name not in inputs]
        _check_count(frame, len(targets))
        if not long and (texts := [name for name in targets if not numbers.fills(name)]):
            report.note(f"Left out the column(s) {listed(texts)} of {frame.source}: no numbers.")
            targets = [name for name in targets if name not in texts]
    _check_count(frame, len(targets) + len(inputs))
    if both := set(targets) & set(inputs):
        raise UsageError(f"{min(both)} is in both --data.targets and --data.inputs. Choose one.")
    if not targets:
        raise UsageError(f"{frame.source} has no column of numbers that is left to be a target.")
    return Columns(**roles, targets=targets, inputs=inputs)  # type: ignore[arg-type]


def _time_column(frame: Frame, free: list[str]) -> str:
    """Beside a column of dates, one called hour or month is only a part of them."""
    named = _named(free, TIME_NAMES)
    dated = [name for name in free if holds_dates(frame, name)]
    found = [name for name in dated if name in named] or dated
    if not found:
        found = _named(named, ("time", "t", "timestamp")) or named
    if not found:  # such as "Time (s)" or "time_ms"
        found = [
            name
            for name in free
            if key(name).replace("_", " ").split("(")[0].split()[:1] in (["time"], ["t"])
        ]
    if len(found) != 1:
        doubt = f"any of {listed(found)}" if found else f"none of {listed(free, 30)}"
        raise UsageError(
            f"In {frame.source}, {doubt} looks like the column of times. Name it with "
            "--data.time_column. A date and a time of day belong in one column."
        )
    return found[0]


def _named(columns: list[str], names: Sequence[str]) -> list[str]:
    return [column for name in names for column in columns if key(column) == name]


def _variables(frame: Frame, known: list[str], names: Sequence[str], flag: str) -> list[str]:
    spelled = {key(name): name for name in known} | {name: name for name in known}
    for name in names:
        if name not in spelled and key(name) not in spelled:
            raise UsageError(
                f"{frame.source} has no variable {name!r}. It has: {listed(known, 30)}. Check "
                f"{flag}."
            )
    return list(dict.fromkeys(spelled.get(name) or spelled[key(name)] for name in names))


def _check_count(frame: Frame, count: int) -> None:
    if count > MAX_VARIABLES:
        raise UsageError(
            f"{frame.source} has {count:,} variables, and the most is {MAX_VARIABLES:,}. Pick some "
            "with --data.targets, or make each a series of its own under an id."
        )
