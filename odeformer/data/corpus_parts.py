"""Which stretch of a text is held out, given what a run trained on."""

import hashlib
import itertools
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from odeformer.data.base import Seen
from odeformer.data.splitting import marks_of
from odeformer.errors import UsageError
from odeformer.inputs.text import pieces

_SAMPLE = 2_000_000  # characters of the training text by whose sentences it is known again
_SENTENCE_END = re.compile(r"[\n.。]")
_SHORTEST = 20  # characters; shorter sentences recur by chance
_MOSTLY_NEW, _FEW = 0.2, 10  # a text may share this share of its sentences, or this many


class Span(NamedTuple):
    path: Path
    encoding: str
    start: int  # in characters
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    def pieces(self) -> Iterator[str]:
        return pieces(*self)

    def signature(self) -> np.ndarray:
        """Its length and a digest."""
        digest = hashlib.blake2b(digest_size=8)
        for piece in self.pieces():
            digest.update(piece.encode())
        return np.array([self.length, int.from_bytes(digest.digest())], np.uint64)

    def matches(self, signature: np.ndarray | None) -> bool:
        if signature is None or self.start < 0 or self.length != int(signature[0]):
            return False
        return np.array_equal(self.signature(), signature)


def seen_in(spans: dict[str, Span]) -> Seen:
    train = spans["train"]
    sample = itertools.islice(train.pieces(), 0, None, _stride(train.length))
    signatures = {part: span.signature() for part, span in spans.items()}
    return signatures | {"sentences": _sentences(sample)}


def unseen(whole: Span, saw: Seen) -> Span:
    """All of a new text. Of the run's own, what follows the training text."""
    if "sentences" not in saw or any(whole.matches(saw.get(part)) for part in ("val", "test")):
        return whole
    trained, held = int(saw["train"][0]), int(saw["val"][0])
    end = whole.start + trained
    if end < whole.stop and whole._replace(stop=end).matches(saw["train"]):
        return whole._replace(start=end)
    ours = _sentences(whole.pieces())
    shared = len(np.intersect1d(ours, saw["sentences"]))
    share = max(
        shared * _stride(trained) / max(1, len(ours)), shared / max(1, len(saw["sentences"]))
    )
    few = shared <= min(_FEW, max(1, len(ours) // 2))  # as a title or a licence may be
    if not whole.matches(saw["train"]) and (share <= _MOSTLY_NEW or few):
        if share > _MOSTLY_NEW:
            warnings.warn(
                f"The run trained on sentences of {whole.path}, which flatters the score.",
                stacklevel=2,
            )
        return whole
    if held <= whole.length and (tail := whole._replace(start=whole.stop - held)).matches(
        saw["val"]
    ):
        return tail
    raise UsageError(
        f"{whole.path} holds text that the run or its --init trained on, and no part of it is "
        "known to be held out. Put new text in a file of its own: to score, or as valid.txt."
    )


def _stride(length: int) -> int:
    return length // _SAMPLE + 1


def _sentences(texts: Iterable[str]) -> np.ndarray:
    found = (sentence for text in texts for sentence in _SENTENCE_END.split(text))
    return np.unique(marks_of(sentence for sentence in found if len(sentence) >= _SHORTEST))
