"""What the text models share."""

import math
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from odeformer import internals
from odeformer.errors import UsageError
from odeformer.export.signature import Inputs, Signature
from odeformer.files.safe import write_text
from odeformer.integrate.solver import Solver
from odeformer.tasks.common.model import Model
from odeformer.tasks.text.config import HEAD_ACTIVATIONS, TokenConfig
from odeformer.tasks.text.tokens.conventions import Conventions
from odeformer.tasks.text.tokens.tokenizer import Tokenizer
from odeformer.transformer.masks import as_mask
from odeformer.transformer.modes import without_dropout
from odeformer.transformer.products import Linear, linear
from odeformer.transformer.saving import CONFIG, TOKENIZER

_SCALE = 0.02  # of the stored vectors: small, so that Adam's steps move them far


class TextIds(NamedTuple):
    rows: list[list[int]]
    cut: list[int]  # the rows that hold only a part of their text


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
        self.check_shapes(ids, keep)
        self._check_values(ids, keep)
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

    def check_shapes(self, ids: Tensor, keep: Tensor | None = None) -> None:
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

    def _check_values(self, ids: Tensor, keep: Tensor | None) -> None:
        if torch.compiler.is_compiling() or internals.batching() or ids.is_meta or not ids.numel():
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
        self.project = Linear(dim, dim) if projects else nn.Identity()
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


def _mean(states: Tensor, chosen: Tensor) -> Tensor:
    """(batch, dim), of the states (batch, tokens, dim) that are true in `chosen`."""
    return (states * chosen[..., None]).sum(1) / chosen.sum(1, keepdim=True).clamp(min=1)


def _first(states: Tensor, real: Tensor) -> Tensor:
    return _mean(states, real & (real.long().cumsum(1) == 1))


def _last(states: Tensor, real: Tensor) -> Tensor:
    return _mean(states, real & (real.long().cumsum(1) == real.sum(1, keepdim=True)))


POOLINGS = {"mean": _mean, "first": _first, "last": _last}


class TextModel(Model):
    """An embedding, a solve and a norm.

    Attributes:
        window: With rotary positions, how far a token sees: no further than it did in training.
        ends_texts: Whether each text needs the end token, even where a converted model has none.
        masks: Each mask of the call, with the ids that it covers.
    """

    ends_texts: ClassVar[bool] = False
    masks: ClassVar[dict[str, str]] = {"attention_mask": "ids"}

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        config, inner = self.config, self.encoder.config
        self.context = config.context
        self.window = config.context if inner.rotary and config.sliding else None
        entry, last = self.end_norms()
        positions = None if inner.rotary else self.context
        self.embedding = Embedding(
            config.vocab_size, positions, inner.dim, entry, inner.dropout, config.token_types
        )
        self.norm = last  # a checkpoint's optimiser state follows this order

    @property
    def conventions(self) -> Conventions | None:
        """Those of a converted model. Without a tokenizer, it has only those of generating."""
        if self.tokenizer is None and self.origin:
            return Conventions(**self.origin.get("generation", {}))
        return self.tokenizer and self.tokenizer.conventions

    @property
    def longest(self) -> int:
        """The most tokens of a text that are read. A converted model's window may slide on."""
        longest = (self.conventions and self.conventions.longest) or self.context
        return longest if self.window else min(longest, self.context)

    def encode(
        self, ids: Tensor, attention_mask: Tensor | None = None, *, solver: Solver | None = None
    ) -> Tensor:
        """The tokens' final states, (batch, tokens, dim)."""
        return self.norm(self._states(self.encoder, ids, attention_mask, solver=solver))

    def _states(
        self, part: Callable[..., Tensor], ids: Tensor, mask: Tensor | None, **more: Any
    ) -> Tensor:
        """A transformer's output for the ids, through the window where they may outgrow it."""
        x, window, visible = self.embedding(ids, mask), self.window, mask
        if window and (internals.exporting() or ids.shape[1] > window):  # an export has any length
            real = _real(ids, mask)
            positions = real.long().cumsum(1)
            queries, keys = positions[:, :, None], positions[:, None]
            near = (keys > queries - window) & (keys < queries + window)
            visible = near & real[:, None] & real[..., None]
        x = part(x, visible, **more)
        if window and mask is not None:  # the two kinds of mask differ only at padding
            return torch.where(mask.bool()[..., None], x, 0)
        return x

    def pooled(self, ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """A vector for each text, (batch, dim), from its real tokens' states without dropout."""
        with without_dropout(self.modules()):
            return self._pooled(ids, attention_mask)

    def _pooled(self, ids: Tensor, mask: Tensor | None) -> Tensor:
        vectors = POOLINGS[self.config.pooling](self.encode(ids, mask), _real(ids, mask))
        return F.normalize(vectors) if self.config.unit_vectors else vectors

    def preprocess(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Texts as a batch of ids and its mask, read as they were in training."""
        rows, _ = self.text_ids([texts] if isinstance(texts, str) else texts)
        return ids_and_mask(padded(rows).to(self.embedding.tokens.device))

    def text_ids(self, texts: Sequence[str], may_cut: bool = True) -> TextIds:
        tokenizer = self.require_tokenizer()
        tokenizer.require_readable(map(str.strip, texts), "the input")
        return sentence_ids(tokenizer, texts, self.longest, "the input", self.ends_texts, may_cut)

    def export_signature(self) -> Signature:
        def sample(batch: int, tokens: int) -> Inputs:
            """The second row ends in padding."""
            ids, masks, generator = {}, {}, torch.Generator().manual_seed(batch)
            for n, (mask, name) in enumerate(self.masks.items()):
                shape = batch, min(tokens + n, self.config.context)
                ids[name] = torch.randint(self.config.vocab_size, shape, generator=generator)
                masks[mask] = torch.ones(shape, dtype=torch.long)
                masks[mask][1:2, 1 + shape[1] // 2 :] = 0
            return ids | masks

        several = len(self.masks) > 1
        lengths = {ids: f"{ids}_tokens" if several else "tokens" for ids in self.masks.values()}
        lengths |= {mask: lengths[ids] for mask, ids in self.masks.items()}
        free_axes = {name: {0: "batch", 1: length} for name, length in lengths.items()}
        return Signature(sample=sample, free_axes=free_axes, masks=self.masks)

    def write_files(self, folder: Path) -> None:
        super().write_files(folder)
        if self.tokenizer is not None:
            write_text(folder / TOKENIZER, self.tokenizer.to_json())

    def read_files(self, folder: Path, described: dict[str, Any]) -> None:
        super().read_files(folder, described)
        if not described.get("tokenizer"):
            return
        stored = described.get("conventions")
        try:
            conventions = Conventions(**stored) if stored else None
        except (TypeError, ValueError) as error:
            raise UsageError(f"{folder / CONFIG} does not describe a model: {error}") from None
        self.tokenizer = Tokenizer.stored(folder / TOKENIZER, conventions)

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise UsageError("The model has no tokenizer to read text with. Give it ids.")
        return self.tokenizer


class TokenModel(TextModel):
    """A text model with logits over the vocabulary for each token."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.head = TokenHead(self.config, self.encoder.config.dim)

    def forward(self, ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Logits (batch, tokens, vocabulary) for token ids (batch, tokens)."""
        return self.head(self.encode(ids, attention_mask), self.embedding)

    def text_logits(self, states: Tensor) -> Tensor:
        """With no chance for a token that stands for no text, unless the model is converted."""
        logits = self.head(states, self.embedding)
        if self.tokenizer is not None and self.conventions is None:
            logits[:, self.tokenizer.special_ids] = -math.inf
        return logits


def sentence_ids(
    tokenizer: Tokenizer,
    texts: Sequence[str],
    longest: int,
    source: str,
    ended: bool = False,
    may_cut: bool = True,
) -> TextIds:
    """Each text's tokens and the end token, cut to the `longest` that is read.

    A converted model's texts get its own prompt and special tokens instead, and the end token only
    if they must be `ended`.
    """
    frame = tokenizer.conventions or Conventions(after=[tokenizer.end_id])
    before, after = frame.before, frame.after
    if ended and after[-1:] != [tokenizer.end_id]:
        after = [*after, tokenizer.end_id]
    texts = [frame.prompt + text if tokenizer.conventions else text.strip() for text in texts]
    room = max(0, longest - len(before) - len(after))
    rows = tokenizer.encode_cut(texts, room + 1, frame.truncation_side)
    long = [n for n, row in enumerate(rows) if len(row) > room]
    if long and not may_cut:
        raise UsageError(
            f"Text {long[0] + 1} of {source} is longer than the context of {longest} tokens. Split "
            "it into sentences, or train with a longer --data.context."
        )
    if long:
        warnings.warn(
            f"Cut {len(long)} of {len(rows)} texts in {source} to the context of {longest} tokens. "
            "To keep more, train with a longer --data.context.",
            stacklevel=3,
        )
    for n in long:
        del rows[n][0 if frame.truncation_side == "left" else -1]
    return TextIds([[*before, *row, *after][:longest] or [tokenizer.end_id] for row in rows], long)


def _real(ids: Tensor, mask: Tensor | None) -> Tensor:
    return (torch.ones_like(ids) if mask is None else mask).bool()


def padded(rows: Sequence[Sequence[int]], side: str = "right") -> Tensor:
    """One tensor, in which -1 is padding."""
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=-1, padding_side=side)


def ids_and_mask(ids: Tensor) -> tuple[Tensor, Tensor]:
    """Ids in which a negative one is padding, as valid ids and a mask."""
    return ids.clamp(min=0), ids >= 0
