"""The batches of `Series`: the parts of a `Window`, and then its targets or its label."""

import numpy as np
import torch
from torch import Tensor

from odeformer.tasks.series.parts import Spans
from odeformer.tasks.series.windows import Windows

_SHORTENED = 0.2  # the share of training's histories that are cut, to learn from what there is
_CELLS_IN_USE, _PAIRS_IN_USE = 1_000_000, 50_000  # in a batch


def tokens_in(windows: Windows) -> int:
    """The histories of a target in the largest window."""
    return windows.targets * int(windows.readings.widths.max())


def usual_size(windows: Windows, observed: bool) -> int:
    objects = int(windows.readings.widths.max())
    if observed:
        return int(np.clip(4000 / objects**2, 4, 128))
    tokens = objects if windows.schema.object_column else windows.targets
    return int(np.clip(1500 / tokens, 4, 64))


def size_in_use(windows: Windows) -> int:
    schema, objects = windows.schema, int(windows.readings.widths.max())
    cells = tokens_in(windows) * (schema.history + schema.horizon) / schema.spacing
    return int(np.clip(min(_CELLS_IN_USE / cells, _PAIRS_IN_USE / objects**2), 1, 512))


def chosen(
    windows: Windows, spans: Spans, labels: np.ndarray | None, indices: list[int]
) -> tuple[Tensor, ...]:
    spans = spans.at(indices)
    window, targets, _ = windows.batch(*spans)
    if labels is None:
        return *window, targets
    return *window, torch.from_numpy(labels[windows.readings.series[spans.origins]])


def drawn_series(
    windows: Windows, spans: Spans, labels: np.ndarray, indices: list[int]
) -> tuple[Tensor, ...]:
    return chosen(
        windows, spans, labels, np.random.randint(len(spans.origins), size=len(indices)).tolist()
    )


def drawn_windows(
    windows: Windows, spans: Spans, chances: np.ndarray, observed: bool, indices: list[int]
) -> tuple[Tensor, ...]:
    """`chances` are the running sum of the windows' weights. An observed state needs no history."""
    draws, cuts, shares = np.random.random((3, len(indices)))
    spans = spans.at(np.searchsorted(chances, draws * chances[-1]))
    history = windows.schema.history * np.where(cuts < _SHORTENED, shares**2, 1) * (not observed)
    window, targets, _ = windows.batch(*spans, history)
    return *window, targets
