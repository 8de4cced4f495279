"""Merging a model's layers into fewer weight sets.

The neurons of two layers do not correspond, so their mean is noise: on distilgpt2 it does no better
than dropping them all. A set is instead the first layer of its share, with each output matrix
scaled to the multiple that lies nearest the mean of the share's. For equal layers that is 1, and
for n unrelated ones 1/n, so that the n steps together do what the one layer did.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.tasks.common.model import Model
from odeformer.transformer.model import ODETransformer
from odeformer.transformer.solvers import ode_transformers

_OUTPUTS = ("attention.out.", "cross.out.", "mlp.down.", "first_mlp.down.")


def folded_shape(layers: int, weight_sets: int | None, sandwich: int) -> dict[str, Any]:
    checks.whole("sandwich", sandwich, 0)
    depth = layers - 2 * sandwich
    if depth < 1:
        raise UsageError(
            f"sandwich={sandwich} leaves none of the {layers} layers to solve. It can be at most "
            f"{(layers - 1) // 2}."
        )
    weight_sets = depth if weight_sets is None else weight_sets
    checks.whole("weight_sets", weight_sets)
    if weight_sets > depth:
        raise UsageError(
            f"weight_sets must be from 1 to {depth}, the layers inside sandwich={sandwich}, not "
            f"{weight_sets}."
        )
    shape = {"depth": depth, "weight_sets": weight_sets, "sandwich": sandwich}
    return shape | {"time_conditioning": weight_sets < depth}  # lets a set's steps grow apart


def fold(model: Model, weight_sets: int | None, sandwich: int) -> Model:
    """Change the model in place."""
    if not isinstance(model, Model) or not all(map(_is_layers, ode_transformers(model))):
        raise UsageError(
            "Only a task's model of ordinary layers can be folded: a weight set each, with no "
            "sandwich, smooth basis or time conditioning. The BERT family's post-norm blocks, sas "
            "and sas-p have no skip, and cannot be. Leave weight_sets and sandwich out."
        )
    shape = folded_shape(model.settings["depth"], weight_sets, sandwich)
    for name, part in model.named_children():
        if isinstance(part, ODETransformer):
            setattr(model, name, _folded(part, shape))
    return model.eval()


def _is_layers(part: ODETransformer) -> bool:
    config = part.config
    unshared = config.weight_sets == config.depth and config.basis == "piecewise"
    ordinary = not config.time_conditioning and not config.sandwich
    return unshared and ordinary and bool(part.blocks[0].has_skip)


def _folded(source: ODETransformer, shape: dict[str, Any]) -> ODETransformer:
    with torch.random.fork_rng([]):
        target = ODETransformer(**source.config.settings() | shape)
    outer, depth, sets = shape["sandwich"], shape["depth"], shape["weight_sets"]
    layers = list(source.blocks)
    shares: list[list[nn.Module]] = [[] for _ in range(sets)]
    for n in range(depth):  # a step uses the set that holds its midpoint
        shares[(2 * n + 1) * sets // (2 * depth)].append(layers[outer + n])
    shares = [[one] for one in layers[:outer]] + shares + [[one] for one in layers[outer + depth :]]
    for block, share in zip([*target.before, *target.blocks, *target.after], shares, strict=True):
        block.load_state_dict(block.state_dict() | _merged([one.state_dict() for one in share]))
    return target


def _merged(layers: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    merged = dict(layers[0])
    for output in _OUTPUTS if len(layers) > 1 else ():
        if (first := merged.get(output + "weight")) is not None and first.any():
            mean = torch.stack([layer[output + "weight"] for layer in layers]).mean(0)
            scale = (mean * first).sum() / first.square().sum()
            merged |= {name: scale * w for name, w in merged.items() if name.startswith(output)}
    return merged
