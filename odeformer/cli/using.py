"""What the subcommands that use a model on new input share. They need no Lightning."""

import io
import re
import sys
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from odeformer.errors import UsageError
from odeformer.files.tables import SUFFIXES
from odeformer.files.text import codec_of, decoded, lines_of, read_lines
from odeformer.tasks.loading import TASKS, load_task_model


def open_model(arguments: Namespace) -> Any:
    model = load_task_model(arguments.run)
    command = TASKS[model.task].command
    if arguments.command not in ("export", "embed"):
        model.require_head()
    if arguments.command not in (command, "export", "embed"):
        raise UsageError(
            f"{arguments.run} holds a model for {model.task}. Use: odeformer {command} "
            f"{arguments.run}"
        )
    for name, value in vars(arguments).items():
        if name.startswith("data.") and value is not None and arguments.table is None:
            raise UsageError(f"--{name} says how to read a --table. Give one, or leave it out.")
    if hasattr(arguments, "encoding"):
        _encode_output(arguments)
    if arguments.solver:
        model.solver = model.solver.replace(**arguments.solver)
    return model.cuda() if torch.cuda.is_available() and arguments.command != "export" else model


def _encode_output(arguments: Namespace) -> None:
    """A terminal has its own encoding."""
    codec, stream = codec_of(arguments.encoding, "--encoding"), arguments.stdout.raw
    if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
        stream.reconfigure(encoding=codec, errors=stream.errors)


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
