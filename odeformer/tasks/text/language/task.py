"""Training language models."""

import math
import random
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from odeformer.tasks.common.task import COMMON_DEFAULTS, task_keywords
from odeformer.tasks.text.language.data import TextCorpus
from odeformer.tasks.text.language.masked import MaskedLanguageModel
from odeformer.tasks.text.language.model import LanguageModel
from odeformer.tasks.text.looping import Rounds
from odeformer.tasks.text.model import ids_and_mask
from odeformer.tasks.text.task import TextTask, tensors_of
from odeformer.training.task import Metrics

_HIDDEN = 0.15  # the share of tokens that a masked model predicts, as in BERT


def _perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


def _mask_if_padded(keep: Tensor) -> Tensor | None:
    """Most windows hold no padding, and attention is faster without a mask."""
    return None if keep.all() else keep


class LanguageModeling(TextTask):
    """Predicts the next token. A batch is ids (batch, tokens + 1), or (inputs, targets).

    A negative id is padding.
    """

    model_class = LanguageModel
    metric = "perplexity"
    budget: ClassVar[Mapping[str, int]] = {"max_steps": 2000}
    defaults: ClassVar[Mapping[str, Any]] = {
        **COMMON_DEFAULTS,
        "dim": 160,
        "heads": 5,
        "depth": 4,
        "rotary": 10_000.0,
        "convolution": 3,
        "tied_head": False,
        "lr": 4e-3,
    }

    @task_keywords(model_class, defaults)
    def __init__(
        self,
        vocab_size: int | None = None,
        context: int | None = None,
        *,
        sandwich: int | None = None,
        **settings: Any,
    ) -> None:
        """By default a looped model has one `sandwich` layer on each side, and any other none."""
        if sandwich is None:
            sandwich = 0 if settings.get("rounds") is None else 1
        super().__init__(vocab_size=vocab_size, context=context, sandwich=sandwich, **settings)

    def step(self, batch: Any) -> Metrics:
        parts = tensors_of(batch, (1, 2), "ids, or (inputs, targets)")
        inputs, targets = parts if len(parts) == 2 else (parts[0][:, :-1], parts[0][:, 1:])
        ids, keep = ids_and_mask(inputs)
        mask, scored = _mask_if_padded(keep), keep & (targets >= 0)
        if (rounds := self._rounds()) is None:
            return self.token_metrics(lambda model: model.encode(ids, mask), targets, scored)
        states, counts = self.model.read(ids, mask, rounds)
        metrics = self.token_metrics(
            lambda model: states if model is self.model else model.encode(ids, mask),
            targets,
            scored,
        )
        mean = float(counts[scored].sum()) / max(1, metrics["count"])
        return metrics | {"rounds": mean, "nfe": mean * self.model.encoder.stats.nfe}

    def _rounds(self) -> Rounds | None:
        """The draw depends on the update alone, so all devices agree and a resume repeats it."""
        if not self.training or self.model.config.rounds is None:
            return self.model.rounds_for()
        drawn = random.Random(self.global_step).randint(1, self.model.config.rounds)
        return self.model.rounds_for(drawn, settle=0.0)

    def inputs_of(self, batch: Any) -> tuple[Any, ...]:
        parts = tensors_of(batch, (1, 2), "ids, or (inputs, targets)")
        overlaps = len(parts) == 1 and parts[0].shape[1] == self.model.context + 1
        return ids_and_mask(parts[0][:, :-1] if overlaps else parts[0])

    def inference_settings(self) -> dict[str, Any]:
        rounds = self.model.rounds_for()
        return {} if rounds is None else {"rounds": rounds.most, "settle": rounds.settle}

    def set_inference(self, **settings: Any) -> None:
        self.model.config = replace(self.model.config, **self.stored_inference(**settings))

    def summarise(self, means: dict[str, Any]) -> dict[str, Any]:
        results = means | {"perplexity": _perplexity(means["loss"])}
        if isinstance(data := self.trainer.datamodule, TextCorpus):  # type: ignore[attr-defined]
            tokens = data.tokens_per_word("test" if self.trainer.testing else "val")
            results["word_perplexity"] = _perplexity(means["loss"] * tokens)
        return results


class MaskedLanguageModeling(TextTask):
    """Predicts hidden tokens. A batch is ids (batch, tokens); a negative id is padding."""

    model_class = MaskedLanguageModel
    metric = "perplexity"
    budget: ClassVar[Mapping[str, int]] = {"max_steps": 2000}
    defaults: ClassVar[Mapping[str, Any]] = {
        **COMMON_DEFAULTS,
        "dim": 128,
        "heads": 4,
        "depth": 4,
        "rotary": 10_000.0,
        "convolution": 3,
        "lr": 6e-3,
    }

    @task_keywords(model_class, defaults)
    def __init__(
        self,
        vocab_size: int | None = None,
        context: int | None = None,
        mask_id: int | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(vocab_size=vocab_size, context=context, mask_id=mask_id, **settings)

    def step(self, batch: Any) -> Metrics:
        ids, keep = self.inputs_of(batch)
        choice, action, other = self._draws(ids)
        choice = choice.masked_fill(~keep, 1)
        hidden = keep & ((choice < _HIDDEN) | (choice == choice.amin(1, keepdim=True)))
        # Of the hidden tokens 80% are masked, 10% swapped and 10% left (Devlin et al., 2019).
        other = (other * self.model.config.vocab_size).to(ids.dtype)
        shown = torch.where(action < 0.8, self.model.mask_id, torch.where(action < 0.9, other, ids))
        inputs = torch.where(hidden, shown, ids), _mask_if_padded(keep)
        return self.token_metrics(lambda model: model.encode(*inputs), ids, hidden, accuracy=True)

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        return means | {"perplexity": _perplexity(means["loss"])}

    def inputs_of(self, batch: Any) -> tuple[Any, ...]:
        (ids,) = tensors_of(batch, (1,), "ids")
        if ids.shape[1] == self.model.context + 1:  # it overlaps the next window by one token
            ids = ids[:, 1:]
        return ids_and_mask(ids)

    def _draws(self, ids: Tensor) -> Tensor:
        """In evaluation a window seeds its own, so every evaluation hides the same tokens."""
        if self.training:
            return torch.rand(3, *ids.shape, device=ids.device)
        seeds = [zlib.crc32(row.tobytes()) for row in ids.cpu().numpy()]
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        draws = [torch.rand(3, ids.shape[1], generator=g) for g in generators]
        return torch.stack(draws, 1).to(ids.device)
