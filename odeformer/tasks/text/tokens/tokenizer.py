"""Turning text into token ids and back, on the tokenizers library."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from odeformer.errors import UsageError
from odeformer.files.report import listed
from odeformer.tasks.text.tokens.conventions import Conventions
from odeformer.tasks.text.tokens.spelling import Speller
from odeformer.tasks.text.tokens.stream import TextStream

MASK, END = "[MASK]", "[END]"
_OTHER_NAMES = {MASK: ("<mask>",), END: ("<|endoftext|>", "</s>", "[SEP]", "<eos>")}
_ROLES = {MASK: ("mask_token",), END: ("sep_token", "eos_token")}
_SMALLEST_BPE = 256 + 2  # every byte, and the two special tokens
# Learning a merge costs each word's length, which in text without spaces has no bound.
_UP_TO_A_LONG_WORD = re.compile(r".*?(?:\S{64}|\s{64})|.+", re.DOTALL)
_CHARACTERS_A_TOKEN = 64  # seldom more
_BATCH = 4096  # texts at a time, since the library's encodings are large


class Tokenizer:
    """Text that spells a special token, such as `[END]`, is encoded as the text that it is.

    A converted model's tokenizer, which has `conventions`, is left as that model knows it instead:
    it reads special tokens in a text, and gets none added.

    Attributes:
        vocab_size: One more than the highest id.
        special_ids: The tokens that stand for no text.
        mask_id: Hides a token from a masked language model.
        end_id: Ends a sentence, and starts a translation.
    """

    def __init__(self, inner: tokenizers.Tokenizer, conventions: Conventions | None = None) -> None:
        inner.no_padding()
        inner.no_truncation()
        inner.encode_special_tokens = conventions is None
        self._inner, self.conventions = inner, conventions
        self.mask_id, self.end_id = self._special_id(MASK), self._special_id(END)
        self.vocab_size = max(inner.get_vocab().values()) + 1
        self.special_ids = sorted(self._special_tokens().values())

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), (self._inner, self.conventions)  # the library forgets how to read [END]

    def _special_tokens(self) -> dict[str, int]:
        added = self._inner.get_added_tokens_decoder()
        return {token.content: n for n, token in added.items() if token.special}

    def _special_id(self, name: str) -> int:
        known = self._special_tokens()
        roles = self.conventions.tokens if self.conventions else {}
        for other in (*map(roles.get, _ROLES[name]), name, *_OTHER_NAMES[name]):
            if other in known:
                return known[other]
        if self.conventions:  # its model has no vector for a new token
            return max(known.values() or self._inner.get_vocab().values())
        self._inner.add_special_tokens([name])
        return self._special_id(name)

    @classmethod
    def characters(cls, texts: Iterable[str]) -> Self:
        """A token for each character of the texts. Any other is spelled in bytes."""
        alphabet: set[str] = set()
        for text in texts:
            alphabet.update(unicodedata.normalize("NFC", text))
        spare_bytes = [f"<0x{n:02X}>" for n in range(256) if n > 127 or chr(n) not in alphabet]
        vocabulary = {token: n for n, token in enumerate(sorted(alphabet) + spare_bytes)}
        inner = tokenizers.Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
        inner.normalizer = normalizers.NFC()
        inner.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
        return cls(inner)

    @classmethod
    def bpe(cls, texts: Iterable[str], vocab_size: int) -> Self:
        """Byte-level pair encoding."""
        if vocab_size < _SMALLEST_BPE:
            raise UsageError(
                f"bpe needs a vocab_size of {_SMALLEST_BPE} or more, not {vocab_size}."
            )
        inner = tokenizers.Tokenizer(models.BPE())
        inner.normalizer, inner.decoder = normalizers.NFC(), decoders.ByteLevel()
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size - 2,
            min_frequency=2,
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        pieces = (piece for text in texts for piece in _UP_TO_A_LONG_WORD.findall(text))
        inner.train_from_iterator(pieces, trainer)
        return cls(inner)

    @classmethod
    def stored(cls, path: Path, conventions: Conventions | None = None) -> Self:
        content = path.read_bytes()
        try:
            return cls(tokenizers.Tokenizer.from_buffer(content), conventions)
        except ValueError as error:
            raise UsageError(f"{path} is damaged, or not a tokenizer.json ({error}).") from None

    def to_json(self) -> str:
        return self._inner.to_str()

    def encode(self, text: str) -> list[int]:
        self.require_readable([text], "the text")
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Unlike `encode`, it takes for granted that it can spell them."""
        try:
            encoded = self._inner.encode_batch_fast(list(texts), add_special_tokens=False)
        except TypeError:
            raise UsageError("Each text must be a str of valid Unicode.") from None
        return [encoding.ids for encoding in encoded]

    def encode_cut(self, texts: Sequence[str], count: int, side: str) -> list[list[int]]:
        """At most `count` tokens of each text. What is cut off on the right takes no time."""
        rows = []
        for first in range(0, len(texts), _BATCH):
            batch = texts[first : first + _BATCH]
            if side == "left":
                rows += [ids[-count:] for ids in self.encode_batch(batch)]
                continue
            starts = [visible_start(text, count) for text in batch]
            for text, start, ids in zip(batch, starts, self.encode_batch(starts), strict=True):
                if len(ids) <= count and start != text:  # its tokens are longer than usual
                    ids = self.encode_batch([text])[0]
                rows.append(ids[:count])
        return rows

    def framed(self, ids: Sequence[int]) -> list[int]:
        """A text's ids, between the special tokens that a converted model puts around each."""
        frame = self.conventions or Conventions()
        return [*frame.before, *ids, *frame.after]

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens are left out."""
        return self._inner.decode([int(n) for n in ids])

    def stream(self, earlier: Sequence[int]) -> TextStream:
        """A function that gives the text which each further token completes."""
        return TextStream(self._inner, earlier, holds_bytes=self.conventions is not None)

    @property
    def joins_spaces(self) -> bool:
        """Whether the space before a word belongs to the word's token."""
        return self._inner.pre_tokenizer is not None

    @property
    def kind(self) -> str:
        if self.conventions:
            return "converted"
        return "bpe" if self.joins_spaces else "char"

    @cached_property
    def _speller(self) -> Speller:
        return Speller(self._inner)

    def unknown(self, text: str) -> list[str]:
        """The characters or words of `text` that it cannot spell."""
        return sorted(self._speller.count_unknown([text])[0])

    def require_readable(self, texts: Iterable[str], source: str) -> None:
        """A converted model has learned its unknown token, and reads as its original does."""
        if self.conventions is None:
            self.require_known(texts, source)

    def require_known(self, texts: Iterable[str], source: str, allowed_share: float = 0) -> None:
        unknown, total = self._speller.count_unknown(texts)
        if unknown.total() > allowed_share * total:
            raise UsageError(
                f"The model's tokenizer cannot spell {unknown.total():,} of the {total:,} tokens "
                f"of {source}: {listed(list(unknown))}. Replace them, or use a model that reads "
                "any text, as a new one does with --data.tokenizer char or bpe."
            )


def visible_start(text: str, context: int) -> str:
    """As much of a text as a model with that context is likely to see, and more."""
    return text[: (context + 1) * _CHARACTERS_A_TOKEN]
