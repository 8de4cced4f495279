"""Solving for only some cells: not for padding, and not where nothing nearby has moved."""

from typing import Any

import torch
from torch import Tensor

from odeformer.integrate.solver import as_solver, step_count
from odeformer.transformer.loop import one_round
from odeformer.transformer.neighbours import lattice, links_of


def near_round(
    model: Any, inputs: Tensor, state: Tensor, keywords: dict[str, Any], moving: Tensor | None
) -> Tensor:
    """A cell keeps its state if none that is `moving` is close enough to reach it."""
    real, edges, layers = keywords["attention_mask"], keywords.get("edges"), model.encoder.config
    traced = torch.compiler.is_compiling() or inputs.is_meta
    if traced or (real if moving is None else moving).all():
        new = one_round(model.encoder, model.norm, inputs, state, keywords)
        return torch.where(real[..., None], new, state) if traced else new
    if edges is None:
        rows, columns = keywords.get("grid", (1, real.shape[1]))
        edges = lattice(rows, columns, "grid" in keywords, real.device)
    links = links_of(edges, real, layers.kinds_of_edge)
    used = links.sources < real.numel()
    sources, slots = links.sources[used], links.slots[used]
    readers, kinds = slots // links.kinds, slots % links.kinds

    def around(cells: Tensor, hops: int) -> Tensor:
        """The cells with all that are at most so many edges away."""
        reached = cells.flatten().clone()
        for _ in range(0 if reached.all() else hops):
            reached[readers[reached[sources]]] = True
        return reached.view_as(cells)

    solver, changing, needed = as_solver(keywords.get("solver", model.solver)), real, real
    if moving is not None and solver.method == "euler":
        hops = step_count(solver, layers.depth) + 2 * layers.sandwich
        changing = around(moving, hops)
        needed = around(changing, hops)

    # The needed cells become the tokens of one sample.
    chosen, number = needed.flatten(), needed.flatten().cumsum(0) - 1
    kept = (chosen[sources] & chosen[readers]).nonzero()[:, 0]
    edges = torch.stack([number[sources[kept]], number[readers[kept]], kinds[kept]], 1)
    among = {"edges": edges[None], "solver": solver}
    new = one_round(model.encoder, model.norm, inputs[needed][None], state[needed][None], among)
    return state.index_put((changing,), new[0, changing[needed]].to(state.dtype))
