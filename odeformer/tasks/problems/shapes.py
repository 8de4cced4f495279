"""Keeping inputs apart that would fill a batch with padding, such as a wide grid and a tall one.

A shape is that of an input's cells, and then the count of its edges.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Shape = Sequence[int]

_EDGES_IN_A_CELL = 64  # by their cost
_SPARE = 12  # cells that each input may waste, since a batch of its own has a cost too
_INFLATION = 1.5


def like_shaped(
    shapes: Sequence[Shape], most: float = math.inf, *, in_order: bool = False
) -> list[list[int]]:
    """The places of the inputs in each batch, which has up to `most` cells unless it is of one."""

    def fits(count: int, box: Shape, real: float) -> bool:
        return count * cost(box) <= min(most, _INFLATION * (real + count * _SPARE))

    places = list(range(len(shapes)))
    if not shapes or fits(len(shapes), box_of(shapes), sum(map(cost, shapes))):
        return [places] if places else []
    first, *others = places if in_order else sorted(places, key=lambda n: [*shapes[n]])
    batches, box, real = [[first]], shapes[first], cost(shapes[first])
    for n in others:
        box, real = box_of([box, shapes[n]]), real + cost(shapes[n])
        if not fits(len(batches[-1]) + 1, box, real):
            box, real = shapes[n], cost(shapes[n])
            batches.append([])
        batches[-1].append(n)
    return batches


def box_of(shapes: Sequence[Shape]) -> Shape:
    """The smallest that holds them all."""
    return list(map(max, zip(*shapes, strict=True)))


def cost(shape: Shape) -> float:
    return math.prod(shape[:-1]) + shape[-1] / _EDGES_IN_A_CELL


def shapes_in(real: Tensor, edges: Tensor | None) -> list[list[int]]:
    """Of each input of a padded batch."""
    axes = [real] if real.ndim == 2 else [real.any(2), real.any(1)]
    ends = [_end(axis).clamp(min=1) for axis in axes]
    ends.append(0 * ends[0] if edges is None else _end(edges[..., 0] >= 0).expand(len(real)))
    return torch.stack(ends, 1).tolist()


def cut(cells: Tensor, edges: Tensor | None, rows: list[int], box: Shape) -> tuple[Tensor, Any]:
    """Those rows of a batch's cells and edges, with no more padding than `box` needs."""
    if edges is not None:
        edges = edges.expand(len(cells), -1, -1)[rows, : box[-1]]
    return cells[(slice(None), *map(slice, box[:-1]))][rows], edges


def in_parts(
    run: Callable[..., Sequence[Tensor]], ids: Tensor, edges: Tensor | None, real: Tensor
) -> Sequence[Tensor]:
    """`run(ids, edges, rows)` for like-shaped rows at a time, as if it had run on all.

    Its first result has an entry for each cell, and the others have one for each row.
    """
    shapes, whole = shapes_in(real, edges), list[Tensor]()
    if len(batches := like_shaped(shapes)) < 2:
        return run(ids, edges, range(len(ids)))
    for rows in batches:
        cells, *others = run(*cut(ids, edges, rows, box_of([shapes[n] for n in rows])), rows)
        if not whole:
            whole = [cells.new_zeros(*real.shape, cells.shape[-1])]
            whole += [one.new_zeros(len(ids)) for one in others]
        for part, own in zip(whole, [cells, *others], strict=True):
            part[(slice(None), *map(slice, own.shape[1:]))][rows] = own
    return whole


def _end(used: Tensor) -> Tensor:
    """One past the last that is used, in each row."""
    return (used.flip(1).cumsum(1) > 0).sum(1)
