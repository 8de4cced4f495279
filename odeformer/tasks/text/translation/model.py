"""An ODE encoder and an ODE decoder, with beam search."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from odeformer import checks
from odeformer.integrate.solver import Solver
from odeformer.tasks.text.config import TranslatorConfig
from odeformer.tasks.text.decoding import Decoder, evaluating
from odeformer.tasks.text.model import TextModel, TokenHead, ids_and_mask, padded
from odeformer.transformer.model import ODETransformer

_BATCH = 32  # sentences that are searched together
SPARE_TOKENS = 10  # of a target, beyond `length_ratio` times those of its source


class Translator(TextModel):
    """Both languages share one vocabulary. A target starts, and ends, with `end_id`."""

    task, pipeline = "Translation", "translation"
    config_class = TranslatorConfig
    ends_texts = True
    masks: ClassVar = {"source_mask": "source", "target_mask": "target"}

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.end_id = self.config.end_id
        inner = replace(self.encoder.config, causal=True, cross_attention=True)
        self.decoder = ODETransformer.from_config(inner, self.encoder.solver)
        self.target_norm = self.config.make_norm(inner.dim)
        self.head = TokenHead(self.config, inner.dim)

    def forward(
        self,
        source: Tensor,
        target: Tensor,
        source_mask: Tensor | None = None,
        target_mask: Tensor | None = None,
    ) -> Tensor:
        """Logits (batch, target tokens, vocabulary) for each target token's successor."""
        return self.head(self.decode(source, target, source_mask, target_mask), self.embedding)

    def decode(
        self, source: Tensor, target: Tensor, source_mask: Tensor | None, target_mask: Tensor | None
    ) -> Tensor:
        """The target tokens' final states."""
        context = self.encode(source, source_mask)
        states = self._states(
            self.decoder, target, target_mask, context=context, context_mask=source_mask
        )
        return self.target_norm(states)

    def translate(
        self, texts: str | Sequence[str], *, beam: int = 4, solver: Solver | None = None
    ) -> Any:
        """The translation of a sentence, or of each in a list. `beam=1` is greedy.

        `solver` serves this call alone.
        """
        if isinstance(texts, str):
            return self.translate([texts], beam=beam, solver=solver)[0]
        checks.whole("beam", beam)
        sources = self.text_ids(texts, may_cut=False).rows
        filled = [n for n, text in enumerate(texts) if text.strip()]
        filled.sort(key=lambda n: len(sources[n]))
        results = [""] * len(texts)
        for first in range(0, len(filled), _BATCH):
            batch = filled[first : first + _BATCH]
            ids = padded([sources[n] for n in batch]).to(self.embedding.tokens.device)
            targets = self.search(*ids_and_mask(ids), beam, solver=solver)
            for n, target in zip(batch, targets, strict=True):
                results[n] = " ".join(self.tokenizer.decode(target).split())
        return results

    def search(
        self, source: Tensor, source_mask: Tensor, beam: int, *, solver: Solver | None = None
    ) -> list[list[int]]:
        """For each source, the target ids of the highest mean log-probability that were found."""
        with evaluating(self):
            context = self.encode(source, source_mask, solver=solver).repeat_interleave(beam, 0)
            keep = source_mask.repeat_interleave(beam, 0)
            limits = (self.config.length_ratio * keep.sum(1)).ceil().long() + SPARE_TOKENS
            limits = limits.clamp(max=self.context)
            most = int(limits.max())
            decoder = Decoder(
                self.decoder, self.embedding, True, context, keep, most=most, solver=solver
            )
            ids = source.new_full((len(keep), 1), self.end_id)
            first_beams = beam * torch.arange(len(source), device=ids.device)[:, None]
            scores = context.new_full((len(source), beam), -math.inf, dtype=torch.float32)
            scores[:, 0] = 0  # the beams start alike, so only one may grow
            done, lengths = torch.zeros_like(limits, dtype=torch.bool), torch.zeros_like(limits)
            while not done.all():
                logits = self.head(self.target_norm(decoder.last(ids)), self.embedding)
                gains = logits.float().log_softmax(-1)
                gains[done] = -math.inf
                gains[done, self.end_id] = 0  # a finished beam keeps its place and its score
                totals = (scores.view(-1, 1) + gains).view(len(source), -1)
                scores, best = totals.topk(beam)
                rows = (first_beams + best // self.config.vocab_size).flatten()
                ids = torch.cat([ids[rows], best.view(-1, 1) % self.config.vocab_size], 1)
                lengths = lengths[rows] + ~done[rows]
                done = (ids[:, -1] == self.end_id) | (lengths >= limits) | scores.view(-1).isinf()
                if beam > 1:
                    decoder.reorder(rows)
            winners = first_beams[:, 0] + (scores / lengths.view_as(scores)).argmax(1)
        return [[n for n in row if n != self.end_id] for row in ids[winners].tolist()]
