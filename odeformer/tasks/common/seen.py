"""Records of the examples that a model has seen.

Whoever has a record can check whether a given input was in the data. So a saved model, which may
be published, holds only each record's name, and the record stays in this machine's cache.
"""

import hashlib
import zipfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from odeformer.errors import UsageError
from odeformer.files.safe import cache_folder, replacing

SEEN = "seen.npz"  # in a run's folder

Seen = dict[str, np.ndarray]  # what a run keeps of its data, to know each part again


def read_seen(path: Path) -> list[Seen]:
    """A run's record, then that of each run that it descends from. Empty without the file."""
    if not path.exists():
        return []
    generations: dict[str, Seen] = {}
    try:
        with np.load(path, allow_pickle=False) as stored:
            for key, marks in stored.items():
                generation, _, part = key.rpartition(".")
                generations.setdefault(generation, {})[part] = marks
    except (ValueError, EOFError, TypeError, zipfile.BadZipFile) as error:
        raise UsageError(f"{path} is damaged ({error}). Copy it again.") from None
    return [generations.pop("", {}), *generations.values()]


def write_seen(path: Path, records: Sequence[Seen]) -> None:
    arrays: dict[str, Any] = {}
    for generation, parts in enumerate(records):
        prefix = f"ancestor{generation}." if generation else ""
        arrays |= {prefix + part: marks for part, marks in parts.items()}
    if arrays:
        with replacing(path) as scratch, scratch.open("wb") as file:
            np.savez(file, **arrays)


def by_name(records: Iterable[Seen]) -> dict[str, Seen]:
    """A name is a digest of the whole record, and so says nothing of any one example."""
    named = {}
    for record in filter(None, records):
        content = b"".join(part.encode() + record[part].tobytes() for part in sorted(record))
        named[hashlib.sha256(content).hexdigest()[:32]] = record
    return named


def keep(name: str, record: Seen) -> None:
    if not recall(name):
        with suppress(OSError):  # without it, training from the model is refused
            write_seen(_cached(name), [record])


def recall(name: str) -> Seen:
    """Empty if this machine does not have it."""
    with suppress(UsageError, OSError):
        return by_name(read_seen(_cached(name))).get(name, {})
    return {}


def _cached(name: str) -> Path:
    return cache_folder() / "seen" / f"{Path(name).name}.npz"
