"""Keeping a corpus's tokenizer and tokens on disk, under names that follow from their content.

A file that is cut or damaged is made again.
"""

import hashlib
import itertools
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from odeformer.errors import UsageError
from odeformer.files import WriteError, replacing
from odeformer.inputs.tokenizer import Tokenizer

_PIECES = 8  # encoded at a time
_SEAL = 12  # bytes at the end of a file of tokens: the count of those before, and their checksum


def fingerprint(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cached_tokenizer(key: object, train: Callable[[], Tokenizer]) -> Tokenizer:
    path = _place(key, ".json")
    with suppress(UsageError):
        return Tokenizer.stored(path)
    text = train().to_json()
    with _filling(path) as scratch:
        scratch.write_bytes(text.encode())
    return Tokenizer.stored(path)


def cached_tokens(key: object, tokenizer: Tokenizer, pieces: Iterable[str]) -> np.ndarray:
    """The tokens of `pieces`, memory-mapped."""
    dtype = np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<u4")
    path = _place((key, tokenizer.to_json(), tokenizer.pretrained), ".ids")
    if not _is_whole(path):
        rest, checksum = iter(pieces), 0
        with _filling(path) as scratch, scratch.open("wb") as file:
            while batch := list(itertools.islice(rest, _PIECES)):
                for ids in tokenizer.encode_batch(batch):
                    file.write(content := np.array(ids, dtype).tobytes())
                    checksum = zlib.crc32(content, checksum)
            file.write(_seal(file.tell(), checksum))
    count = (path.stat().st_size - _SEAL) // dtype.itemsize
    return np.memmap(path, dtype, "r", shape=count) if count else np.empty(0, dtype)


def _is_whole(path: Path) -> bool:
    if not path.is_file():
        return False
    size, checksum = path.stat().st_size - _SEAL, 0
    with path.open("rb") as file:
        while (left := size - file.tell()) > 0 and (content := file.read(min(left, 2**20))):
            checksum = zlib.crc32(content, checksum)
        return size >= 0 and file.read() == _seal(size, checksum)


def _seal(size: int, checksum: int) -> bytes:
    # The size is inverted, or twelve zeros would pass for a whole file of no tokens.
    return (~size).to_bytes(8, signed=True) + checksum.to_bytes(4)


@contextmanager
def _filling(path: Path) -> Iterator[Path]:
    try:
        with replacing(path) as scratch:
            yield scratch
    except WriteError as error:
        raise OSError(f"{error} XDG_CACHE_HOME says where this cache is.") from error


def _place(key: object, suffix: str) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return home / "odeformer" / (hashlib.sha256(repr(key).encode()).hexdigest()[:32] + suffix)
