"""The label of each series: a class or a number."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from odeformer.errors import UsageError
from odeformer.files import labels as cells
from odeformer.files.report import Report, listed
from odeformer.files.rows import is_number
from odeformer.tasks.common.data import class_numbers
from odeformer.tasks.common.spec import InputSpec
from odeformer.tasks.series.readings import TRAIN, Readings

_MOST_NUMBERED_CLASSES = 20


def kind_of(labels: list[str], given: str | None) -> str:
    """A few texts among many numbers are slips, and make no classes of those."""
    distinct = set(filter(None, labels))
    numbers = set(filter(is_number, distinct))
    if given or len(numbers) <= 0.8 * len(distinct):
        return given or "classes"
    whole = all(cells.class_key(label).lstrip("+-−").isdecimal() for label in numbers)
    return "classes" if whole and len(numbers) <= _MOST_NUMBERED_CLASSES else "numbers"


def _numbers(readings: Readings, labels: dict[int, str], path: Path) -> list[float]:
    """`labels` are by the numbers of their series, which a refusal would take for lines."""
    try:
        return cells.numbers(path, labels)
    except UsageError as error:
        named = re.sub(
            r" in line (\d+) ", lambda n: f" of {readings.names[int(n[1])]!r} ", str(error)
        )
        raise UsageError(named) from None


@dataclass
class Labels:
    """`values` has each series' class by its place in `names`, or its number."""

    kind: str
    names: list[str]
    values: np.ndarray
    mean: float = 0.0
    scale: float = 1.0

    @classmethod
    def of(
        cls, readings: Readings, given: str | None, spec: InputSpec, path: Path, report: Report
    ) -> Self:
        """With the classes of `spec`, if it has any."""
        labels = readings.labels or []
        filled = np.flatnonzero([bool(label) for label in labels])
        if lacking := len(labels) - len(filled):
            example = readings.names[labels.index("")]
            report.leave_out(lacking, f"series of {path} without a label, such as {example!r}.")
        training = readings.parts[readings.starts[1:] - 1][filled] == TRAIN
        kind = spec.labels if spec.classes else kind_of(labels, given)
        if kind == "numbers":
            values = np.zeros(len(labels), np.float32)
            values[filled] = _numbers(readings, {int(n): labels[n] for n in filled}, path)
            if spec.classes:
                return cls(kind, spec.classes, values, spec.label_mean, spec.label_scale)
            if not training.any():
                raise UsageError(f"{path} has no label to train on. Check --data.label_column.")
            known = values[filled[training]].astype(float)
            return cls(kind, ["value"], values, float(known.mean()), float(known.std()) or 1.0)
        usual = cells.spellings(Counter(labels[n] for n in filled), spec.classes or (), path)
        names = spec.classes or sorted({usual[labels[n]] for n in filled[training]})
        if len(names) < 2:
            raise UsageError(
                f"{path} has only the label(s) {listed(names)} to train on. It needs two."
            )
        numbers = np.zeros(len(labels), np.int64)
        numbers[filled] = class_numbers([usual[labels[n]] for n in filled], names, path)
        return cls(kind, names, numbers)

    def described(self) -> dict[str, Any]:
        """Those fields of an `InputSpec`."""
        return {
            "classes": self.names,
            "labels": self.kind,
            "label_mean": self.mean,
            "label_scale": self.scale,
        }
