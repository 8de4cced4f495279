"""A batch of problems: (ids, targets), then the edges of graphs. -1 is padding."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeformer.errors import UsageError
from odeformer.tasks.problems.notation.layouts import PADDING
from odeformer.training.pool import resized

CELLS_AT_ONCE = 8192  # outside training


class Written(NamedTuple):
    """For each input of a batch its text, and the boards of all its targets in the data."""

    texts: list[str]
    targets: list[list[Any]]


class Batch(NamedTuple):
    ids: Tensor
    targets: Tensor  # (batch, cells)
    edges: Tensor | None
    written: Written | None


def collated(examples: Sequence[Sequence[Any]]) -> tuple[Tensor, ...]:
    """A tensor for each of the examples' arrays but None, padded at the end of each axis."""
    parts = []
    for arrays in zip(*examples, strict=True):
        if arrays[0] is not None:
            part = np.full((len(arrays), *np.max([one.shape for one in arrays], 0)), PADDING)
            for row, array in zip(part, arrays, strict=True):
                row[tuple(map(slice, array.shape))] = array
            parts.append(torch.from_numpy(part).long())
    return tuple(parts)


def checked_batch(batch: Any, model: Any) -> Batch:
    """Without the padding that only examples which have left needed."""
    parts, config = list(batch) if isinstance(batch, list | tuple) else [], model.config
    written = parts.pop() if parts and isinstance(parts[-1], Written) else None
    usable = [isinstance(part, Tensor) for part in parts] == [True] * (2 + config.graph)
    real = model.real_cells(parts[0]) if usable else None
    if real is None or parts[1].shape != real.shape or parts[1].is_floating_point():
        raise UsageError(
            f"A batch must be (inputs, targets{', edges' * config.graph}): whole numbers, with "
            "a target for each cell and -1 as padding."
        )
    if (highest := int(parts[1].max())) >= config.num_classes:
        raise UsageError(f"With num_classes={config.num_classes}, a target cannot be {highest}.")
    sizes = list(real.shape)
    if isinstance(config.grid, bool) and real.any():
        sizes[1:] = (real.nonzero()[:, 1:].amax(0) + 1).tolist()
    targets = resized(parts[1].long().masked_fill(~real, PADDING), sizes, PADDING).flatten(1)
    edges = parts[2] if config.graph else None
    return Batch(resized(parts[0], sizes, PADDING), targets, edges, written)
