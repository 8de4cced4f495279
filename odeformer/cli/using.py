"""What the subcommands that use a model on new input share. They need no Lightning."""

import sys
from argparse import Namespace
from typing import Any

import torch

from odeformer.errors import UsageError
from odeformer.inputs.text import read_lines
from odeformer.models.registry import TASKS, load_task_model


def open_model(arguments: Namespace) -> Any:
    model = load_task_model(arguments.run)
    command = TASKS[model.task].command
    if arguments.command not in (command, "export"):
        raise UsageError(
            f"{arguments.run} holds a model for {model.task}. Use: odeformer {command} "
            f"{arguments.run}"
        )
    if arguments.solver:
        model.solver = model.solver.replace(**arguments.solver)
    return model.cuda() if torch.cuda.is_available() and arguments.command == command else model


def texts_of(arguments: Namespace) -> list[str]:
    """Those on the command line and in --file; without either, the lines of standard input."""
    texts = list(arguments.inputs)
    if arguments.file is not None:
        return texts + read_lines(arguments.file, arguments.encoding, "--encoding")
    if not texts and not sys.stdin.isatty():
        texts = [line.lstrip("\ufeff").strip() for line in sys.stdin]
    if not texts:
        raise UsageError("Give some texts: as arguments, with --file, or on standard input.")
    return texts
