"""Turning text into token ids and back, on the tokenizers library."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from odeformer.errors import UsageError
from odeformer.inputs.chat import render
from odeformer.inputs.conventions import Conventions
from odeformer.inputs.stream import TextStream

UNKNOWN, MASK, END = "[UNK]", "[MASK]", "[END]"
TRAINED = ("char", "bpe")
_OTHER_NAMES = {MASK: ("<mask>",), END: ("<|endoftext|>", "</s>", "[SEP]", "<eos>")}
_ROLES = {MASK: ("mask_token",), END: ("sep_token", "eos_token")}
_SMALLEST_BPE = 256 + 2  # every byte, and the two special tokens
_LONG_RUN = re.compile(r"\S{64}|\s{64}")
_CHARACTERS_A_TOKEN = 64  # seldom more


class Tokenizer:
    """Text that spells a special token, such as `[END]`, is encoded as the text that it is.

    A pretrained model's tokenizer, which has `stop_ids`, is left as that model knows it instead:
    it reads special tokens in a text, and gets none added.

    Attributes:
        vocab_size: One more than the highest id.
        special_ids: The tokens that stand for no text.
        mask_id: Hides a token from a masked language model.
        end_id: Ends a sentence, and starts a translation.
        stop_ids: The tokens with which a pretrained model ends its text.
        conventions: How that model wants it used. Formats 1 and 2 store none.
    """

    def __init__(
        self,
        inner: tokenizers.Tokenizer,
        stop_ids: list[int] | None = None,
        conventions: Conventions | None = None,
    ) -> None:
        inner.no_padding()
        inner.no_truncation()
        self._inner, self.stop_ids, self.conventions = inner, stop_ids, conventions
        inner.encode_special_tokens = not self.pretrained
        self.mask_id, self.end_id = self._special(MASK), self._special(END)
        self.vocab_size = max(inner.get_vocab().values()) + 1
        added = inner.get_added_tokens_decoder()
        self.special_ids = sorted(n for n, token in added.items() if token.special)
        self._unknown_id = inner.token_to_id(getattr(inner.model, "unk_token", None) or UNKNOWN)

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), (self._inner, self.stop_ids)  # the library forgets how to read [END]

    @property
    def pretrained(self) -> bool:
        return self.stop_ids is not None

    def _special(self, name: str) -> int:
        added = self._inner.get_added_tokens_decoder()
        known = {token.content: n for n, token in added.items() if token.special}
        roles = self.conventions.tokens if self.conventions else {}
        for other in (*map(roles.get, _ROLES[name]), name, *_OTHER_NAMES[name]):
            if other in known:
                return known[other]
        if self.pretrained:  # its model has no vector for a new token
            return max(known.values() or self._inner.get_vocab().values())
        self._inner.add_special_tokens([name])
        return self._special(name)

    @classmethod
    def characters(cls, texts: Iterable[str]) -> Self:
        alphabet: set[str] = set()
        for text in texts:
            alphabet.update(unicodedata.normalize("NFC", text))
        vocabulary = {token: n for n, token in enumerate([*sorted(alphabet), UNKNOWN, MASK, END])}
        inner = tokenizers.Tokenizer(models.BPE(vocabulary, [], unk_token=UNKNOWN))
        inner.normalizer, inner.decoder = normalizers.NFC(), decoders.Fuse()
        inner.add_special_tokens([UNKNOWN, MASK, END])
        return cls(inner)

    @classmethod
    def bpe(cls, texts: Iterable[str], vocab_size: int) -> Self:
        """Byte-level pair encoding, to which no character is unknown."""
        if vocab_size < _SMALLEST_BPE:
            raise UsageError(
                f"bpe needs a vocab_size of at least {_SMALLEST_BPE}, not {vocab_size}. For a "
                "smaller vocabulary, use the tokenizer char."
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
        inner.train_from_iterator(_with_short_words(texts), trainer)
        return cls(inner)

    @classmethod
    def stored(
        cls, path: Path, stop_ids: list[int] | None = None, conventions: Conventions | None = None
    ) -> Self:
        try:
            return cls(tokenizers.Tokenizer.from_file(str(path)), stop_ids, conventions)
        except Exception as error:  # the library raises nothing narrower
            raise UsageError(
                f"{path} is missing, damaged or not a tokenizer.json ({error})."
            ) from None

    @classmethod
    def named(cls, name: str) -> Self:
        """From a file, a folder that holds `tokenizer.json`, or the Hugging Face Hub."""
        path = Path(name).expanduser()
        if path.exists() or path.suffix == ".json":
            return cls.stored(path / "tokenizer.json" if path.is_dir() else path)
        try:
            return cls(tokenizers.Tokenizer.from_pretrained(name))
        except Exception as error:
            raise UsageError(
                f"The tokenizer {name!r} is not char, bpe or a file, and the Hugging Face Hub did "
                f"not give it ({str(error).strip().splitlines()[0]}). Check the name, or download "
                "its tokenizer.json and give that file."
            ) from None

    def to_json(self) -> str:
        return self._inner.to_str()

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        try:
            encoded = self._inner.encode_batch_fast(list(texts), add_special_tokens=False)
        except TypeError:
            raise UsageError("Each text must be a str of valid Unicode.") from None
        return [encoding.ids for encoding in encoded]

    def encode_starts(self, texts: Sequence[str], count: int) -> list[list[int]]:
        """The first `count` tokens of each text, at a cost that the rest does not add to."""
        starts = [visible_start(text, count) for text in texts]
        rows = self.encode_batch(starts)
        for n, text in enumerate(texts):
            seen = len(starts[n])
            while len(rows[n]) <= count and seen < len(text):  # its tokens are longer than usual
                seen *= 4
                rows[n] = self.encode(text[:seen])
        return [row[:count] for row in rows]

    def framed(self, ids: Sequence[int]) -> list[int]:
        """A text's ids, between the special tokens that a pretrained model puts around each."""
        frame = self.conventions or Conventions()
        return [*frame.before, *ids, *frame.after]

    def chat(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """A conversation as the model reads it, up to the start of its reply."""
        if self.conventions is None or not self.conventions.chat_template:
            raise UsageError(
                "This model has no chat template, so it can only continue a text. Leave chat out, "
                "or convert an instruction-tuned model."
            )
        return render(self.conventions.chat_template, messages, self.conventions.tokens)

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens are left out."""
        return self._inner.decode([int(n) for n in ids])

    def decoder(self, earlier: Sequence[int]) -> TextStream:
        """A function that gives the text which each further token completes."""
        return TextStream(self._inner, earlier)

    def unfinished(self, ids: Sequence[int]) -> str:
        """The replacement marks at the text's end, which `decoder` holds back in hope of more."""
        stream = self.decoder(())
        for n in ids:
            stream(n)
        return stream.rest()

    def unknown(self, text: str) -> list[str]:
        """The characters of `text` that have no token. A vocabulary of words has no such thing."""
        if isinstance(self._inner.model, models.WordLevel | models.WordPiece):
            return []
        characters = sorted(set(unicodedata.normalize("NFC", text)))
        encoded = zip(characters, self.encode_batch(characters), strict=True)
        return [character for character, ids in encoded if self._unknown_id in ids]

    @property
    def joins_spaces(self) -> bool:
        """Whether the space before a word belongs to the word's token."""
        return self._inner.pre_tokenizer is not None


def visible_start(text: str, context: int) -> str:
    """As much of a text as a model with that context is likely to see, and more."""
    return text[: (context + 1) * _CHARACTERS_A_TOKEN]


def _with_short_words(texts: Iterable[str]) -> Iterator[str]:
    """Learning a merge costs each word's length, which in text without spaces has no bound."""
    for text in texts:
        start = 0
        for run in _LONG_RUN.finditer(text):
            yield text[start : run.end()]
            start = run.end()
        yield text[start:]
