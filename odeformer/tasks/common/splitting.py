"""Choosing the examples to hold out."""

import hashlib
import unicodedata
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

_TENTH = 2**64 // 10


def marks_of(contents: Iterable[str | bytes]) -> np.ndarray:
    """64 bits for each content, the same on every machine. Stored runs depend on them.

    Texts that differ only in letter case or spacing get one mark.
    """
    digests = (hashlib.blake2b(_as_bytes(content), digest_size=8).digest() for content in contents)
    return np.frombuffer(b"".join(digests), "<u8")


def _as_bytes(content: str | bytes) -> bytes:
    if isinstance(content, bytes):
        return content
    text = unicodedata.normalize("NFC", content).casefold()
    if not text.isprintable() or "  " in text:  # a list of words is large
        text = " ".join(text.split())
    return text.strip().encode(errors="surrogatepass")


def by_content(
    marks: np.ndarray, classes: Sequence[Hashable], most: int | None = None
) -> np.ndarray:
    """Whether each example is held out: those in the lowest tenth of all marks, `most` at most.

    A class that would get none gives its lowest, and one that would keep none keeps its highest.
    """
    held = set(np.unique(marks[marks < _TENTH])[:most].tolist())
    members: dict[Hashable, set[int]] = {}
    for mark, name in zip(marks.tolist(), classes, strict=True):
        members.setdefault(name, set()).add(mark)
    held |= {min(own) for own in members.values() if held.isdisjoint(own)}
    held -= {max(own) for own in members.values() if own <= held}
    return np.isin(marks, np.fromiter(held, np.uint64))


def by_position(classes: Sequence[Hashable] | np.ndarray, share: float = 0.1) -> np.ndarray:
    """A fixed share of each class; at least one example, unless it is the only one.

    One more example redraws it, so it serves sets that never change.
    """
    held = np.zeros(len(classes), dtype=bool)
    members: dict[Hashable, list[int]] = {}
    for n in np.random.RandomState(0).permutation(len(classes)):  # frozen across NumPy releases
        members.setdefault(classes[n], []).append(n)
    for own in members.values():
        held[own[: min(max(1, round(share * len(own))), len(own) - 1)]] = True
    return held
