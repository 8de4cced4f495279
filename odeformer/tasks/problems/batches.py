"""A batch of problems: (ids, targets), then the edges of graphs. -1 is padding.

Where padding would swamp the real cells, a loader may give a list of such batches in place of one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeformer.errors import UsageError
from odeformer.tasks.problems.notation.layouts import PADDING
from odeformer.tasks.problems.shapes import box_of, cut, like_shaped, shapes_in

CELLS_AT_ONCE = 8192  # outside training


class Written(NamedTuple):
    """For each input of a batch its text, and the boards of all its targets in the data."""

    texts: list[str]
    targets: list[list[Any]]

    def among(self, rows: Sequence[int]) -> "Written":
        return Written([self.texts[n] for n in rows], [self.targets[n] for n in rows])


class Batch(NamedTuple):
    ids: Tensor
    targets: Tensor
    edges: Tensor | None
    written: Written | None

    def plain(self) -> tuple[Any, ...]:
        return tuple(part for part in self if part is not None)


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
    targets = parts[1].long().masked_fill(~real, PADDING)
    return Batch(parts[0], targets, parts[2] if config.graph else None, written)


def listed(batch: Any) -> list[Any]:
    """The batches that a loader gave as one."""
    return batch if isinstance(batch, list) and isinstance(batch[0], list | tuple) else [batch]


def trimmed(batch: Any, model: Any, *, split: bool) -> list[Batch]:
    """Without needless padding. With `split`, in as many batches as that takes."""
    ids, targets, edges, written = checked_batch(batch, model)
    shapes, batches = shapes_in(model.real_cells(ids), edges), []
    for rows in like_shaped(shapes) if split else [list(range(len(ids)))]:
        box = box_of([shapes[n] for n in rows])
        box = box if isinstance(model.config.grid, bool) else [*model.config.grid, 0]
        own_ids, own_edges = cut(ids, edges, rows, box)
        own_targets, _ = cut(targets, None, rows, box)
        batches.append(Batch(own_ids, own_targets, own_edges, written and written.among(rows)))
    return batches
