"""A model's call as one graph, with the batch and the lengths left free."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from odeformer.errors import UsageError
from odeformer.tasks.images.model import ImageClassifier
from odeformer.tasks.problems.model import Reasoner
from odeformer.tasks.text.translation.model import Translator

Inputs = dict[str, Tensor]
_BY_NAME = ("edges", "fixed")  # a call may take either without the other


class OwnRound(nn.Module):
    """The `forward` of a user's `RoundTask`, with inputs from its data to trace it on."""

    def __init__(self, task: Any, example: Any) -> None:
        super().__init__()
        self.task, self.example, self.solver = task, example, task.solver
        with torch.no_grad():
            parts = task(example, None)
        if [isinstance(part, Tensor) for part in (example, *parts)] != [True] * 4:
            raise UsageError(
                "To be exported, forward must take one tensor of inputs, and return three tensors: "
                "the outputs, the next state, and whether each example halts."
            )
        self.state = parts[1]

    def forward(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.task(inputs, state))


def split(inputs: Inputs) -> tuple[tuple[Tensor, ...], Inputs]:
    """Those that the exported call takes by place, and those that it takes by name."""
    named = {name: inputs[name] for name in _BY_NAME if name in inputs}
    return tuple(value for name, value in inputs.items() if name not in named), named


def masks_of(model: Any) -> dict[str, str]:
    """Each mask of the call, with the ids that it covers."""
    if isinstance(model, Translator):
        return {"source_mask": "source", "target_mask": "target"}
    return (
        {}
        if isinstance(model, ImageClassifier | Reasoner | OwnRound)
        else {"attention_mask": "ids"}
    )


def outputs_of(model: Any) -> list[str]:
    if isinstance(model, OwnRound):
        return ["outputs", "next_state", "halt"]
    return ["logits", "next_state", "confidence"] if isinstance(model, Reasoner) else ["logits"]


def sample(model: Any, batch: int, tokens: int) -> Inputs:
    """Seeded inputs, in the order of the call. The second row ends in padding."""
    generator = torch.Generator().manual_seed(batch)
    if isinstance(model, OwnRound):
        rows = torch.arange(batch) % len(model.example)
        return {"inputs": model.example[rows], "state": model.state[rows]}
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
    config, grid = model.config, model.config.grid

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
    if config.answers == "many":
        inputs["fixed"] = below(config.num_classes + 1, *cells) - 1
    return inputs


def free_axes(model: Any) -> dict[str, dict[int, str]]:
    if isinstance(model, OwnRound):
        return {name: {0: "batch"} for name in ("inputs", "state")}
    if isinstance(model, Reasoner):
        grid = model.config.grid
        cells = ["rows", "columns"] if grid is True else [] if grid else ["cells"]
        return {
            name: dict(enumerate(["batch", *(["edges"] if name == "edges" else cells)]))
            for name in sample(model, 1, 1)
        }
    if isinstance(model, ImageClassifier):
        return {"images": {0: "batch"}}
    masks = masks_of(model)
    lengths = {ids: f"{ids}_tokens" if len(masks) > 1 else "tokens" for ids in masks.values()}
    lengths |= {mask: lengths[ids] for mask, ids in masks.items()}
    return {name: {0: "batch", 1: length} for name, length in lengths.items()}


def trace(model: Any) -> ExportedProgram:
    free: Any = {name: dict.fromkeys(axes, Dim.AUTO) for name, axes in free_axes(model).items()}
    return torch.export.export(model, *split(sample(model, 2, 4)), dynamic_shapes=free)
