"""Telling a user's mistake from a fault of ours."""

from odeformer.printing import printable


class UsageError(ValueError):
    """A setting or an input that the user can put right. The message says how.

    The command prints it in one line. Any other `ValueError` is a bug, and keeps its traceback.
    """

    def __str__(self) -> str:
        return printable(super().__str__())
