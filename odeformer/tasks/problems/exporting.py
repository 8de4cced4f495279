"""What `export` needs to know of a reasoner's round."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from odeformer.export.signature import Inputs, Signature


def round_signature(model: Any) -> Signature:
    grid = model.config.grid
    cells = ["rows", "columns"] if grid is True else [] if grid else ["cells"]
    axes = {name: ["edges"] if name == "edges" else cells for name in _sample(model, 1, 1)}
    return Signature(
        sample=partial(_sample, model),
        free_axes={name: dict(enumerate(["batch", *own])) for name, own in axes.items()},
        outputs=("logits", "next_state", "confidence"),
        by_name=("edges", "fixed"),  # a call may take either without the other
    )


def _sample(model: Any, batch: int, tokens: int) -> Inputs:
    config, grid, generator = model.config, model.config.grid, torch.Generator().manual_seed(batch)

    def below(limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, (batch, *shape), generator=generator)

    cells = [tokens, tokens + 1][: 1 + grid] if isinstance(grid, bool) else grid
    ids = below(config.vocab_size, *cells, *[config.tracks] * (config.tracks > 1))
    if isinstance(grid, bool):
        ids[1:2, 1 + tokens // 2 :] = -1
    state = torch.randn(batch, *cells, model.state_width, generator=generator)
    inputs = {"ids": ids, "state": state}
    if config.graph:
        kinds = below(model.encoder.config.kinds_of_edge, tokens + 2, 1)
        inputs["edges"] = torch.cat([below(tokens, tokens + 2, 2), kinds], -1)
    if model.way.takes_fixed:
        inputs["fixed"] = below(config.num_classes + 1, *cells) - 1
    return inputs
