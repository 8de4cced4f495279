"""The dates in a frame's column. One format serves the whole column."""

import re
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from odeformer.errors import UsageError
from odeformer.files.frames import Frame

_YEAR_LAST = re.compile(r"\d{1,2}([./-])\d{1,2}\1(\d{2}|\d{4})(?!\d)")
_YEAR_FIRST = re.compile(r"\d{4}([-/.]\d|[- ]?[qQ][1-4])")
_NAMED_MONTH = re.compile(
    r"(?=.*\d\d).*(?<![a-z])(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)", re.I
)
_MONTH_AND_YEAR = re.compile(r"\d{1,2}[./-]\d{4}$")
_COMPACT = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])([0-2]\d|3[01])$")
_ZONED = r"\d:\d\d(?::\d\d(?:\.\d+)?)?\s*(?:Z|UTC|[-+]\d\d(?::?\d\d)?)$"


@dataclass
class Dates:
    """A column of them.

    Attributes:
        moments: Of each row, in the table's zone if it has one; NaT for a blank.
        form: The format of its texts, if they are texts and one is known.
        local: What its clocks showed, without a zone.
    """

    moments: pd.DatetimeIndex
    form: str | None
    local: pd.DatetimeIndex

    def at(self, rows: np.ndarray) -> "Dates":
        return Dates(self.moments[rows], self.form, self.local[rows])


def holds_dates(frame: Frame, column: str) -> bool:
    cells = frame.table[column]
    if pd.api.types.is_datetime64_any_dtype(cells) or isinstance(cells.dtype, pd.PeriodDtype):
        return True
    if pd.api.types.is_float_dtype(cells):
        return False
    texts = [text for text in frame.distinct(column)[1][:100] if text]
    if texts and all(map(_COMPACT.match, texts)):  # as in 20240131
        return bool(re.search("date|day", column, re.I))
    patterns = _YEAR_LAST, _YEAR_FIRST, _NAMED_MONTH, _MONTH_AND_YEAR
    dated = [text for text in texts if any(pattern.match(text) for pattern in patterns)]
    return len(dated) > len(texts) / 2 and not all(re.fullmatch(r"\d+\.\d+", one) for one in dated)


def read_dates(frame: Frame, column: str, given: str | None, usual: str | None = None) -> Dates:
    """In the format that is `given`, or else the one that fits. `usual` decides between two."""
    cells = frame.table[column]
    if isinstance(cells.dtype, pd.PeriodDtype):
        cells = cells.dt.to_timestamp()
    if pd.api.types.is_datetime64_any_dtype(cells):
        moments = pd.DatetimeIndex(cells)
        return Dates(moments, None, moments.tz_localize(None))
    codes, texts = frame.distinct(column)
    filled, zoned = (texts != "").to_numpy(), texts.str.contains(_ZONED).to_numpy()
    if zoned.any() and (odd := filled & ~zoned).any():
        raise _refusal(frame, column, odd[codes], "has no time zone, though others have one")
    forms = [given] if given else _forms(texts[filled].iloc[0])
    read = {form: _parsed(texts, form, zoned.any()) for form in forms}
    fitting = [form for form in forms if read[form][filled].notna().all()]
    if not fitting:
        best = max(forms, key=lambda form: read[form].notna().sum())
        wrong = (read[best].isna() & filled)[codes]
        raise _refusal(frame, column, wrong, "is no date like the others")
    form = usual if usual in fitting else fitting[0]
    rivals = [one for one in fitting if "%d" in one and not read[one].equals(read[form])]
    if rivals and usual not in fitting:
        raise UsageError(
            f"In {column} of {frame.source}, either the day or the month may come first. Give "
            f"--data.date_format '{form}' or '{rivals[0]}'."
        )
    moments = local = read[form]
    if zoned.any():  # offsets change with daylight saving, and the latest stands for the zone
        offsets = pd.to_timedelta([_offset(text) for text in texts])
        local = moments.tz_localize(None) + offsets
        moments = moments.tz_convert(pd.Timestamp(texts[int(moments.argmax())]).tz)
    return Dates(moments[codes], form if "%" in form else None, local[codes])


def _forms(text: str) -> list[str]:
    """Those that a column which starts with this text may have."""
    if _COMPACT.match(text):
        return ["%Y%m%d"]
    if _MONTH_AND_YEAR.match(text):
        return [f"%m{text[-5]}%Y"]
    if not (found := _YEAR_LAST.match(text)):
        short = re.fullmatch(r"[a-zA-Z]{3}([- ])\d\d", text)  # as a spreadsheet shows a month
        return [f"%b{short[1]}%y"] if short else [*filter(None, [_guess(text)]), "ISO8601", "mixed"]
    mark, year = found[1], "%Y" if len(found[2]) == 4 else "%y"
    clock = (_guess("2000-01-13" + text[found.end() :]) or "").removeprefix("%Y-%m-%d")
    return [f"%d{mark}%m{mark}{year}{clock}", f"%m{mark}%d{mark}{year}{clock}"]


def _guess(text: str) -> str | None:
    if half := re.search(
        r"\d{1,2}:\d\d(:\d\d)?(\s*)[ap]m$", text, re.I
    ):  # which pandas misses at 12
        day = _guess(text[: half.start()] + "13:14") or ""
        return day.replace("%H:%M", f"%I:%M{':%S' * bool(half[1])}{half[2]}%p")
    with warnings.catch_warnings(action="ignore"):
        return guess_datetime_format(text)


def _parsed(texts: pd.Series, form: str, zoned: bool) -> pd.DatetimeIndex:
    try:
        return pd.DatetimeIndex(pd.to_datetime(texts, format=form, errors="coerce", utc=zoned))
    except (ValueError, re.error) as error:
        raise UsageError(
            f"Dates cannot be read as {form}: {error} Check --data.date_format."
        ) from None


def _offset(text: str) -> Any:
    found = re.search(r"([-+])(\d\d):?(\d\d)?$", text)
    minutes = 60 * int(found[2]) + int(found[3] or 0) if found else 0
    return pd.Timedelta(minutes=-minutes if found and found[1] == "-" else minutes)


def _refusal(frame: Frame, column: str, wrong: np.ndarray, fault: str) -> UsageError:
    row = int(wrong.argmax())
    return UsageError(
        f"{column} is {str(frame.table[column][row])!r} in {frame.place(row)}, which {fault}. "
        "Write all in one way, or give that with --data.date_format."
    )
