"""Finding the symbols that a tokenizer has no tokens for."""

import json
from collections import Counter
from collections.abc import Iterable

import tokenizers

_RAREST = "\x04\U0010fffd"  # a tokenizer that spells this has a token for each byte


class Speller:
    """It works on a copy with an unknown token: without one, BPE drops symbols unnoticed."""

    def __init__(self, inner: tokenizers.Tokenizer) -> None:
        stored = json.loads(inner.to_str())
        model = stored["model"]
        if model["type"] == "Unigram":
            self._unknown_id = model["unk_id"]
        else:
            name = model["unk_token"] = model["unk_token"] or "[UNK]"
            self._unknown_id = model["vocab"].setdefault(name, max(inner.get_vocab().values()) + 1)
        self._inner = tokenizers.Tokenizer.from_str(json.dumps(stored))
        self._inner.encode_special_tokens = inner.encode_special_tokens
        self._spells_all = _RAREST in self._inner.decode(self._inner.encode(_RAREST).ids)

    def count_unknown(self, texts: Iterable[str]) -> tuple[Counter[str], int]:
        """How often each symbol is unknown, and among how many tokens."""
        unknown, total = Counter[str](), 0
        if self._spells_all:
            return unknown, total
        own_name = self._inner.id_to_token(self._unknown_id)  # which a text may hold, as <unk>
        for text in texts:
            text = text.encode(errors="replace").decode()  # the library takes no lone surrogate
            encoded = self._inner.encode(text, add_special_tokens=False)
            total += len(encoded)
            for token, (start, stop) in zip(encoded.ids, encoded.offsets, strict=True):
                if token == self._unknown_id and text[start:stop].strip() != own_name:
                    unknown[text[start:stop]] += 1
        return unknown, total
