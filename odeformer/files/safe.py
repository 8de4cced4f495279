"""Writing files so that none is lost: neither an old one to a failure, nor one of the user's."""

import errno
import hashlib
import itertools
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import safetensors

from odeformer.errors import UsageError

_WAITS = (0.01, 0.1, 0.5)  # seconds, for a reader to let a file go


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path, and move it over `path` once it has been written in full.

    It lies in a folder of its own, since some libraries put scratch files of theirs beside it.
    """
    scratch = path.with_name(f".partial-{os.getpid()}-{path.name}") / path.name
    try:
        with writing(path):
            scratch.parent.mkdir(parents=True, exist_ok=True)
            yield scratch
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())
            _move(scratch, path)
    finally:
        shutil.rmtree(scratch.parent, ignore_errors=True)


def _move(scratch: Path, path: Path) -> None:
    for seconds in _WAITS:
        with suppress(PermissionError):
            scratch.replace(path)
            return
        time.sleep(seconds)
    raise HeldError(errno.EACCES, "it is locked", str(path))


class WriteError(OSError):
    """It names the file, which a full disk's own error does not."""

    def __str__(self) -> str:
        return f"Cannot write {self.filename}: {self.strerror}. Make room, or choose another place."


class HeldError(WriteError):
    """Windows replaces no file that a program has open."""

    def __str__(self) -> str:
        return f"Cannot replace {self.filename}. Close the program that has it open."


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
        if not re.match(r"\.partial-(\d+-|checkpoint\.ckpt$)", path.name):
            continue
        if path.is_dir():
            shutil.rmtree(path)
        else:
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


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "odeformer"


@contextmanager
def outputs(paths: Sequence[Path], command: str, overwrite: bool) -> Iterator[None]:
    """Around writing them. A command replaces only what it wrote itself and nobody has changed."""
    for path in paths:
        if not overwrite and not _is_free(path, command):
            raise UsageError(f"{path} exists. Choose another name, or add --overwrite.")
    before = [_identity(path) for path in paths]
    try:
        yield
    finally:
        for path, earlier in zip(paths, before, strict=True):
            if path.is_file() and _identity(path) != earlier:
                with suppress(OSError):  # without the receipt, the next command asks
                    (cache_folder() / "written").mkdir(parents=True, exist_ok=True)
                    _receipt(path, command).touch()


def free_name(path: Path, command: str) -> Path:
    """`path`, or the same with a number if the command may not replace that."""
    numbered = (path.with_stem(f"{path.stem}-{n}") for n in itertools.count(2))
    return next(
        one
        for one in itertools.chain([path], numbered)
        if not one.is_dir() and _is_free(one, command)
    )


def _is_free(path: Path, command: str) -> bool:
    if path.is_file():
        return os.path.exists(_receipt(path, command))  # noqa: PTH110, the cache may be unreadable
    return not path.is_symlink()


def _receipt(path: Path, command: str) -> Path:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(os.fsencode(f"{command} {path.name}"))
    return cache_folder() / "written" / digest.hexdigest()


def _identity(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_ino, path.stat().st_mtime_ns) if path.exists() else None
