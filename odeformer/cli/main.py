"""The entry point. It imports nothing heavy until a subcommand runs."""

import io
import logging
import os
import re
import signal
import sys
import threading
import traceback
import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any

from odeformer.cli.arguments import parse, writer_of
from odeformer.printing import PrintableStream

# What a user can put right. Any other exception is a fault, and keeps its traceback.
_MISTAKES = {"UsageError", "OSError", "ImportError", "SolveError", "UnicodeError"}
_MISTAKES |= {"ArgumentError", "MisconfigurationException"}
# The parts of Lightning that refuse a user's --trainer.* or seed with a plain ValueError.
_CHECKS_OF_FLAGS = re.compile(
    r"lightning\.\w+\.(accelerators|callbacks|loops|plugins|profilers|strategies|trainer|"
    r"utilities\.(seed|device_parser))(?!.*logger_connector)"
)


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that it cannot encode costs no result
        sys.stdout.reconfigure(errors="backslashreplace")
    if str(Path.cwd()) not in sys.path:  # for the user's own classes, as `python -m` would
        sys.path.append(str(Path.cwd()))
    results, messages = PrintableStream(sys.stdout), PrintableStream(sys.stderr, bars=True)
    try:
        with redirect_stderr(messages):
            arguments = parse(sys.argv[1:] if argv is None else argv)
        arguments.stdout = results  # all else that is printed goes to stderr
        with redirect_stdout(messages), redirect_stderr(messages), warnings.catch_warnings():
            command = import_module(f"odeformer.cli.{arguments.module}")
            _quieten()
            with _unwinding_on_signals(), _guarding_outputs(arguments):
                command.run(arguments)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        if not _is_mistake(error) or os.environ.get("ODEFORMER_TRACEBACK"):
            raise
        print("error:", *map(str.strip, str(error).splitlines()), file=messages)
        return 1
    return 0


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """By default they end a process at once, which would leave its scratch files."""
    names = ("SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ()
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    heeded = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in heeded:
        signal.signal(number, lambda received, _frame: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in heeded:
            signal.signal(number, signal.SIG_DFL)


def _guarding_outputs(arguments: Namespace) -> AbstractContextManager[None]:
    """Each file that a flag names. A command that fills a folder looks at the files in it."""
    from odeformer.files.safe import outputs

    paths = [path for name in ("out", "plot") if (path := getattr(arguments, name, None))]
    paths += [path.with_name(f"{path.name}.data") for path in paths if path.suffix == ".onnx"]
    return outputs(paths, writer_of(arguments), getattr(arguments, "overwrite", False))


def _is_mistake(error: Exception) -> bool:
    if any(kind.__name__ in _MISTAKES for kind in type(error).__mro__):
        return True
    *_, (frame, _line) = traceback.walk_tb(error.__traceback__)
    origin = frame.f_globals.get("__name__", "")
    if origin.endswith(("accelerators.cpu", "callbacks.early_stopping")):
        return isinstance(error, ValueError | TypeError | RuntimeError)
    return isinstance(error, ValueError) and bool(_CHECKS_OF_FLAGS.match(origin))


def _quieten() -> None:
    """Show notes and warnings as plain lines, and drop Lightning's advice that does not apply."""
    warnings.showwarning = _show
    warnings.filterwarnings(
        "ignore", ".*(does not have many workers|LeafSpec|is smaller than the l)"
    )
    warnings.filterwarnings("ignore", ".*resuming from a checkpoint that ended before the epoch")
    warnings.filterwarnings("ignore", "Be aware that when using `ckpt_path`")  # `fit` has said so
    warnings.filterwarnings("ignore", "torch.distributed.nn.functional.all_gather is deprecated")
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    notes = logging.getLogger("odeformer")
    notes.handlers, notes.propagate = [logging.StreamHandler(sys.stderr)], False
    notes.setLevel(logging.INFO)


def _show(message: Warning | str, *_: Any, **__: Any) -> None:
    from tqdm import tqdm  # only now, since --help has no use for it

    tqdm.write(f"warning: {message}", file=sys.stderr)  # on a line of its own, beside a bar too
