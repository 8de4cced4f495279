"""Which stretch of a text is held out, given what a run trained on."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from odeformer.errors import UsageError
from odeformer.files.text import pieces
from odeformer.tasks.common.data import Seen
from odeformer.tasks.common.splitting import marks_of

_SAMPLE = 2_000_000  # characters' worth of its sentences, by which a training text is known again
_SENTENCE_END = re.compile(r"[\n.。]")
_SHORTEST = 20  # characters; shorter sentences recur by chance
_SHARED = 0.2  # of a text's sentences, up to which it counts as new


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

    def sentences(self, stride: int = 1) -> np.ndarray:
        """The marks of one in `stride`, chosen by content so that every passage has its share."""
        found = [marks_of([])]
        for text in self.pieces():
            marks = marks_of(one for one in _SENTENCE_END.split(text) if len(one) >= _SHORTEST)
            found.append(marks[marks % stride == 0])
        return np.unique(np.concatenate(found))

    def matches(self, signature: np.ndarray | None) -> bool:
        if signature is None or self.start < 0 or self.length != int(signature[0]):
            return False
        return np.array_equal(self.signature(), signature)


def seen_in(spans: dict[str, Span]) -> Seen:
    train = spans["train"]
    signatures = {part: span.signature() for part, span in spans.items()}
    return signatures | {"sentences": train.sentences(_stride(train.length))}


def unseen(whole: Span, saw: Seen) -> Span:
    """All of a new text. Of the run's own, what follows the training text."""
    if "sentences" not in saw or any(whole.matches(saw.get(part)) for part in ("val", "test")):
        return whole
    trained, held = int(saw["train"][0]), int(saw["val"][0])
    end = whole.start + trained
    if end < whole.stop and whole._replace(stop=end).matches(saw["train"]):
        return whole._replace(start=end)
    if not _was_trained_on(whole, saw):
        return whole
    if (tail := whole._replace(start=whole.stop - held)).matches(saw["val"]):
        return tail
    raise UsageError(
        f"{whole.path} holds text that the run or its --init trained on, and no part of it is "
        "known to be held out. Put new text in a file of its own: to score, or as valid.txt."
    )


def _was_trained_on(text: Span, saw: Seen) -> bool:
    """One shared sentence may be a title, and a few in a long text a licence."""
    ours, theirs = text.sentences(), saw["sentences"]
    shared = len(np.intersect1d(ours, theirs))
    much_of_ours = shared > 1 and shared * _stride(int(saw["train"][0])) > _SHARED * len(ours)
    much_of_theirs = shared > max(10, _SHARED * len(theirs))
    return much_of_ours or much_of_theirs or text.matches(saw["train"])


def _stride(length: int) -> int:
    return length // _SAMPLE + 1
