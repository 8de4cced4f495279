"""What one loader's batches add up to, in a validation or a test."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import lightning
from torchmetrics import Metric


class Evaluation:
    """The means of what `step` gives, and metrics over the whole data set."""

    def __init__(self, metrics: Mapping[str, Metric]) -> None:
        self.metrics = metrics
        self._totals: Counter[str] = Counter()

    def add_means(self, means: Mapping[str, Any]) -> None:
        """Each batch weighs by its `count`."""
        count = float(means["count"])
        sums = {name: float(mean) * count for name, mean in means.items()}
        self._totals.update(sums | {"count": count})

    def results(self, task: lightning.LightningModule) -> dict[str, Any]:
        """Over all devices, each of which must ask. A metric that gives a dict adds its entries."""
        totals: Any = dict(self._totals)
        if task.trainer.world_size > 1:
            gathered: Any = task.all_gather(totals)
            totals = {name: float(values.sum()) for name, values in gathered.items()}
        count = totals.pop("count")
        results = {name: total / count for name, total in totals.items()}
        for name, metric in self.metrics.items():
            value = metric.compute() if metric.update_called else {}
            results |= value if isinstance(value, Mapping) else {name: value}
        return {name: _plain(value) for name, value in results.items()}


def _plain(value: Any) -> Any:
    """A tensor becomes a number or a list."""
    return value.tolist() if hasattr(value, "tolist") else value
