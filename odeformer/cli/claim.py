"""Taking a folder for one command, so that no run and no file of the user's is overwritten."""

import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from odeformer.errors import UsageError
from odeformer.files import require_writable

LOCK = ".odeformer.lock"


def first_process() -> bool:
    """With several devices the command runs in each one's process, and the first writes."""
    names = ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")
    return all(os.environ.get(name, "0") == "0" for name in names)


def new_folder(stem: str) -> Path:
    """An empty folder under runs/; the same one for every device's process."""
    if first_process():
        require_writable(Path("runs"))
        for n in itertools.count(1):
            folder = Path("runs", f"{stem}-{n}" if n > 1 else stem)
            with suppress(FileExistsError):
                folder.mkdir(parents=True)  # which succeeds for one process alone
                break
        os.environ["ODEFORMER_OUT"] = str(folder)
    return Path(os.environ.get("ODEFORMER_OUT", f"runs/{stem}"))


@contextmanager
def claimed(out: Path, new: bool = False) -> Iterator[None]:
    """Lock the folder. If it is `new`, or is made here, it goes again unless something is written.

    The system drops the lock of a process that was killed.
    """
    if not first_process():
        yield
        return
    require_writable(out)
    made = [out] if new else [path for path in (out, *out.parents) if not path.exists()]
    out.mkdir(parents=True, exist_ok=True)
    try:
        with _locked(out):
            yield
    finally:
        with suppress(OSError):
            for path in made:
                path.rmdir()


def refuse_overwriting(out: Path, names: Iterable[str]) -> None:
    if found := [name for name in names if os.path.lexists(out / name)]:
        raise UsageError(
            f"{out} holds {', '.join(found)}, which the run would overwrite. Choose another --out."
        )


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    lock = filelock.FileLock(folder / LOCK, timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UsageError(
            f"Another odeformer command is writing to {folder}. Wait until it ends, or choose "
            "another --out."
        ) from None
    try:
        yield
    finally:
        with suppress(OSError):
            (folder / LOCK).unlink()
        lock.release()
