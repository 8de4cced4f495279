"""Reading text files. A byte-order mark and the kind of line end make no difference."""

import codecs
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from odeformer.errors import UsageError

_PIECE = 1 << 16  # characters
_LAST_WORD_END = re.compile(r".*\S(?=\s)", re.DOTALL)


@contextmanager
def opened(path: Path, encoding: str, flag: str = "--data.encoding") -> Iterator[TextIO]:
    try:
        codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    except LookupError:
        raise UsageError(
            f"{flag} {encoding} is unknown. Common ones are utf-8, cp1252 and utf-16."
        ) from None
    try:
        with path.open(encoding=codec) as file:
            yield file
    except UnicodeError as error:
        raise UsageError(
            f"{path} is not {encoding.upper()} text ({getattr(error, 'reason', error)}). Name its "
            f"encoding with {flag}, such as cp1252 or utf-16, or save it as UTF-8."
        ) from None


def read_lines(path: Path, encoding: str, flag: str = "--data.encoding") -> list[str]:
    """Each line without the space around it. Empty lines at the end are not counted."""
    with opened(path, encoding, flag) as file:
        text = file.read().rstrip()
    return [line.strip() for line in text.split("\n")] if text else []


def pieces(path: Path, encoding: str, start: int = 0, stop: int | None = None) -> Iterator[str]:
    """The characters from `start` to `stop` in bounded pieces, cut where a word ends."""
    position, rest = 0, ""
    with opened(path, encoding) as file:
        while (stop is None or position < stop) and (block := file.read(_PIECE)):
            rest += block[max(0, start - position) : None if stop is None else stop - position]
            position += len(block)
            if len(rest) >= _PIECE:
                words = _LAST_WORD_END.match(rest)
                cut = words.end() if words else len(rest)
                yield rest[:cut]
                rest = rest[cut:]
    if rest:
        yield rest
