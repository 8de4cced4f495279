"""Finding the columns of a table of measurements, which is wide or long."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from odeformer.errors import UsageError
from odeformer.files.dates import holds_dates
from odeformer.files.frames import Frame
from odeformer.files.numbers import Numbers
from odeformer.files.report import Report, listed
from odeformer.files.rows import key
from odeformer.tasks.series.schema import Columns

_Known = TypeVar("_Known", bound=Columns)

MAX_VARIABLES = 1000
_UNITS = ("second", "minute", "hour", "day", "week", "month", "quarter", "year", "period", "step")
TIME_NAMES: tuple[str, ...] = ("time", "timestamp", "datetime", "date", "ds", "t", *_UNITS)
TIME_NAMES += tuple(f"{unit}s" for unit in _UNITS[:-2])
_SERIES_NAMES = ("id", "series", "unique_id")
USUAL_NAMES = (*TIME_NAMES, *_SERIES_NAMES, "variable", "value")
_INDEXES = ("unnamed: 0", "__index_level_0__")  # as pandas writes its own
_COUNTERS = ("id", "index", "idx", "#", "row")
_AN_ID = re.compile(r".+([ _.-](?i:id)|[a-z]I[dD])")  # as in patient_id and RecordID
SYMBOL = 2  # letters, up to which the case of a name matters, as for t and T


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
        roles["series_column"] = _series_column(frame, free)
    if roles["series_column"] is None:
        _check_one_series(frame, free, report if given["targets"] else None)
    taken = [name for name in roles.values() if name]
    if len(set(taken)) < len(taken):
        raise UsageError(f"One column has two roles among {listed(taken)}. Check the --data flags.")

    others = [name for name in frame.table if name not in taken]
    if long := long_columns(frame):
        usual = sorted(filter(None, frame.distinct(long[0])[1]))
        known = [*usual, *[name for name in others if name not in long]]
    else:
        known, usual = others, [name for name in others if not _counts_rows(frame, name)]
    inputs = _variables(frame, known, given["inputs"] or (), "--data.inputs")
    if given["targets"]:
        targets = _variables(frame, known, given["targets"], "--data.targets")
    else:
        targets = [name for name in usual if name not in inputs]
        _check_count(frame, len(targets))
        if long:
            _refuse_twins(frame, long[0], usual)
        elif texts := [name for name in targets if not numbers.fills(name)]:
            text = next(filter(None, map(numbers.some_text, texts)), None)
            found = f"not numbers, but texts such as {listed([text])}" if text else "no numbers"
            report.note(f"Left out the column(s) {listed(texts)} of {frame.source}: {found}.")
            targets = [name for name in targets if name not in texts]
    _check_count(frame, len(targets) + len(inputs))
    if both := set(targets) & set(inputs):
        raise UsageError(f"{min(both)} is in both --data.targets and --data.inputs. Choose one.")
    if not targets:
        raise UsageError(f"{frame.source} has no column of numbers that is left to be a target.")
    return Columns(**roles, targets=targets, inputs=inputs)  # type: ignore[arg-type]


def known_columns(frame: Frame, known: _Known, given: dict[str, Any]) -> _Known:
    """A model's, in another table. `given` may rename the column of a role, and no variable."""
    for name in ("targets", "inputs"):
        own = getattr(known, name)
        if given.get(name) and set(map(key, given[name])) != set(map(key, own)):
            raise UsageError(
                f"The model has the {name} [{listed(own, 30)}]. Leave --data.{name} out, or train "
                "a new model."
            )
    if given.get("object_column") and not known.object_column:
        raise UsageError("The model has no objects. Leave --data.object_column out.")
    roles = ["time_column", "series_column", "object_column"]
    roles += ["label_column"] * bool(known.label_column)
    renamed: Any = {
        name: frame.require(given[name], f"--data.{name}") for name in roles if given.get(name)
    }
    known = replace(known, **renamed)
    needed = [known.time_column, known.series_column, known.object_column]
    needed += [] if long_columns(frame) else known.variables
    if lacking := [name for name in needed if name and not frame.find(name)]:
        raise UsageError(
            f"{frame.source} lacks the column(s) {listed(lacking)}, which the model trained with. "
            f"Its columns are: {listed(list(frame.table), 30)}."
        )
    if known.series_column:
        return known
    taken = {key(name) for name in (*needed, *known.variables, known.label_column) if name}
    free = [name for name in frame.table if key(name) not in taken]
    return replace(known, series_column=_series_column(frame, free))


def _series_column(frame: Frame, free: list[str]) -> str | None:
    """An id that is new in every row only numbers the rows."""
    named = _named(free, _SERIES_NAMES)
    return next((name for name in named if len(frame.distinct(name)[1]) < len(frame.lines)), None)


def _check_one_series(frame: Frame, free: list[str], report: Report | None) -> None:
    """At irregular times, several series would merge unnoticed. A `report` only notes that."""
    for name in filter(_AN_ID.fullmatch, free):
        if 1 < len(frame.distinct(name)[1]) < len(frame.lines):
            said = f"If {name} tells several series apart, give it as --data.series_column."
            if report is None:
                raise UsageError(f"{said} If {frame.source} is one, name its --data.targets.")
            report.note(f"Read {frame.source} as one series. {said}")


def _counts_rows(frame: Frame, column: str) -> bool:
    """A column called index may as well hold prices."""
    if key(column) not in _COUNTERS and not _AN_ID.fullmatch(column):
        return key(column) in _INDEXES
    return bool(frame.distinct(column)[1].str.isdecimal().all())


def _refuse_twins(frame: Frame, column: str, names: list[str]) -> None:
    """Two spellings of one variable would split its readings."""
    spelled: dict[str, str] = {}
    for name in (name for name in names if len(name) > SYMBOL):
        twin = spelled.setdefault(key(unicodedata.normalize("NFKC", name)).rstrip("."), name)
        if twin != name:
            codes, texts = frame.distinct(column)
            rows = min(((texts == one).to_numpy()[codes] for one in (twin, name)), key=np.sum)
            raise UsageError(
                f"{column} is both {twin!r} and {name!r}, as in {frame.place(rows.argmax())}. If "
                "those are one variable, spell it in one way. If they are two, rename one."
            )


def _time_column(frame: Frame, free: list[str]) -> str:
    """Beside dates, a column called hour is a part of them. Beside hours, T is a temperature."""
    named = [name for name in _named(free, TIME_NAMES) if name != "T"]
    dated = [name for name in free if holds_dates(frame, name)]
    plain = _named(named, ("time", "t", "timestamp"))
    with_unit = [name for name in free if re.match(r"(?i:time)[ _(\[]|t ?[(\[]", name)]
    found = (
        [name for name in dated if name in named]
        or [name for name in plain if _varies(frame, name)]
        or dated
        or plain
        or named + with_unit
        or [name for name in free if re.match(r"t\b|t_", key(name))]
    )
    if len(found) != 1:
        doubt = f"any of {listed(found)}" if found else f"none of {listed(free, 30)}"
        raise UsageError(
            f"In {frame.source}, {doubt} looks like the column of times. Name it with "
            "--data.time_column. A date and a time of day belong in one column."
        )
    return found[0]


def _varies(frame: Frame, column: str) -> bool:
    """Whether it holds several numbers, and so is no time of day."""
    texts = frame.distinct(column)[1]
    return len(texts) > 1 and not texts[:100].str.contains(":").any()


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
