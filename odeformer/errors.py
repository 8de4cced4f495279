"""Telling a user's mistake from a fault of ours."""


class UsageError(ValueError):
    """A setting or an input that the user can put right. The message says how.

    The command prints it in one line. Any other `ValueError` is a bug, and keeps its traceback.
    """
