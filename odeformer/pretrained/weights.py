"""Filling our model from a family's files, with every weight accounted for."""

import json
import re
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from odeformer.errors import UsageError
from odeformer.models.base import Model
from odeformer.pretrained.families import Family

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
FILES = (_WHOLE, _INDEX, "model-*.safetensors")


@torch.no_grad()
def fill(model: Model, family: Family, config: Any, folder: Path) -> None:
    stored = {name.removeprefix(family.prefix): value for name, value in _read(folder).items()}
    for copy, first in family.tied:
        if copy in stored and torch.equal(stored[copy], stored.setdefault(first, stored[copy])):
            del stored[copy]
    missing = []
    for name, weight in model.named_parameters():
        sources, in_layer = _sources(name, family)
        for source, part in zip(sources, weight.chunk(len(sources)), strict=True):
            if re.fullmatch(family.zeros(config), source):
                part.zero_()
            elif source not in stored:
                missing.append(source)
            else:
                turned = in_layer and family.transposed and part.ndim == 2
                _copy(stored.pop(source), part.T if turned else part, f"{source} in {folder}")
    extra = [name for name in stored if not re.fullmatch(family.buffers, name)]
    faults = [
        f"{len(names)} {fault}, such as {', '.join(names[:3])}"
        for names, fault in ((missing, "missing"), (extra, "extra"))
        if names
    ]
    if faults:
        raise UsageError(f"The weights in {folder} do not match its config: {'; '.join(faults)}.")


def _sources(name: str, family: Family) -> tuple[list[str], bool]:
    """Their names for one of our weights, and whether it lies in a layer."""
    inside = re.fullmatch(r"encoder\.blocks\.(\d+)\.(.*)", name)
    table = family.layer if inside else family.outer
    layer, name = (family.layers.format(inside[1]), inside[2]) if inside else ("", name)
    ours = next(start for start in table if name.startswith(start))
    theirs = table[ours]
    starts = [theirs] if isinstance(theirs, str) else theirs
    return [layer + start + name.removeprefix(ours) for start in starts], bool(inside)


def _copy(value: Tensor, weight: Tensor, name: str) -> None:
    if value.squeeze().shape != weight.squeeze().shape or not value.is_floating_point():
        raise UsageError(
            f"{name} is {value.dtype} of shape {tuple(value.shape)}, but the config calls for "
            f"floats of shape {tuple(weight.shape)}."
        )
    weight.copy_(value.reshape(weight.shape))


def _read(folder: Path) -> dict[str, Tensor]:
    path = folder / _WHOLE
    if not path.exists() and not (folder / _INDEX).exists():
        raise FileNotFoundError(
            f"{folder} has no {_WHOLE}. A pickle such as pytorch_model.bin could run code, so it "
            "is never read. If you trust it, load it with transformers and call save_pretrained."
        )
    weights: dict[str, Tensor] = {}
    try:
        names = {_WHOLE}
        if not path.exists():
            path = folder / _INDEX
            names = set(json.loads(path.read_bytes())["weight_map"].values())
        for name in sorted(names):
            path = folder / Path(name).name
            weights |= safetensors.torch.load_file(path)
    except (safetensors.SafetensorError, FileNotFoundError, ValueError, KeyError) as error:
        raise UsageError(f"{path} is missing or cut off ({error}). Copy it again.") from None
    return weights
