"""A model's call as one graph, with the batch and the lengths left free."""

from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from odeformer.models.base import Model
from odeformer.models.image import ImageClassifier
from odeformer.models.reasoner import Reasoner
from odeformer.models.translator import Translator

Inputs = dict[str, Tensor]


def masks_of(model: Model) -> dict[str, str]:
    """Each mask of the call, with the ids that it covers."""
    if isinstance(model, Translator):
        return {"source_mask": "source", "target_mask": "target"}
    return {} if isinstance(model, ImageClassifier | Reasoner) else {"attention_mask": "ids"}


def outputs_of(model: Model) -> list[str]:
    return ["logits", "next_state", "confidence"] if isinstance(model, Reasoner) else ["logits"]


def sample(model: Model, batch: int, tokens: int) -> Inputs:
    """Seeded inputs, in the order of the call. The second row ends in padding."""
    generator = torch.Generator().manual_seed(batch)
    if isinstance(model, ImageClassifier):
        return {"images": torch.rand(batch, model.channels, *model.image_size, generator=generator)}
    if isinstance(model, Reasoner):
        return _round_sample(model, batch, tokens, generator)
    ids, masks = {}, {}
    for n, (mask, name) in enumerate(masks_of(model).items()):
        shape = batch, min(tokens + n, model.config.context)
        ids[name] = torch.randint(model.config.vocab_size, shape, generator=generator)
        masks[mask] = torch.ones(shape, dtype=torch.long)
        masks[mask][1:2, 1 + shape[1] // 2 :] = 0
    return ids | masks


def _round_sample(model: Reasoner, batch: int, tokens: int, generator: torch.Generator) -> Inputs:
    grid = model.config.grid
    cells = [tokens, tokens + 1][: 1 + grid] if isinstance(grid, bool) else grid
    ids = torch.randint(model.config.vocab_size, (batch, *cells), generator=generator)
    if isinstance(grid, bool):
        ids[1:2, 1 + tokens // 2 :] = -1
    state = torch.randn(*ids.shape, model.encoder.config.dim, generator=generator)
    return {"ids": ids, "state": state}


def free_axes(model: Model) -> dict[str, dict[int, str]]:
    if isinstance(model, Reasoner):
        grid = model.config.grid
        cells = ["rows", "columns"] if grid is True else [] if grid else ["cells"]
        return {name: dict(enumerate(["batch", *cells])) for name in ("ids", "state")}
    if isinstance(model, ImageClassifier):
        return {"images": {0: "batch"}}
    masks = masks_of(model)
    lengths = {ids: f"{ids}_tokens" if len(masks) > 1 else "tokens" for ids in masks.values()}
    lengths |= {mask: lengths[ids] for mask, ids in masks.items()}
    return {name: {0: "batch", 1: length} for name, length in lengths.items()}


def trace(model: Model) -> ExportedProgram:
    free: Any = {name: dict.fromkeys(axes, Dim.AUTO) for name, axes in free_axes(model).items()}
    return torch.export.export(model, tuple(sample(model, 2, 4).values()), dynamic_shapes=free)
