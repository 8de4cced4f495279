"""Training a translator."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, ClassVar

import torch.nn.functional as F
from sacrebleu.metrics import BLEU

from odeformer.data.parallel_text import ParallelText
from odeformer.models.text import ids_and_mask
from odeformer.models.translator import Translator
from odeformer.training.bleu import tokenizer_for
from odeformer.training.model_task import COMMON_DEFAULTS, task_keywords
from odeformer.training.task import Figures
from odeformer.training.text_task import TextTask, tensors_of

_SMOOTHING = 0.1  # of the labels, in training only
_TEST_BEAM = 4  # validation, which runs often, is greedy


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

    def step(self, batch: Any) -> Figures:
        source, target = tensors_of(batch[:2], (2,), "(source, target)")
        source, source_mask = ids_and_mask(source)
        target, scored = ids_and_mask(target)
        earlier = F.pad(target[:, :-1], (1, 0), value=self.model.end_id)
        return self.token_figures(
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
        score = BLEU(force=True, tokenize=self._words_by(wanted, testing)).corpus_score(
            found, [wanted]
        )
        counts = [*score.counts, *score.totals, score.sys_len, score.ref_len]
        self._totals.update({f"bleu {n}": count for n, count in enumerate(counts)})

    def _words_by(self, wanted: list[str], testing: bool) -> str:
        """One tokenizer for a whole evaluation, chosen from all its targets if we have them."""
        if "bleu 0" not in self._totals:
            data = self.trainer.datamodule  # type: ignore[attr-defined]
            if isinstance(data, ParallelText):
                wanted = [
                    t for _, t in data.examples("test" if testing and data.has_test else "val")
                ]
            self._bleu_tokenizer = tokenizer_for(wanted)
        return self._bleu_tokenizer

    def _text(self, ids: list[int]) -> str:
        """Without a tokenizer, each id counts as a word."""
        if self.model.tokenizer is None:
            return " ".join(str(n) for n in ids if n != self.model.end_id)
        return self.model.tokenizer.decode(ids)

    def _summary(self, part: str, totals: Counter[str]) -> dict[str, float]:
        counts = [round(totals.pop(f"bleu {n}")) for n in range(10)]
        score = BLEU.compute_bleu(counts[:4], counts[4:8], counts[8], counts[9], "exp")
        return super()._summary(part, totals) | {"bleu": score.score}
