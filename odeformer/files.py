"""Writing a file so that a failure or a kill leaves the old one whole."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import safetensors

from odeformer.errors import UsageError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path, and move it over `path` once it has been written in full."""
    scratch = path.with_name(f".partial-{os.getpid()}-{path.name}")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield scratch
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())
            scratch.replace(path)
    finally:
        with suppress(OSError):
            scratch.unlink()


class WriteError(OSError):
    """It names the file, which a full disk's own error does not."""

    def __str__(self) -> str:
        return f"Cannot write {self.filename}: {self.strerror}. Make room, or choose another place."


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write, in whichever form a library gives it, into a `WriteError`."""
    try:
        yield
    except safetensors.SafetensorError as error:
        raise WriteError(errno.EIO, str(error), str(path)) from error
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError) or isinstance(cause, WriteError | BrokenPipeError):
            raise
        named = Path(os.fsdecode(cause.filename)) if isinstance(cause.filename, str) else path
        if ".partial-" not in str(named) and named not in (path, *path.parents):
            raise  # it is about a file that was being read
        raise WriteError(cause.errno, cause.strerror or str(cause), str(path)) from error


def remove_leftovers(folder: Path) -> None:
    """The scratch files of a process that was killed. No other may be writing there."""
    for path in folder.glob(".partial-*"):
        if path.is_file() and re.match(r"\.partial-(\d+-|checkpoint\.ckpt$)", path.name):
            path.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def require_writable(folder: Path) -> None:
    """Before long work whose result goes there."""
    nearest = next(path for path in (folder, *folder.resolve().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UsageError(
            f"Cannot write to {folder}: {nearest} is a file or read-only. Change --out."
        )
