"""Showing text from users and files, whose control characters a terminal would obey."""

import re
from typing import Any, TextIO

# All but tab and line feed; those that turn the direction of writing; those that XML forbids.
_CONTROLS = re.compile(
    "[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
_BAR_MOVES = re.compile(r"\r|(\x1b\[A)+$")  # with which tqdm starts a write


def printable(text: str) -> str:
    """With control characters spelled as JSON does, so that a JSON document keeps its meaning."""
    return _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


class PrintableStream:
    """Makes all that is written `printable`. With `bars`, a progress bar can redraw itself.

    Attributes:
        raw: The stream itself, for colours of our own.
    """

    def __init__(self, raw: TextIO, bars: bool = False) -> None:
        self.raw, self.bars = raw, bars

    def write(self, text: str) -> int:
        moves = _BAR_MOVES.match(text) if self.bars else None
        start = moves.end() if moves else 0
        return self.raw.write(text[:start] + printable(text[start:]))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.raw, name)
