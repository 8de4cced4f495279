"""What a token reads from its neighbours. A line and a grid are graphs too."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from odeformer import internals
from odeformer.errors import UsageError

_PIECE = 2048


class SparseSum:
    """Row `targets[n]` of the result adds row `sources[n]`."""

    def __init__(self, sources: Tensor, targets: Tensor, rows_in: int, rows_out: int) -> None:
        self.sources, self.targets = sources, targets
        self.rows_in, self.rows_out = rows_in, rows_out

    def __call__(self, x: Tensor, first: int = 0, count: int | None = None) -> Tensor:
        """All the result's rows, or `count` of them from the `first`."""
        sources, starts = self._bags
        if count is not None:
            starts = starts[first : first + count + 1]
            sources, starts = sources[starts[0] : starts[-1]], starts - starts[0]
        return F.embedding_bag(sources, x.detach(), starts, mode="sum", include_last_offset=True)

    @cached_property
    def transposed(self) -> "SparseSum":
        return SparseSum(self.targets, self.sources, self.rows_out, self.rows_in)

    @cached_property
    def _bags(self) -> tuple[Tensor, Tensor]:
        used = (self.sources < self.rows_in) & (self.targets < self.rows_out)
        sources, targets = self.sources[used], self.targets[used]
        starts = F.pad(torch.bincount(targets, minlength=self.rows_out).cumsum(0), (1, 0))
        return sources[targets.argsort(stable=True)], starts


class _Summed(torch.autograd.Function):
    """It never holds a row for each edge, and takes a tenth of the time of a scatter."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sums: SparseSum) -> Tensor:
        ctx.sums = sums
        return sums(x.contiguous())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Summed.apply(grad, ctx.sums.transposed), None


class Links(NamedTuple):
    """The edges of a whole batch, whose tokens are numbered one after another."""

    sources: Tensor  # for padding, one past the last token
    slots: Tensor  # the reader's number × kinds + the edge's kind
    kinds: int
    sums: SparseSum | None
    edges: Tensor  # with `real`, what they were made from
    real: Tensor


def with_neighbours(
    function: Callable[[Tensor, Tensor], Tensor], x: Tensor, links: Links
) -> Tensor:
    """`function(tokens, their neighbour sums)`, which must treat each token alone.

    A CPU in use takes many tokens in pieces, so that the wide tensors stay in its cache.
    """
    in_pieces = x.is_cpu and not torch.is_grad_enabled() and not internals.traced()
    if not in_pieces or links.sums is None or x.shape[0] * x.shape[1] <= _PIECE:
        return function(x, _neighbour_sums(x, links))
    rows, results = x.flatten(0, 1).contiguous(), []
    for n, piece in enumerate(rows.split(_PIECE)):
        sums = links.sums(rows, n * _PIECE * links.kinds, len(piece) * links.kinds)
        results.append(function(piece, sums.view(len(piece), -1)))
    return torch.cat(results).view(x.shape)


def _neighbour_sums(x: Tensor, links: Links) -> Tensor:
    """(batch, tokens, kinds × dim): for each kind of edge, the sum over such neighbours."""
    batch, tokens, dim = x.shape
    if links.sums is not None and not internals.traced():
        sums = _Summed.apply(x.flatten(0, 1), links.sums)
    elif torch.compiler.is_compiling() and not internals.exporting():
        # A GPU adds a scatter up in any order, and a reversal must repeat its bits. A bag is
        # added up in its own order.
        slots, order = links.slots.sort(stable=True)
        every = torch.arange(batch * tokens * links.kinds, device=x.device)
        rows, starts = F.pad(x.flatten(0, 1), (0, 0, 0, 1)), torch.searchsorted(slots, every)
        sums = F.embedding_bag(links.sources[order], rows, starts, mode="sum")
    else:
        read = F.pad(x.flatten(0, 1), (0, 0, 0, 1)).index_select(0, links.sources)
        sums = x.new_zeros(batch * tokens * links.kinds, dim)
        sums.scatter_add_(0, links.slots[:, None].expand_as(read), read)
    return sums.view(batch, tokens, links.kinds * dim)


def lattice(rows: int, columns: int, grid: bool, device: torch.device) -> Tensor:
    """(1, edges, 3): a cell reads those to its left and right, and on a grid above and below."""
    cells = torch.arange(rows * columns, device=device)
    row = torch.arange(rows, device=device)[:, None].expand(rows, columns).flatten()
    column = cells - row * columns
    sides = [(column > 0, -1), (column < columns - 1, 1)]
    if grid:
        sides += [(row > 0, -columns), (row < rows - 1, columns)]
    edges = [
        torch.stack([torch.where(inside, cells + step, -1), cells, torch.full_like(cells, kind)], 1)
        for kind, (inside, step) in enumerate(sides)
    ]
    return torch.stack(edges, 1).flatten(0, 1)[None]


def links_of(edges: Tensor, real: Tensor, kinds: int) -> Links:
    """`real` is (batch, tokens). An edge that touches padding is padding."""
    batch, tokens = real.shape
    edges = edges.long()
    first = torch.arange(batch, device=real.device)[:, None] * tokens
    sources, readers = (first + edges[..., end].clamp(min=0) for end in (0, 1))
    kind = edges[..., 2] if edges.shape[-1] == 3 else 0
    flat = real.flatten()
    used = (edges[..., 0] >= 0) & (edges[..., 1] >= 0) & flat[sources] & flat[readers]
    sources = torch.where(used, sources, batch * tokens).flatten()
    slots = torch.where(used, readers * kinds + kind, 0).flatten()
    eager = not internals.traced() and not real.is_meta
    sums = SparseSum(sources, slots, len(flat), len(flat) * kinds) if eager else None
    return Links(sources, slots, kinds, sums, edges, real)


def check_edges(edges: Any, batch: int, tokens: int, kinds: int) -> None:
    whole = isinstance(edges, Tensor) and edges.dtype in (torch.int, torch.long)
    if (
        not whole
        or edges.ndim != 3
        or edges.shape[0] not in (1, batch)
        or edges.shape[2] not in (2, 3)
    ):
        got = f"{edges.dtype} {tuple(edges.shape)}" if isinstance(edges, Tensor) else type(edges)
        raise UsageError(
            f"edges must be whole numbers of shape (batch={batch}, edges, 2 or 3), not {got}. "
            "Each is a token, the token that reads it, and optionally a kind; -1 is padding."
        )
    if torch.compiler.is_compiling() or edges.is_meta or not edges.numel():
        return
    if (highest := int(edges[..., :2].max())) >= tokens:
        raise UsageError(f"An edge names token {highest}, but x has tokens 0 to {tokens - 1}.")
    named = edges[edges[..., 0] >= 0][:, 2:]
    if ((named < 0) | (named >= kinds)).any():
        raise UsageError(f"With edge_kinds={kinds}, an edge's kind is from 0 to {kinds - 1}.")
