"""`predict`, `embed`, `generate` and `translate`: a model on new input, without Lightning."""

import io
from argparse import Namespace
from typing import Any

import torch

from odeformer.cli.arguments import TABLE_FLAGS
from odeformer.errors import UsageError
from odeformer.files.safe import require_writable
from odeformer.files.text import codec_of
from odeformer.files.writing import require_table_path
from odeformer.runs.config import settings_of
from odeformer.runs.folder import Folder
from odeformer.tasks.loading import load_task_model
from odeformer.tasks.table import TASKS, imported
from odeformer.transformer.saving import read_config


def run(arguments: Namespace) -> None:
    """The table of tasks says which function serves the command."""
    _check_out(arguments)
    named = any(flag.startswith(("--model=", "--config=")) for flag in arguments.rest)
    if arguments.command == "predict" and named and read_config(arguments.run)["task"] not in TASKS:
        from odeformer.cli.own_predict import predict  # only this needs Lightning

        return predict(arguments)
    model = open_model(arguments)
    commands = TASKS[model.task].commands
    if arguments.command != "embed":
        model.require_head()
    if arguments.command not in commands:
        raise UsageError(
            f"{arguments.run} holds a model for {model.task}. Use: odeformer "
            f"{next(iter(commands))} {arguments.run}"
        )
    arguments.data = _table_flags(arguments)
    arguments.stored_columns = Folder(arguments.run).columns()
    if getattr(arguments, "table", None) is not None:
        arguments.stored_data = settings_of(Folder(arguments.run).config(), "data")
    if hasattr(arguments, "encoding"):
        _encode_output(arguments)
    model = model.cuda() if torch.cuda.is_available() else model
    return imported(commands[arguments.command])(arguments, model)


def open_model(arguments: Namespace) -> Any:
    model = load_task_model(arguments.run)
    if arguments.solver:
        model.solver = model.solver.replace(**arguments.solver)
    return model


def _check_out(arguments: Namespace) -> None:
    out = getattr(arguments, "out", None)
    if arguments.command == "embed":
        if arguments.out.suffix.lower() != ".npy":
            raise UsageError(f"--out must end in .npy, not {arguments.out.name}.")
        require_writable(arguments.out.parent)
    elif out is not None:
        require_table_path(out)
        if out.resolve() in [path.resolve() for path in (arguments.table, arguments.file) if path]:
            raise UsageError(f"--out would overwrite the input, {out}. Choose another name.")


def _table_flags(arguments: Namespace) -> dict[str, str]:
    """The texts of `--data.*`, which here only say how to read a `--table`."""
    flags = {}
    for flag in arguments.rest:
        name, _, text = flag.partition("=")
        if name in ("--model", "--data"):  # which a built-in model does not need
            continue
        if name.removeprefix("--data.") not in TABLE_FLAGS or not hasattr(arguments, "table"):
            raise UsageError(f"{arguments.command} does not take {name}. See its --help.")
        if arguments.table is None:
            raise UsageError(f"{name} says how to read a --table. Give one, or leave it out.")
        flags[name.removeprefix("--data.")] = text
    return flags


def _encode_output(arguments: Namespace) -> None:
    """A terminal has its own encoding."""
    codec, stream = codec_of(arguments.encoding, "--encoding"), arguments.stdout.raw
    if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
        stream.reconfigure(encoding=codec, errors=stream.errors)
