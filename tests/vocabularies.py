"""Tokenizers that cannot spell every text."""

import tokenizers
from tokenizers import decoders, models, pre_tokenizers


def only_characters(alphabet, unknown="[UNK]"):
    """As `char` was up to format 4. Without `unknown`, the library drops other characters."""
    vocabulary = {token: n for n, token in enumerate(sorted(set(alphabet)))}
    vocabulary |= {unknown: len(vocabulary)} if unknown else {}
    inner = tokenizers.Tokenizer(models.BPE(vocabulary, [], unk_token=unknown))
    inner.decoder = decoders.Fuse()
    inner.add_special_tokens([unknown] if unknown else [])
    return inner


def only_words(text):
    vocabulary = {token: n for n, token in enumerate(["<unk>", *sorted(set(text.split()))])}
    inner = tokenizers.Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return inner


def only_pieces(alphabet):
    pieces = [(piece, -1.0) for piece in ["<unk>", *sorted(set(alphabet))]]
    return tokenizers.Tokenizer(models.Unigram(pieces, unk_id=0))
