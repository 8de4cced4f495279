"""Solving for only some cells: not for padding, and not where nothing nearby has moved."""

import torch
from torch import Tensor

from odeformer.transformer.neighbours import links_of


class Neighbourhood:
    """The edges of a batch. A set of cells is a boolean (batch, cells), as `real` is."""

    def __init__(self, edges: Tensor, real: Tensor, kinds: int) -> None:
        links = links_of(edges, real, kinds)
        used = links.sources < real.numel()
        self.sources, slots = links.sources[used], links.slots[used]
        self.readers, self.kinds = slots // kinds, slots % kinds

    def around(self, cells: Tensor, hops: int) -> Tensor:
        """The cells with all that are at most so many edges away."""
        reached = cells.flatten().clone()
        for _ in range(0 if reached.all() else hops):
            reached[self.readers[reached[self.sources]]] = True
        return reached.view_as(cells)

    def edges_among(self, cells: Tensor) -> Tensor:
        """(1, edges, 3), for those cells as the tokens of one sample."""
        chosen = cells.flatten()
        number = chosen.cumsum(0) - 1
        kept = (chosen[self.sources] & chosen[self.readers]).nonzero()[:, 0]
        ends = [number[self.sources[kept]], number[self.readers[kept]]]
        return torch.stack([*ends, self.kinds[kept]], 1)[None]
