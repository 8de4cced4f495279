"""What the text models share, and the classifier."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.fields.products import linear
from odeformer.fields.scope import as_mask
from odeformer.inputs.tokenizer import Tokenizer
from odeformer.models.base import Model, end_norms
from odeformer.models.transformer import ODETransformer

_SCALE = 0.02  # of the stored vectors: small, so that Adam's steps move them far


class Embedding(nn.Module):
    """Tokens and their positions, through `norm`. Padding on either side takes no position."""

    def __init__(
        self, vocab_size: int, context: int, dim: int, norm: nn.Module, dropout: float
    ) -> None:
        super().__init__()
        self.tokens = nn.Parameter(_SCALE * torch.randn(vocab_size, dim))
        # Waves to start from, since on them "the token before" is a linear map.
        angles = torch.arange(context)[:, None] * 1000 ** -(torch.arange(dim) // 2 * 2 / dim)
        self.positions = nn.Parameter(_SCALE * (angles + torch.arange(dim) % 2 * math.pi / 2).sin())
        self.norm = norm
        self.dropout = nn.Dropout(dropout)

    def forward(self, ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        keep = as_mask("attention_mask", attention_mask)
        self._check(ids, keep)
        if keep is None:
            return self.at(ids, torch.arange(ids.shape[1], device=ids.device))
        return self.at(ids * keep, (keep.cumsum(1) - 1).clamp(min=0))

    def at(self, ids: Tensor, positions: Tensor) -> Tensor:
        x = F.embedding(ids, self.tokens) + F.embedding(positions, self.positions)
        return self.dropout(self.norm(x))

    def _check(self, ids: Tensor, keep: Tensor | None) -> None:
        if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.dtype not in (torch.int, torch.long):
            got = f"{ids.dtype} {tuple(ids.shape)}" if isinstance(ids, Tensor) else type(ids)
            raise UsageError(
                f"Token ids must be whole numbers of shape (batch, tokens), not {got}. "
                "model.tokenizer.encode turns a text into ids."
            )
        if keep is not None and keep.shape != ids.shape:
            raise UsageError(
                f"The mask has shape {tuple(keep.shape)}, but the ids have {tuple(ids.shape)}."
            )
        if torch.compiler.is_compiling() or not ids.numel():
            return
        longest = ids.shape[1] if keep is None else int(keep.sum(1).max())
        if longest > len(self.positions):
            raise UsageError(
                f"{longest} tokens are more than the model's context of {len(self.positions)}. "
                "Cut the input, or train with a longer --data.context."
            )
        low, high = map(int, (ids if keep is None else ids * keep).aminmax())
        if low < 0 or high >= len(self.tokens):
            raise UsageError(
                f"With vocab_size={len(self.tokens)}, ids go from 0 to {len(self.tokens) - 1}, "
                f"but these go from {low} to {high}. Use the model's own tokenizer."
            )


class TokenHead(nn.Module):
    """Logits over the vocabulary, from the embedding's own vectors."""

    def __init__(self, vocab_size: int, dim: int, plain: bool) -> None:
        super().__init__()
        # Without a projection, each token starts by predicting itself.
        self.project = nn.Identity() if plain else nn.Linear(dim, dim)
        self.bias = None if plain else nn.Parameter(torch.zeros(vocab_size))

    def forward(self, x: Tensor, embedding: Embedding) -> Tensor:
        return linear(self.project(x), embedding.tokens, self.bias)


class TextModel(Model):
    """An embedding, a solve and a norm. `own` are the settings that a subclass keeps."""

    def __init__(
        self,
        own: dict[str, Any],
        is_causal: bool,
        vocab_size: int,
        context: int,
        plain: bool = False,
        **transformer: Any,
    ) -> None:
        checks.whole("vocab_size", vocab_size, 2)
        checks.whole("context", context)
        super().__init__(vocab_size=vocab_size, context=context, plain=plain, **own, **transformer)
        self.context, self.plain = context, plain
        self.encoder = ODETransformer(causal=is_causal, **transformer)
        dim, dropout = self.encoder.dim, self.encoder.dropout
        entry, last = end_norms(plain, dim, transformer)
        self.embedding = Embedding(vocab_size, context, dim, entry, dropout)
        self.norm = last  # a checkpoint's optimiser state follows this order

    def encode(self, ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """The tokens' final states, (batch, tokens, dim)."""
        return self.norm(self.encoder(self.embedding(ids, attention_mask), attention_mask))

    def preprocess(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Texts as a batch of ids and its mask, read as they were in training."""
        texts = [texts] if isinstance(texts, str) else texts
        ids = padded(sentence_ids(self._tokenizer(), texts, self.context, "the input"))
        return ids_and_mask(ids.to(self.norm.weight.device))

    def _tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise UsageError("This model was trained on ids and has no tokenizer. Give it ids.")
        return self.tokenizer


class TextClassifier(TextModel):
    """Maps token ids (batch, tokens) to logits, through the mean of the real tokens' states."""

    task = "TextClassification"

    def __init__(self, *, num_classes: int, causal: bool, **settings: Any) -> None:
        checks.whole("num_classes", num_classes, 2)
        super().__init__({"num_classes": num_classes, "causal": causal}, causal, **settings)
        self.head = nn.Linear(self.encoder.dim, num_classes)

    def forward(self, ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        states = self.encode(ids, attention_mask)
        if attention_mask is None:
            return self.head(states.mean(1))
        keep = attention_mask[..., None].to(states.dtype)
        return self.head((states * keep).sum(1) / keep.sum(1).clamp(min=1))


def special_id(name: str, value: int | None, vocab_size: int) -> int:
    """By default the last id."""
    checks.whole("vocab_size", vocab_size, 2)
    if value is None:
        return vocab_size - 1
    checks.whole(name, value, 0)
    if value >= vocab_size:
        raise UsageError(f"{name} must be below vocab_size={vocab_size}, not {value}.")
    return value


def sentence_ids(
    tokenizer: Tokenizer, texts: Sequence[str], context: int, source: object
) -> list[list[int]]:
    """Each text's tokens and the end token, cut to the context."""
    rows = []
    for first in range(0, len(texts), 4096):  # the library's encodings are large
        rows += tokenizer.encode_batch([text.strip() for text in texts[first : first + 4096]])
    if cut := sum(len(row) >= context for row in rows):
        warnings.warn(
            f"Cut {cut} of {len(rows)} texts in {source} to the context of {context} tokens. "
            "To keep more, train with a longer --data.context.",
            stacklevel=3,
        )
    return [[*row[: context - 1], tokenizer.end_id] for row in rows]


def padded(rows: Sequence[Sequence[int]], side: str = "right") -> Tensor:
    """One tensor, in which -1 is padding."""
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=-1, padding_side=side)


def ids_and_mask(ids: Tensor) -> tuple[Tensor, Tensor]:
    """Ids in which a negative one is padding, as valid ids and a mask."""
    return ids.clamp(min=0), ids >= 0
