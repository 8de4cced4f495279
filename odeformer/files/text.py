"""Reading text files. A byte-order mark and the kind of line end make no difference."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from odeformer.errors import UsageError

_PIECE = 1 << 16  # characters
_LAST_WORD_END = re.compile(r".*\S(?=\s)", re.DOTALL)
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@contextmanager
def opened(
    path: Path, encoding: str, flag: str = "--data.encoding", newline: str | None = None
) -> Iterator[TextIO]:
    with path.open("rb") as file, decoded(file, path, encoding, flag, newline) as text:
        yield text


@contextmanager
def decoded(
    file: Any, source: object, encoding: str, flag: str, newline: str | None
) -> Iterator[TextIO]:
    """The text of a stream of bytes, which stays open. A byte-order mark outranks `encoding`."""
    start = file.peek(4) if hasattr(file, "peek") else b""
    marked = [codec for mark, codec in _MARKS.items() if start.startswith(mark)]
    text = io.TextIOWrapper(file, [*marked, codec_of(encoding, flag)][0], newline=newline)
    for zeros, likely in (start[1:4:2], "utf-16-le"), (start[0:4:2], "utf-16-be"):
        if zeros == b"\0\0" and not text.encoding.startswith(("utf-16", "utf-32")):
            raise UsageError(f"{source} is not {encoding.upper()} text. Give {flag} {likely}.")
    try:
        yield text
    except UnicodeError as error:
        raise UsageError(
            f"{source} is not {encoding.upper()} text ({getattr(error, 'reason', error)}). Name "
            f"its encoding with {flag}, such as cp1252, or save it as UTF-8."
        ) from None
    finally:
        text.detach()


def codec_of(encoding: str, flag: str) -> str:
    try:
        "".encode(encoding)  # unlike the lookup, this refuses what is no encoding of text
        return codecs.lookup(encoding).name
    except LookupError:
        raise UsageError(
            f"{flag} {encoding} is unknown. Common ones are utf-8, cp1252 and utf-16."
        ) from None


def read_lines(path: Path, encoding: str, flag: str = "--data.encoding") -> list[str]:
    with opened(path, encoding, flag, newline="") as file:
        return lines_of(file.read())


def lines_of(text: str) -> list[str]:
    """Empty lines at the end are not counted. A carriage return inside a line is a space."""
    lines = with_line_feeds(text).replace("\r", " ").split("\n")
    while lines and not lines[-1].strip():
        lines.pop()
    return lines


def with_line_feeds(text: str) -> str:
    """A lone carriage return ends a line only where most lines end so."""
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n")
    if text.count("\r") > text.count("\n"):
        text = text.replace("\r", "\n")
    return text.replace("\n\ufeff", "\n")  # files that were joined each bring their mark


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
