"""Training a translator."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric

from odeformer.tasks.common.task import COMMON_DEFAULTS, task_keywords
from odeformer.tasks.text.model import ids_and_mask
from odeformer.tasks.text.task import TextTask, tensors_of
from odeformer.tasks.text.translation.bleu import Bleu
from odeformer.tasks.text.translation.data import ParallelText
from odeformer.tasks.text.translation.model import Translator
from odeformer.training.task import Metrics, parts_of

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
    defaults: ClassVar[Mapping[str, Any]] = {
        **COMMON_DEFAULTS,
        "dim": 128,
        "heads": 4,
        "depth": 3,
        "dropout": 0.05,
        "rotary": 10_000.0,
        "convolution": 3,
        "lr": 8e-3,
    }

    @task_keywords(model_class, defaults)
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

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> list[str]:
        """The translation of each source."""
        return self._translations(parts_of(batch)[0], _TEST_BEAM)

    def configure_metrics(self) -> dict[str, Metric]:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(data, ParallelText):
            return {"bleu": Bleu()}
        part = "test" if self.trainer.testing and data.has_test else "val"
        return {"bleu": Bleu([target for _, target in data.examples(part)])}

    def metric_inputs(self, batch: Any, result: Metrics) -> tuple[Any, ...]:
        found = self._translations(batch[0], _TEST_BEAM if self.trainer.testing else 1)
        if len(batch) > 2 and self.model.tokenizer is not None:
            return found, list(batch[2])
        return found, [self._text(row[row >= 0].tolist()) for row in batch[1]]

    def _translations(self, source: Tensor, beam: int) -> list[str]:
        return [self._text(ids) for ids in self.model.search(*ids_and_mask(source), beam)]

    def _text(self, ids: list[int]) -> str:
        """Without a tokenizer, each id counts as a word."""
        if self.model.tokenizer is None:
            return " ".join(str(n) for n in ids if n != self.model.end_id)
        return self.model.tokenizer.decode(ids)
