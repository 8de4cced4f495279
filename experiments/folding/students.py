"""Building a plan's model, distilling it and scoring it."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from experiments.folding.plans import Step
from odeformer.transformer.adapters import Adapted

MATRICES = ("attention.qkv", "attention.out", "mlp.up", "mlp.down")
NORMS = {"attention.qkv": "attention_norm", "mlp.up": "mlp_norm"}  # before a matrix
BATCH = 3


def student(original: Any, steps: Sequence[Step], trains: bool = False) -> Any:
    """Each step is a block with its own norms and gains, and matrices that it may share.

    Unless it `trains`, those are the original's own.
    """
    layers = original.encoder.blocks
    shape = {"depth": len(steps), "weight_sets": len(steps), "layer_scale": True}
    with torch.device("meta"):
        model = type(original)(**original.settings | shape)
    model.embedding, model.norm, model.head = original.embedding, original.norm, original.head

    def weight(layer: int, name: str) -> Tensor:
        return layers[layer].get_submodule(name).weight.detach()

    @cache
    def shared(among: tuple[int, ...], name: str) -> nn.Parameter:
        if len(among) == 1 and not trains:
            return nn.Parameter(weight(among[0], name))
        return nn.Parameter(torch.stack([weight(n, name) for n in among]).mean(0))

    for block, step in zip(model.encoder.blocks, steps, strict=True):
        first, goal = step.layers[0], step.towards
        for name in NORMS.values():
            own = weight(goal if goal is not None and step.own_norms else first, name)
            block.get_submodule(name).weight = nn.Parameter(own.clone())
            block.get_submodule(name).gain = nn.Parameter(torch.full_like(own, step.gain))
        for name in MATRICES:
            matrix = block.get_submodule(name)
            matrix.weight = shared(step.layers, name)
            if goal is None:
                continue
            target, scale = weight(goal, name), torch.ones(())
            if name in NORMS and not step.own_norms:
                target, scale = target * weight(goal, NORMS[name]), weight(first, NORMS[name])
            block.set_submodule(name, _towards(matrix, target, scale, step.rank))
    shared.cache_clear()
    return model.eval()


def _towards(matrix: Any, target: Tensor, scale: Tensor, rank: int) -> Adapted:
    """So that (matrix + difference) · scale is near the target."""
    adapted = Adapted(matrix, rank, None)
    left, values, right = torch.svd_lowrank(target - matrix.weight.detach() * scale, rank + 8)
    adapted.up.data = (left * values.sqrt())[:, :rank].contiguous()
    adapted.down.data = ((right * values.sqrt())[:, :rank].T / scale).contiguous()
    adapted.weight = matrix.weight  # which trains too
    return adapted


def narrow() -> torch.autocast:
    return torch.autocast("cpu", torch.bfloat16)


def losses(model: Any, windows: Tensor) -> Tensor:
    """Each window's mean cross-entropy."""
    with torch.no_grad(), narrow():
        states = torch.cat([model.encode(part[:, :-1]) for part in windows.split(16)])
        pairs = zip(states, windows[:, 1:], strict=True)
        return torch.stack([F.cross_entropy(model.head(x, model.embedding), y) for x, y in pairs])


def distil(model: Any, ids: Tensor, taught: Tensor, rate: float, seed: int) -> None:
    """One pass over `ids`, for which `taught` holds the teacher's last states.

    It learns the teacher's predictions alone: the text's targets would also adapt it to the text.
    """
    named = dict(model.encoder.requires_grad_(True).named_parameters())
    gains = [named.pop(name) for name in list(named) if name.endswith(".gain")]
    groups = [{"params": list(named.values())}, {"params": gains, "lr": 10 * rate}]
    optimizer = torch.optim.Adam(groups, rate, betas=(0.9, 0.95), fused=True)
    batches = torch.randperm(len(ids), generator=torch.Generator().manual_seed(seed)).split(BATCH)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: min(10 * (n + 1), (len(batches) - n) / 0.9) / len(batches)
    )
    head = model.embedding.tokens.detach().bfloat16()  # tied, frozen, and the teacher's too
    for rows in batches:
        with narrow():
            states = model.encode(ids[rows])
        ours, theirs = (F.linear(x.flatten(0, 1).bfloat16(), head) for x in (states, taught[rows]))
        ours.backward(ours.detach().softmax(1).sub_(theirs.softmax(1)))  # the KL's gradient
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
