"""Checks of settings, worded alike everywhere."""

import math
from collections.abc import Collection
from numbers import Integral, Real

from odeformer.errors import UsageError


def one_of(name: str, value: object, valid: Collection[str]) -> None:
    if not isinstance(value, str) or value not in valid:
        raise UsageError(f"Unknown {name} {value!r}. Choose one of: {', '.join(valid)}.")


def whole(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def positive(name: str, value: object) -> None:
    if not _number(value) > 0:
        raise UsageError(f"{name} must be a number above 0, not {value!r}.")


def non_negative(name: str, value: object) -> None:
    if not _number(value) >= 0:
        raise UsageError(f"{name} must be a number of at least 0, not {value!r}.")


def fraction(name: str, value: object) -> None:
    if not 0 <= _number(value) < 1:
        raise UsageError(f"{name} must be at least 0 and below 1, not {value!r}.")


def grid_size(name: str, value: object) -> None:
    """A size, or just whether there is a grid."""
    if isinstance(value, bool):
        return
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise UsageError(f"{name} must be [rows, columns], such as [9,9], not {value!r}.")
    for size in value:
        whole(f"Each of {name}", size)


def _number(value: object) -> float:
    """The value if it is a finite number, or NaN, which fails every comparison."""
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        return math.nan
    return float(value)
