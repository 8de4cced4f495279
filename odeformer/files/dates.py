"""The dates in a frame's column. One format serves the whole column."""

import re
import warnings
from dataclasses import dataclass
from datetime import timedelta, timezone

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from odeformer.errors import UsageError
from odeformer.files.frames import Frame

_YEAR_LAST = re.compile(r"\d{1,2}([./-])\d{1,2}\1(\d{2}|\d{4})(?!\d)")
_YEAR_FIRST = re.compile(r"\d{4}[-/.]\d")
_MONTHS = "january february march april may june july august september sept october november"
_NAMED_MONTH = re.compile(
    r"(?=.*\d\d).*(?<![a-z])({})(?![a-z])".format(
        "|".join(f"{name}|{name[:3]}" for name in (*_MONTHS.split(), "december"))
    ),
    re.I,
)
_SHORT_YEAR = re.compile(r"(\d\d?[- ])?[a-z]{3}([- ])\d\d$", re.I)  # as a spreadsheet shows it
_MONTH_AND_YEAR = re.compile(r"\d{1,2}[./-]\d{4}$")
_PERIOD = re.compile(r"(\d{4}[- ]?(q[1-4]|[mw]\d\d)|q[1-4][-/ ]?\d{4})$", re.I)
_PERIOD_CODES = {"q": "%q", "m": "%m", "w": "%V"}
# Dates that are numbers too, and the names of columns in which they are taken for dates.
_YEAR, _MONTH = r"(18|19|20)\d\d", r"(0[1-9]|1[0-2])"
_COMPACT = re.compile(rf"{_YEAR}{_MONTH}((0[1-9]|[12]\d|3[01])(([01]\d|2[0-3])([0-5]\d){{,2}})?)?$")
_DOTTED = re.compile(rf"({_MONTH}\.{_YEAR}|{_YEAR}\.({_MONTH}|1))$")
_OF_DATES = re.compile("dat[eu]|day|month|period|time|yyyy|^ds$", re.I)
_ZONED = r"\d:\d\d(?::\d\d(?:\.\d+)?)?\s*(?:Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)$"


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
    texts = [text for text in frame.distinct(column)[1] if text]
    if texts and (all(map(_COMPACT.match, texts)) or all(map(_DOTTED.match, texts))):
        return bool(_OF_DATES.search(column))  # as in 20240131 and 01.2024
    patterns = _YEAR_LAST, _YEAR_FIRST, _NAMED_MONTH, _MONTH_AND_YEAR, _PERIOD
    dated = [text for text in texts[:100] if any(pattern.match(text) for pattern in patterns)]
    are_numbers = all(re.fullmatch(r"\d+\.\d+(e[-+]?\d+)?", text, re.I) for text in dated)
    return len(dated) > len(texts[:100]) / 2 and not are_numbers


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
    if not filled.any():
        raise UsageError(f"{column} is blank in every row of {frame.source}.")
    forms = [given] if given else [*filter(None, [usual]), *_forms(texts[filled].iloc[0])]
    read = {form: parsed(texts, form, zoned.any()) for form in forms}
    fitting = [form for form in read if read[form][filled].notna().all()]
    if not fitting:
        best = max(read.values(), key=lambda moments: moments.notna().sum())
        fault = "is no date like the others" if best.notna().any() else "cannot be read as a date"
        raise _refusal(frame, column, (best.isna() & filled)[codes], fault)
    form = fitting[0]
    if form != usual and (rivals := [one for one in fitting if _rivals(one, form, read)]):
        raise UsageError(
            f"In {column} of {frame.source}, the order of day, month and year is in doubt. Give "
            f"--data.date_format {' or '.join(map(repr, [form, *rivals]))}."
        )
    moments = read[form]
    local = moments.tz_localize(None)
    if zoned.any():  # offsets change with daylight saving, and the latest stands for the zone
        offsets = [_offset(text) for text in texts]
        local += pd.to_timedelta(offsets)
        moments = moments.tz_convert(timezone(offsets[int(moments.argmax())]))
    return Dates(moments[codes], form if "%" in form else None, local[codes])


def _rivals(one: str, form: str, read: dict[str, pd.DatetimeIndex]) -> bool:
    """Nearly any 13/01/24 could start with its year, but would then be decades from the next."""
    if one.startswith("%y"):
        return bool(read[one].max() - read[one].min() < read[form].max() - read[form].min())
    return "%d" in one and not read[one].equals(read[form])


def _forms(text: str) -> list[str]:
    """Those that a column which starts with this text may have."""
    if _COMPACT.match(text):
        return ["%Y%m%d%H%M%S"[: len(text) - 2]]
    if _MONTH_AND_YEAR.match(text):
        return [f"%m{text[-5]}%Y"]
    if _DOTTED.match(text):
        return ["%Y.%m"]
    if _PERIOD.match(text):
        form = re.sub(r"\d{4}$|^\d{4}", "%G" if "w" in text.lower() else "%Y", text)
        return [re.sub(r"(\w)\d+", lambda unit: unit[1] + _PERIOD_CODES[unit[1].lower()], form)]
    if short := _SHORT_YEAR.match(text):
        return [f"%d{short[2]}" * bool(short[1]) + f"%b{short[2]}%y"]
    if not (found := _YEAR_LAST.match(text)):
        return [*filter(None, [_guess(text)]), "ISO8601", "mixed"]
    clock = (_guess("2000-01-13" + text[found.end() :]) or "").removeprefix("%Y-%m-%d")
    orders = ["dmY", "mdY"] if len(found[2]) == 4 else ["dmy", "mdy", "ymd"]
    return [found[1].join(f"%{code}" for code in order) + clock for order in orders]


def _guess(text: str) -> str | None:
    if half := re.search(
        r"\d{1,2}:\d\d(:\d\d)?(\s*)[ap]m$", text, re.I
    ):  # which pandas misses at 12
        day = _guess(text[: half.start()] + "13:14") or ""
        return day.replace("%H:%M", f"%I:%M{':%S' * bool(half[1])}{half[2]}%p")
    with warnings.catch_warnings(action="ignore"):
        return guess_datetime_format(text)


def parsed(texts: pd.Series, form: str, zoned: bool = False) -> pd.DatetimeIndex:
    """NaT for a text of another format. `%q` is a quarter, and a week starts on its Monday."""
    if form == "mixed":  # which would take 01/02/2024 for January without a word
        texts = texts.where(texts.str.match(_YEAR_FIRST) | texts.str.match(_NAMED_MONTH), "")
    elif form == "%Y.%m":  # a spreadsheet drops October's zero
        texts = texts.str.replace(r"\.1$", ".10", regex=True) if _is_padded(texts) else texts
    elif "%q" in form:
        texts = texts.str.replace(r"(?<=[qQ])\d", lambda n: f"{3 * int(n[0]) - 2:02}", regex=True)
        form = form.replace("%q", "%m")
    elif form.endswith("%V"):
        texts, form = texts + "-1", form + "-%u"
    try:
        moments = pd.DatetimeIndex(pd.to_datetime(texts, format=form, errors="coerce", utc=zoned))
    except (ValueError, re.error) as error:
        raise UsageError(
            f"Dates cannot be read as {form}: {error} Check --data.date_format."
        ) from None
    return _in_one_run(moments) if "%y" in form else moments


def _is_padded(texts: pd.Series) -> bool:
    return not texts.str.contains(r"\.[2-9]$").any()


def _in_one_run(moments: pd.DatetimeIndex) -> pd.DatetimeIndex:
    """Years of two digits: 68 is read as 2068, but beside 69 it is 1968."""
    years = np.unique(moments.dropna().year)
    if len(years) < 2 or (gaps := np.diff(years)).max() <= 100 - np.ptp(years):
        return moments
    return moments.where(moments.year <= years[gaps.argmax()], moments - pd.DateOffset(years=100))


def written(moments: pd.Series, form: str | None) -> pd.Series:
    """As texts of that format. With a zone or without a format, they are in ISO's."""
    if form is None or moments.dt.tz:
        return moments.astype(str)
    return (moments.dt.to_period("Q") if "%q" in form else moments).dt.strftime(form)


def _offset(text: str) -> timedelta:
    found = re.search(r"([-+])(\d\d):?(\d\d)?$", text)
    minutes = 60 * int(found[2]) + int(found[3] or 0) if found else 0
    return timedelta(minutes=-minutes if found and found[1] == "-" else minutes)


def _refusal(frame: Frame, column: str, wrong: np.ndarray, fault: str) -> UsageError:
    row = int(wrong.argmax())
    return UsageError(
        f"{column} is {str(frame.table[column][row])!r} in {frame.place(row)}, which {fault}. "
        "Write all in one way, such as 2024-01-31 13:00+01:00, or give that way with "
        "--data.date_format."
    )
