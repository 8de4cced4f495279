"""Keeping a corpus's tokenizer and tokens on disk, under names that follow from their content."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from odeformer.files.mapped import SharedArray
from odeformer.files.safe import WriteError, cache_folder, replacing, write_text
from odeformer.tasks.text.tokens.tokenizer import Tokenizer

_PIECES = 8  # encoded at a time


def fingerprint(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cached_tokenizer(key: object, train: Callable[[], Tokenizer]) -> Tokenizer:
    return Tokenizer.stored(_cached(key, lambda: [train().to_json().encode()]))


def cached_tokens(key: object, tokenizer: Tokenizer, pieces: Iterator[str]) -> SharedArray:
    """The tokens of `pieces`."""
    dtype = np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<u4")

    def encoded() -> Iterator[bytes]:
        while batch := list(itertools.islice(pieces, _PIECES)):
            yield from (np.array(ids, dtype).tobytes() for ids in tokenizer.encode_batch(batch))

    path = _cached((key, tokenizer.to_json(), tokenizer.conventions is None), encoded)
    return SharedArray.of_file(path, dtype, (path.stat().st_size // dtype.itemsize,))


def _cached(key: object, make: Callable[[], Iterable[bytes]]) -> Path:
    """The file for that key. It is made if it is missing, cut or damaged."""
    path = cache_folder() / hashlib.sha256(repr(key).encode()).hexdigest()[:32]
    seal = path.with_suffix(".sha256")
    if path.is_file() and seal.is_file() and seal.read_bytes() == fingerprint(path).encode():
        return path
    try:
        with replacing(path) as scratch, scratch.open("wb") as file:
            file.writelines(make())
        write_text(seal, fingerprint(path))
    except WriteError as error:
        raise OSError(f"{error} XDG_CACHE_HOME says where this cache is.") from error
    return path
