"""The new inputs that a command is given: texts, lines, or a table."""

import re
import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from odeformer.errors import UsageError
from odeformer.files.columns import Table
from odeformer.files.report import shortened
from odeformer.files.rows import TableOptions, key
from odeformer.files.tables import SUFFIXES
from odeformer.files.text import decoded, lines_of, read_lines

_OPTIONS = [option.name for option in fields(TableOptions)]
T = TypeVar("T")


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
    flags, given = arguments.data, table_options(arguments)
    column_flags = [flags.get(f"{name}_column") for name in (role, "text")]
    if picked := next(filter(None, column_flags), None):
        given[f"{role}_column"] = picked
    stored, known = arguments.stored_data, arguments.stored_columns

    def read(options: TableOptions, settings: dict[str, Any]) -> tuple[Table, int]:
        return reader(arguments.table, options, settings.get(f"{role}_column"), known)

    given.setdefault("formats", stored.get("formats", True))
    table, column = read_given_or_stored(arguments, given, read)
    name = repr(shortened(table.header[column])) if table.header else column + 1
    print(f"Read {len(table.rows):,} rows of {arguments.table}, with {role}s in the column {name}.")
    return table, column


def read_given_or_stored(
    arguments: Namespace, given: dict[str, Any], read: Callable[[TableOptions, dict[str, Any]], T]
) -> T:
    """Read --table with the `given` settings, and if that is refused, with the run's own too."""
    if not arguments.table.is_file():
        raise FileNotFoundError(f"{arguments.table} is not a file. Check --table.")

    def attempt(settings: dict[str, Any]) -> T:
        options = TableOptions(**{name: settings[name] for name in _OPTIONS if name in settings})
        return read(options, settings)

    try:
        return attempt(given)
    except UsageError as error:
        try:
            return attempt(arguments.stored_data | given)
        except UsageError:
            raise error from None


def table_options(arguments: Namespace) -> dict[str, Any]:
    """Those of `TableOptions` that the flags give."""
    flags = arguments.data
    given = {name: _typed(name, flags[name]) for name in _OPTIONS if name in flags}
    return given if arguments.encoding == "utf-8" else {"encoding": arguments.encoding} | given


def _typed(name: str, text: str) -> Any:
    if name not in ("header", "quotes", "formats"):
        return text
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if name == "header" and text.isdecimal():
        return int(text)
    raise UsageError(f"--data.{name} must be true or false, not {text!r}.")


def texts_of(
    arguments: Namespace, *, blank: bool = True, trim: bool = True, json: bool = False
) -> list[str]:
    """Those on the command line and in --file; without either, the lines of standard input.

    Without `blank`, empty lines are passed over. With `trim`, so are the spaces around a line.
    With `json` an input is JSON, so that a file of JSON Lines is no table.
    """
    texts, lines = list(arguments.inputs), []
    for text in texts:
        _refuse_file(arguments, text)
    if arguments.file is not None:
        suffix = arguments.file.suffix.lower()
        if suffix in SUFFIXES and not (json and "json" in suffix):
            raise _is_a_table(arguments, arguments.file)
        lines = read_lines(arguments.file, arguments.encoding, "--encoding")
    elif not texts and (sys.stdin.isatty() or not (lines := _standard_input(arguments.encoding))):
        raise UsageError("Give some texts: as arguments, with --file, or on standard input.")
    first_cells = re.split(r'"?[\t;,|]"?', lines[0].strip('"')) if lines else []
    names = (getattr(arguments, "stored_columns", None) or {}).values()
    if len(first_cells) > 1 and set(map(key, names)) & set(map(key, first_cells)):
        raise _is_a_table(arguments, arguments.file or "Standard input")
    lines = [line.strip() for line in lines] if trim else lines
    return texts + [line for line in lines if line or blank]


def _is_a_table(arguments: Namespace, source: object) -> UsageError:
    cure = "Give it as --table, or save" if hasattr(arguments, "table") else "Save"
    return UsageError(
        f"{source} is a table, and each whole line would be taken as one input. {cure} only the "
        "inputs in a .txt file, one on each line."
    )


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
