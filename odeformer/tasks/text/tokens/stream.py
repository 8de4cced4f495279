"""Turning ids into text as they come."""

import re
from collections.abc import Sequence

import tokenizers

_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


class TextStream:
    """Called with each further id, it gives the text that no later id can change.

    A token's text depends on its neighbours, by spaces and by characters of several bytes, so new
    ids are decoded behind those of the last piece. One bad byte spoils its whole run of bytes, so
    to give exactly what `decode` does, it `holds_bytes` until their run ends.
    """

    def __init__(
        self, inner: tokenizers.Tokenizer, earlier: Sequence[int], holds_bytes: bool
    ) -> None:
        self._inner, self._holds_bytes = inner, holds_bytes
        self._shown: list[int] = list(earlier)
        self._held: list[int] = []

    def __call__(self, token: int) -> str:
        if not self._inner.decode([token, token]):  # a special token, which ends no run of bytes
            return ""
        self._held.append(token)
        if self._holds_bytes and _BYTE.fullmatch(self._inner.id_to_token(token) or ""):
            return ""
        piece = self.rest()
        if not piece or piece.endswith("\ufffd"):
            return ""
        self._shown, self._held = self._held, []
        return piece

    def rest(self) -> str:
        """What is held back in hope of more, with replacement marks for unfinished characters."""
        shown, whole = (self._inner.decode(self._shown + more) for more in ([], self._held))
        return whole[len(shown) :] if whole.startswith(shown) else self._inner.decode(self._held)
