"""The new inputs that a command is given: texts, lines, or a table."""

import re
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from odeformer.errors import UsageError
from odeformer.files.columns import Table
from odeformer.files.report import shortened
from odeformer.files.rows import TableOptions
from odeformer.files.tables import SUFFIXES
from odeformer.files.text import decoded, lines_of, read_lines

_OPTIONS = [option.name for option in fields(TableOptions)]


def refuse_flags(arguments: Namespace, model: Any, *names: str) -> None:
    """Those that the command takes for other tasks."""
    for name in names:
        if (
            getattr(arguments, name, None) is not None
            or name.removeprefix("data.") in arguments.data
        ):
            raise UsageError(f"A run of {model.task} does not take --{name}. Leave it out.")


def read_like_fit(
    arguments: Namespace, role: str, reader: Callable[..., tuple[Table, int]]
) -> tuple[Table, int]:
    """--table and its column for `role`. Where it is in doubt, the run's own settings decide."""
    if arguments.inputs or arguments.file is not None:
        raise UsageError("Give either --table, or texts and --file.")
    if not arguments.table.is_file():
        raise FileNotFoundError(f"{arguments.table} is not a file. Check --table.")
    flags = arguments.data
    given = {name: _typed(name, flags[name]) for name in _OPTIONS if name in flags}
    if arguments.encoding != "utf-8":
        given.setdefault("encoding", arguments.encoding)
    column_flags = [flags.get(f"{name}_column") for name in (role, "text")]
    if picked := next(filter(None, column_flags), None):
        given[f"{role}_column"] = picked
    stored, known = arguments.stored_data, arguments.stored_columns

    def read(settings: dict[str, Any]) -> tuple[Table, int]:
        options = TableOptions(**{name: settings[name] for name in _OPTIONS if name in settings})
        return reader(arguments.table, options, settings.get(f"{role}_column"), known)

    given.setdefault("formats", stored.get("formats", True))
    try:
        table, column = read(given)
    except UsageError as error:
        try:
            table, column = read(stored | given)
        except UsageError:
            raise error from None
    name = repr(shortened(table.header[column])) if table.header else column + 1
    print(f"Read {len(table.rows):,} rows of {arguments.table}, with {role}s in the column {name}.")
    return table, column


def _typed(name: str, text: str) -> Any:
    if name not in ("header", "quotes", "formats"):
        return text
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if name == "header" and text.isdecimal():
        return int(text)
    raise UsageError(f"--data.{name} must be true or false, not {text!r}.")


def texts_of(arguments: Namespace, *, blank: bool = True, trim: bool = True) -> list[str]:
    """Those on the command line and in --file; without either, the lines of standard input.

    Without `blank`, empty lines are passed over. With `trim`, so are the spaces around a line.
    """
    texts, lines = list(arguments.inputs), []
    for text in texts:
        _refuse_file(arguments, text)
    if arguments.file is not None:
        lines = read_lines(arguments.file, arguments.encoding, "--encoding")
        if hasattr(arguments, "table") and arguments.file.suffix.lower() in SUFFIXES:
            warnings.warn(
                "--file takes each whole line as a text. To read columns, give --table.",
                stacklevel=2,
            )
    elif not texts and (sys.stdin.isatty() or not (lines := _standard_input(arguments.encoding))):
        raise UsageError("Give some texts: as arguments, with --file, or on standard input.")
    lines = [line.strip() for line in lines] if trim else lines
    return texts + [line for line in lines if line or blank]


def _standard_input(encoding: str) -> list[str]:
    if hasattr(sys.stdin, "buffer"):
        with decoded(sys.stdin.buffer, "Standard input", encoding, "--encoding", "") as file:
            text = file.read()
    else:  # a program has put text in its place
        text = sys.stdin.read()
    lines = lines_of(text)
    return lines + [""] * (text.count("\n") - len(lines))  # a filter keeps every line


def _refuse_file(arguments: Namespace, text: str) -> None:
    suffix = Path(text).suffix.lower()
    like_a_name = suffix in (*SUFFIXES, ".txt", ".xls") and len(text.encode(errors="replace")) < 250
    if like_a_name and (re.fullmatch(r"[\w./\\~-]+", text) or Path(text).is_file()):
        table = suffix != ".txt" and hasattr(arguments, "table")
        out = " --out predictions.csv" * (table and arguments.command == "predict")
        raise UsageError(
            f"{text} names a file, but an argument is taken as a text. To read what is in it, give "
            f"{'--table' if table else '--file'} {text}{out}"
        )
