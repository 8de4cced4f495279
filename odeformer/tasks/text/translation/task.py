"""Training a translator."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from sacrebleu.metrics import BLEU

from odeformer.tasks.common.task import COMMON_DEFAULTS, task_keywords
from odeformer.tasks.text.model import ids_and_mask
from odeformer.tasks.text.task import TextTask, tensors_of
from odeformer.tasks.text.translation.bleu import tokenizer_for
from odeformer.tasks.text.translation.data import ParallelText
from odeformer.tasks.text.translation.model import Translator
from odeformer.training.task import Metrics

_SMOOTHING = 0.1  # of the labels, in training only
_TEST_BEAM = 4  # validation, which runs often, is greedy
_BLEU = "counts of BLEU"  # among an evaluation's totals


class Translation(TextTask):
    """Translates. A batch is (source, target): ids that end with `end_id`, then -1 as padding.

    A third entry may hold the targets as text, for BLEU. `depth` is that of each side.
    """

    model_class = Translator
    metric = "bleu"
    higher_is_better = True
    budget: ClassVar[Mapping[str, int]] = {"max_epochs": 10}
    _defaults: ClassVar[Mapping[str, Any]] = {
        **COMMON_DEFAULTS,
        "dim": 128,
        "heads": 4,
        "depth": 3,
        "dropout": 0.05,
        "rotary": 10_000.0,
        "convolution": 3,
        "lr": 8e-3,
    }

    @task_keywords(model_class, _defaults)
    def __init__(
        self,
        vocab_size: int | None = None,
        context: int | None = None,
        end_id: int | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(vocab_size=vocab_size, context=context, end_id=end_id, **settings)

    def step(self, batch: Any) -> Metrics:
        source, target = tensors_of(batch[:2], (2,), "(source, target)")
        source, source_mask = ids_and_mask(source)
        target, scored = ids_and_mask(target)
        earlier = F.pad(target[:, :-1], (1, 0), value=self.model.end_id)
        return self.token_metrics(
            lambda model: model.decode(source, earlier, source_mask, scored),
            target,
            scored,
            smoothing=_SMOOTHING * self.training,
        )

    def _add_batch(self, batch: Any, testing: bool) -> None:
        """BLEU is no mean, so its counts are summed: over batches, and then over devices."""
        super()._add_batch(batch, testing)
        beam = _TEST_BEAM if testing else 1
        found = [self._text(ids) for ids in self.model.search(*ids_and_mask(batch[0]), beam)]
        if len(batch) > 2 and self.model.tokenizer is not None:
            wanted = list(batch[2])
        else:
            wanted = [self._text(row[row >= 0].tolist()) for row in batch[1]]
        if _BLEU not in self._totals:
            self._bleu = BLEU(force=True, tokenize=tokenizer_for(self._references(wanted, testing)))
        score = self._bleu.corpus_score(found, [wanted])
        counts: Any = torch.tensor([*score.counts, *score.totals, score.sys_len, score.ref_len])
        self._totals[_BLEU] += counts

    def _references(self, first_batch: list[str], testing: bool) -> list[str]:
        """All those of the evaluation, if the data can give them."""
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(data, ParallelText):
            return first_batch
        part = "test" if testing and data.has_test else "val"
        return [target for _, target in data.examples(part)]

    def _text(self, ids: list[int]) -> str:
        """Without a tokenizer, each id counts as a word."""
        if self.model.tokenizer is None:
            return " ".join(str(n) for n in ids if n != self.model.end_id)
        return self.model.tokenizer.decode(ids)

    def _summary(self, part: str, totals: Counter[str]) -> dict[str, float]:
        *ngrams, found_length, wanted_length = torch.as_tensor(totals.pop(_BLEU)).tolist()
        score = BLEU.compute_bleu(ngrams[:4], ngrams[4:], found_length, wanted_length, "exp")
        return super()._summary(part, totals) | {"bleu": score.score}
