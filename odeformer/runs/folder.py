"""A run's folder: reading its files, and taking it for one command. It needs no Lightning."""

import csv
import itertools
import json
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import torch
import yaml

from odeformer import migrations
from odeformer.errors import UsageError
from odeformer.files.safe import require_writable, write_text
from odeformer.runs.config import Config, read_config
from odeformer.tasks.common.seen import SEEN, Seen, read_seen, recall, write_seen
from odeformer.transformer import saving

CONFIG, CHECKPOINT, PLOT = "config.yaml", "checkpoint.ckpt", "training.png"
SUMMARY, RACE = "data.json", "race.json"
METRICS, LATER_METRICS = "metrics.csv", "metrics.new.csv"  # the latter while the former is held
# In the order in which `--overwrite` deletes them: until the config goes, the rest can resume.
_STATE = (CHECKPOINT, saving.WEIGHTS, saving.CONFIG)
FILES = (*_STATE, METRICS, LATER_METRICS, PLOT, SEEN, SUMMARY, CONFIG)
_LOCK = ".odeformer.lock"


def first_process() -> bool:
    """With several devices the command runs in each one's process, and the first writes."""
    names = ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")
    return all(os.environ.get(name, "0") == "0" for name in names)


@contextmanager
def new_folder(stem: str, root: Path = Path()) -> Iterator[Path]:
    """An empty one under runs/, the same for every device's process. It goes if it stays empty."""
    if not first_process():
        yield Path(os.environ.get("ODEFORMER_OUT", f"runs/{stem}"))
        return
    require_writable(root / "runs")
    for n in itertools.count(1):
        path = Path(root, "runs", f"{stem}-{n}" if n > 1 else stem)
        with suppress(FileExistsError):
            path.mkdir(parents=True)  # which succeeds for one command alone
            break
    os.environ["ODEFORMER_OUT"] = str(path)
    try:
        yield path
    finally:
        with suppress(OSError):
            path.rmdir()


class Folder:
    """What a file that is missing would hold is empty.

    Attributes:
        path: The folder.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()

    def has(self, name: str) -> bool:
        return os.path.lexists(self.path / name)

    def config(self) -> Config:
        """Every setting of the run's training."""
        return read_config(self.path / CONFIG) if self.has(CONFIG) else {}

    def best(self) -> dict[str, float]:
        """The stored model's metrics on validation data."""
        return json.loads(saving.read_notes(self.path).get("validation", "{}"))

    def metrics(self) -> list[dict[str, Any]]:
        """The rows of the log."""
        for name in filter(self.has, (LATER_METRICS, METRICS)):
            with (self.path / name).open(encoding="utf-8-sig", newline="") as file:
                return list(csv.DictReader(file, restval=""))
        return []

    def summary(self) -> dict[str, Any]:
        """What it read of its data, as in `data.json`."""
        try:
            summary = json.loads((self.path / SUMMARY).read_bytes())
        except (FileNotFoundError, ValueError):
            return {}
        ours = isinstance(summary, dict) and {"split", "digests"} <= summary.keys()
        return summary if ours else {}

    def columns(self) -> dict[str, str] | None:
        """The names of the columns that it read, by what they hold. None if that is not known."""
        summary = self.summary()
        return summary.get("columns", {}) if summary else None

    def split(self) -> str:
        """The rule by which it held examples out."""
        return self.summary().get("split") or migrations.unrecorded_split(self.path / saving.CONFIG)

    def seen(self) -> list[Seen]:
        """The marks of its examples, then those of each run that it descends from by `--init`."""
        return read_seen(self.path / SEEN)

    def recalled(self) -> list[Seen]:
        """The records that its model names. One that this machine lacks is empty."""
        described = saving.read_config(self.path) if self.has(saving.CONFIG) else {}
        return [recall(str(name)) for name in described.get("seen", ())]

    def store_config(self, config: Config) -> None:
        text = yaml.safe_dump(migrations.stamp(config), sort_keys=False, allow_unicode=True)
        write_text(self.path / CONFIG, text)

    def store_record(self, summary: dict[str, Any], seen: list[Seen]) -> None:
        """The summary goes first, since it tells the two from files of the user's."""
        write_text(self.path / SUMMARY, json.dumps(summary, indent=2, ensure_ascii=False) + "\n")
        write_seen(self.path / SEEN, seen)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """A folder that is made here goes again if it stays empty. A kill drops the lock."""
        if not first_process():
            yield
            return
        require_writable(self.path)
        made = [path for path in (self.path, *self.path.parents) if not path.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / _LOCK, timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise UsageError(
                f"Another odeformer command is writing to {self.path}. Wait until it ends, or "
                "choose another --out."
            ) from None
        try:
            yield
        finally:
            with suppress(OSError):
                (self.path / _LOCK).unlink()
            lock.release()
            with suppress(OSError):
                for path in made:
                    (path / _LOCK).unlink(missing_ok=True)  # which Windows keeps while it is held
                    path.rmdir()


def run_around(path: Path) -> Folder | None:
    """The run that holds that file, at any depth."""
    folders = map(Folder, path.expanduser().resolve().parents)
    return next((one for one in folders if one.has(saving.WEIGHTS) and one.has(CONFIG)), None)


def read_checkpoint(path: Path, cure: str = "Check --ckpt_path.") -> dict[str, Any]:
    """Migrated, and with its tensors on the meta device."""
    if not path.is_file():
        raise UsageError(f"{path} is not a file. {cure}")
    try:
        return migrations.checkpoint(torch.load(path, map_location="meta", weights_only=True))
    except (RuntimeError, OSError, EOFError, LookupError, AttributeError, pickle.UnpicklingError):
        raise UsageError(
            f"{path} is damaged, or holds more than weights and plain values. {cure}"
        ) from None
