"""A second look at a finished answer, by a small network that sees only a cell and its neighbours.

A reasoner may learn a shortcut that holds on every example, such as a carry that never runs far,
and is then sure of its own mistake. This network cannot work the answer out. It can only learn
which neighbouring symbols go together, and that holds for the cases which the examples lack too.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from odeformer.tasks.problems.cells import CellEmbedding
from odeformer.tasks.problems.config import ReasonerConfig
from odeformer.tasks.problems.search import Problems
from odeformer.transformer.neighbours import Links, lattice, links_of, with_neighbours
from odeformer.transformer.products import Linear

_WIDTH = 32
_SPOILED = 0.3  # cells among a cell and its neighbours, on average


class Verifier(nn.Module):
    def __init__(self, config: ReasonerConfig, edge_kinds: int) -> None:
        super().__init__()
        self.kinds = edge_kinds if config.graph else 4 if config.grid else 2
        self.inputs = CellEmbedding(config.vocab_size, config.tracks, _WIDTH, None, nn.Identity())
        self.answers = nn.Embedding(config.num_classes, _WIDTH)
        self.alone = Linear(_WIDTH, 2 * _WIDTH)
        self.together = Linear((1 + self.kinds) * _WIDTH, 2 * _WIDTH)
        self.out = Linear(_WIDTH, 1)

    def forward(self, problems: Problems, answer: Tensor) -> Tensor:
        """Each answer's suspicion: the highest log likelihood ratio of spoiled to right."""
        ratios = self._ratios(problems, answer, self._links(problems, problems.real))
        return ratios.masked_fill(~problems.real, -torch.inf).amax(1)

    def loss(self, problems: Problems, targets: Tensor) -> Tensor:
        """Some cells of the targets are spoiled, and each cell must tell if one beside it is."""
        known, classes = targets >= 0, self.answers.num_embeddings
        links = self._links(problems, known)

        def around(cells: Tensor) -> Tensor:
            """For each cell, how many of those are it or its neighbours."""
            return with_neighbours(_total, cells[..., None].float(), links)[..., 0]

        seen = around(known).clamp(min=1)
        rate = _SPOILED / ((seen * known).sum() / known.sum().clamp(min=1)).clamp(min=1)
        spoiled = known & (torch.rand_like(seen) < rate)
        others = (targets + torch.randint_like(targets, 1, max(2, classes))) % classes
        ratios = self._ratios(problems, torch.where(spoiled, others, targets), links)
        prior = (1 - (1 - rate) ** seen).logit(1e-4)
        labels = (around(spoiled) > 0).float()
        return F.binary_cross_entropy_with_logits(ratios + prior, labels, weight=known.float())

    def _ratios(self, problems: Problems, answer: Tensor, links: Links) -> Tensor:
        x = self.inputs(problems.ids.clamp(min=0)) + self.answers(answer.clamp(min=0))
        x = F.layer_norm(x, [_WIDTH])
        x = x + _gated(self.alone(x))
        x = with_neighbours(lambda *seen: _gated(self.together(torch.cat(seen, -1))), x, links)
        return self.out(x)[..., 0].float()

    def _links(self, problems: Problems, cells: Tensor) -> Links:
        edges = problems.edges
        if edges is None:
            rows, columns = (1, *problems.shape)[-2:]
            edges = lattice(rows, columns, len(problems.shape) == 2, cells.device)
        return links_of(edges, cells, self.kinds)


def _gated(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value


def _total(own: Tensor, neighbours: Tensor) -> Tensor:
    return own + neighbours.sum(-1, keepdim=True)
