"""A user's function that says whether an output is right."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from odeformer.errors import UsageError

Check = Callable[[Any, Any], object]  # from a problem and an output, whether that is right


def imported_check(path: object) -> Check:
    """The function that `--check` names."""
    try:
        check = resolve_name(str(path))
    except Exception as error:  # the user's module may raise anything
        raise UsageError(
            f"Your checker {path} cannot be imported: {type(error).__name__}: {error}. --check "
            "takes module.function, for a file module.py in the current folder."
        ) from error
    if not callable(check):
        raise UsageError(f"Your checker {path} is no function. --check takes module.function.")
    return check
