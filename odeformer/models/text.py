"""What the text models share, and the classifier."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from odeformer import internals
from odeformer.errors import UsageError
from odeformer.fields.masks import as_mask
from odeformer.fields.products import linear
from odeformer.inputs.tokenizer import Tokenizer
from odeformer.internals import batching
from odeformer.models.base import Model
from odeformer.models.config import HEAD_ACTIVATIONS, TextClassifierConfig, TokenConfig

_SCALE = 0.02  # of the stored vectors: small, so that Adam's steps move them far


def _waves(context: int, dim: int) -> Tensor:
    """Positions to start from, since on them "the token before" is a linear map."""
    angles = torch.arange(context)[:, None] * 1000 ** -(torch.arange(dim) // 2 * 2 / dim)
    return (angles + torch.arange(dim) % 2 * math.pi / 2).sin()


class Embedding(nn.Module):
    """Tokens and their positions, through `norm`. Padding on either side takes no position.

    Without a `context` it has no positions, and so takes any number of tokens.
    """

    def __init__(
        self,
        vocab_size: int,
        context: int | None,
        dim: int,
        norm: nn.Module,
        dropout: float,
        types: int | None = None,
    ) -> None:
        super().__init__()
        self.tokens = nn.Parameter(_SCALE * torch.randn(vocab_size, dim))
        self.positions = None if context is None else nn.Parameter(_SCALE * _waves(context, dim))
        self.types = None if types is None else nn.Parameter(torch.zeros(types, dim))
        self.norm = norm
        self.dropout = nn.Dropout(dropout)

    def forward(self, ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        keep = as_mask("attention_mask", attention_mask)
        self._check(ids, keep)
        if keep is None:
            positions = torch.arange(ids.shape[1], device=ids.device)
        else:
            ids, positions = ids * keep, (keep.cumsum(1) - 1).clamp(min=0)
        return self.at(ids, positions)

    def at(self, ids: Tensor, positions: Tensor) -> Tensor:
        x = F.embedding(ids, self.tokens)
        if self.types is not None:
            x = x + self.types[0]
        if self.positions is not None:
            x = x + F.embedding(positions, self.positions)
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
        if torch.compiler.is_compiling() or batching() or ids.is_meta or not ids.numel():
            return  # their values cannot be read, and the lookup refuses any out of range
        longest = ids.shape[1] if keep is None else int(keep.sum(1).max())
        low, high = map(int, (ids if keep is None else ids * keep).aminmax())
        if self.positions is not None and longest > len(self.positions):
            raise UsageError(
                f"{longest} tokens are more than the model's context of {len(self.positions)}. "
                "Cut the input, or train with a longer --data.context."
            )
        if low < 0 or high >= len(self.tokens):
            raise UsageError(
                f"With vocab_size={len(self.tokens)}, ids go from 0 to {len(self.tokens) - 1}, "
                f"but these go from {low} to {high}. Use the model's own tokenizer."
            )


class TokenHead(nn.Module):
    """Logits over the vocabulary, from the embedding's vectors unless it has its own."""

    def __init__(self, config: TokenConfig, dim: int) -> None:
        super().__init__()
        # Without a projection, each token of a tied head starts by predicting itself.
        self.activation = config.head_activation
        projects = self.activation or config.head_projection
        self.project = nn.Linear(dim, dim) if projects else nn.Identity()
        self.norm = config.make_norm(dim) if self.activation else None
        count = config.vocab_size
        self.bias = nn.Parameter(torch.zeros(count)) if config.head_bias else None
        self.tokens = None if config.tied_head else nn.Parameter(_SCALE * torch.randn(count, dim))

    def forward(self, x: Tensor, embedding: Embedding) -> Tensor:
        vectors = embedding.tokens if self.tokens is None else self.tokens
        x = self.project(x)
        if self.activation is not None and self.norm is not None:
            x = self.norm(HEAD_ACTIVATIONS[self.activation](x))
        return linear(x, vectors, self.bias)


class DeepHead(nn.Linear):
    """Logits for classes, behind a square matrix and an activation."""

    def __init__(self, dim: int, classes: int, bias: bool, activation: str) -> None:
        super().__init__(dim, classes, bias)
        self.project, self.activation = nn.Linear(dim, dim), activation

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(HEAD_ACTIVATIONS[self.activation](self.project(x)))


class TextModel(Model):
    """An embedding, a solve and a norm."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.context, inner = self.config.context, self.encoder.config
        entry, last = self.end_norms()
        positions = None if inner.rotary else self.context
        self.embedding = Embedding(
            self.config.vocab_size,
            positions,
            inner.dim,
            entry,
            inner.dropout,
            self.config.token_types,
        )
        self.norm = last  # a checkpoint's optimiser state follows this order

    def encode(self, ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """The tokens' final states, (batch, tokens, dim)."""
        return self.norm(self._states(self.encoder, ids, attention_mask))

    @property
    def window(self) -> int | None:
        """With rotary positions, how far a token sees: no further than it did in training."""
        return self.context if self.embedding.positions is None else None

    @property
    def longest(self) -> int:
        """The most tokens of a text that are read. A converted model's window may slide on."""
        original = self.origin["config"] if self.origin and self.window else {}
        return max(self.context, original.get("max_position_embeddings", 0))

    def _states(self, part: nn.Module, ids: Tensor, mask: Tensor | None, *context: Any) -> Tensor:
        """A transformer's output for the ids, through the window where they may outgrow it."""
        x, window = self.embedding(ids, mask), self.window
        if window is None:
            return part(x, mask, *context)
        if internals.exporting() or ids.shape[1] > window:  # an export serves any length
            keep = (torch.ones_like(ids) if mask is None else mask).bool()
            positions = keep.long().cumsum(1)
            queries, keys = positions[:, :, None], positions[:, None]
            near = (keys > queries - window) & (keys < queries + window)
            x = part(x, near & keep[:, None] & keep[..., None], *context)
        else:
            x = part(x, mask, *context)
        # The two ways differ only at padding.
        return x if mask is None else torch.where(mask.bool()[..., None], x, 0)

    def pooled(self, ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """A vector for each text, (batch, dim), from its real tokens' final states."""
        states, pooling = self.encode(ids, attention_mask), self.config.pooling
        if attention_mask is None:
            vectors = states.mean(1) if pooling == "mean" else states[:, -(pooling == "last")]
        else:
            keep = attention_mask[..., None].long()
            if pooling != "mean":
                keep = keep * (keep.cumsum(1) == (1 if pooling == "first" else keep.sum(1, True)))
            keep = keep.to(states.dtype)
            vectors = (states * keep).sum(1) / keep.sum(1).clamp(min=1)
        return F.normalize(vectors) if self.config.unit_vectors else vectors

    def preprocess(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Texts as a batch of ids and its mask, read as they were in training."""
        texts, ended = [texts] if isinstance(texts, str) else texts, hasattr(self.config, "end_id")
        ids = padded(sentence_ids(self._tokenizer(), texts, self.longest, "the input", ended))
        return ids_and_mask(ids.to(self.embedding.tokens.device))

    def _tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise UsageError("This model was trained on ids and has no tokenizer. Give it ids.")
        return self.tokenizer


class TextClassifier(TextModel):
    """Maps token ids (batch, tokens) to logits, through each text's pooled vector.

    With `labels="numbers"` it gives (batch, 1), in the labels' own unit. Without classes, it
    gives the tokens' states.
    """

    task, pipeline = "TextClassification", "text-classification"
    config_class = TextClassifierConfig
    fixed: ClassVar[Mapping[str, Any]] = {"cross_attention": False}

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        dim, classes = self.encoder.config.dim, self.config.num_classes
        activation, bias = self.config.head_activation, self.config.pooling != "last"  # as in Llama
        self.head: nn.Module
        if not classes:  # BERT's pooler is only kept, for the way back to transformers
            self.head = nn.ModuleDict({"project": nn.Linear(dim, dim)} if activation else {})
        elif activation:
            self.head = DeepHead(dim, classes, bias, activation)
        else:
            self.head = nn.Linear(dim, classes, bias)

    def forward(self, ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        if not self.config.num_classes:
            return self.encode(ids, attention_mask)
        outputs = self.head(self.pooled(ids, attention_mask))
        if self.config.labels != "numbers":
            return outputs
        wide = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        return self.config.label_mean + self.config.label_scale * wide


def sentence_ids(
    tokenizer: Tokenizer, texts: Sequence[str], context: int, source: object, ended: bool = False
) -> list[list[int]]:
    """Each text's tokens and the end token, cut to the context.

    A pretrained model's texts get its own special tokens instead, and the end token only if they
    must be `ended`.
    """
    own = tokenizer.conventions
    before, after = (own.before, own.after) if own else ([], [])
    if (ended or not own) and after[-1:] != [tokenizer.end_id]:
        after = [*after, tokenizer.end_id]
    room, rows = max(0, context - len(before) - len(after)), []
    for first in range(0, len(texts), 4096):  # the library's encodings are large
        some = [text if own else text.strip() for text in texts[first : first + 4096]]
        rows += tokenizer.encode_starts(some, room + 1)
    if cut := sum(len(row) > room for row in rows):
        warnings.warn(
            f"Cut {cut} of {len(rows)} texts in {source} to the context of {context} tokens. "
            "To keep more, train with a longer --data.context.",
            stacklevel=3,
        )
    return [[*before, *row[:room], *after][:context] or [tokenizer.end_id] for row in rows]


def padded(rows: Sequence[Sequence[int]], side: str = "right") -> Tensor:
    """One tensor, in which -1 is padding."""
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=-1, padding_side=side)


def ids_and_mask(ids: Tensor) -> tuple[Tensor, Tensor]:
    """Ids in which a negative one is padding, as valid ids and a mask."""
    return ids.clamp(min=0), ids >= 0
