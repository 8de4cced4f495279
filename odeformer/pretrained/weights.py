"""Moving weights between a family's names and ours, with every one accounted for."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from odeformer.errors import UsageError
from odeformer.models.base import Model
from odeformer.pretrained.family import Weights
from odeformer.pretrained.options import Original

WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
FILES = (WHOLE, _INDEX, "model-*.safetensors")
PICKLE = (
    "A pickle such as pytorch_model.bin could run code, so it is never read. If you trust it, load "
    "it with transformers and call save_pretrained."
)


class _Part(NamedTuple):
    """The rows of one of our weights that they keep under one name."""

    name: str  # with {prefix} if it lies in the body of their model
    rows: Tensor
    turned: bool


def fill(model: Model, source: Original, stored: Weights, folder: Path) -> None:
    """Give a model on the meta device its weights."""
    family, config = source.family, source.config
    family.arrive(stored, config, model.settings)
    head, tokens = source.head.names.get("head.tokens"), family.outer.get("embedding.tokens")
    if head in stored and config.tie_word_embeddings:  # which a file may hold twice
        copy = stored[str(head)]
        if torch.equal(copy, stored.setdefault(str(tokens), copy)):
            del stored[str(head)]
    zeros = "|".join(names for option, names in family.zeros.items() if not getattr(config, option))
    filled, missing = {}, []
    for name, weight in model.state_dict().items():
        values = []
        for part in _parts(name, weight, model, source):
            theirs = part.name.format(prefix="")
            if re.fullmatch(zeros, theirs):
                values.append(torch.zeros(part.rows.shape))
            elif theirs in stored:
                values.append(_shaped(stored.pop(theirs), part, f"{theirs} in {folder}"))
            else:
                missing.append(theirs + " (for tie_word_embeddings=False)" * (theirs == head))
        if not missing:
            filled[name] = torch.cat(values).to(weight.dtype).contiguous()
    extra = [
        name for name in stored if not re.fullmatch(f"{family.spare}|{source.head.spare}", name)
    ]
    faults = [
        f"{len(names)} {fault}, such as {', '.join(names[:3])}"
        for names, fault in ((missing, "missing"), (extra, "extra"))
        if names
    ]
    if faults:
        raise UsageError(
            f"The weights in {folder} do not match its config of a {source.architecture}: "
            f"{'; '.join(faults)}."
        )
    model.load_state_dict(filled, assign=True)


def as_theirs(ours: Weights, model: Model, target: Original) -> Weights:
    """The weights under their names. Their config gets any bias that has left zero."""
    prefix = "" if target.head.bare else target.family.prefix
    theirs = {
        part.name.format(prefix=prefix): (part.rows.T if part.turned else part.rows)
        for name, weight in ours.items()
        for part in _parts(name, weight, model, target)
    }
    for option, pattern in target.family.zeros.items():
        biases = [name for name in theirs if re.fullmatch(pattern, name)]
        used = bool(biases) and getattr(target.config, option)
        setattr(target.config, option, used or any(theirs[name].any() for name in biases))
        for name in () if getattr(target.config, option) else biases:
            del theirs[name]
    theirs = {
        name: w.to("cpu", torch.float32, copy=True).contiguous() for name, w in theirs.items()
    }
    target.family.depart(theirs, target.config)
    return theirs


def _parts(name: str, weight: Tensor, model: Model, source: Original) -> Iterator[_Part]:
    family, inside = source.family, re.fullmatch(r"encoder\.blocks\.(\d+)\.(.*)", name)
    if inside:
        table, start, name = family.layer, "{prefix}" + family.layers.format(inside[1]), inside[2]
    elif name.startswith("head."):
        table, start = source.head.names, ""
    else:
        table, start = family.outer, "{prefix}"
    ours = next(each for each in table if name.startswith(each))
    theirs = table[ours]
    names = [theirs] if isinstance(theirs, str) else theirs
    inner = model.encoder.config
    shares = (
        [inner.heads, inner.key_heads, inner.key_heads] if len(names) == 3 else [1] * len(names)
    )
    split = weight.split([len(weight) * share // sum(shares) for share in shares])
    turned = bool(inside) and family.transposed and weight.ndim == 2
    for each, rows in zip(names, split, strict=True):
        yield _Part(start + each + name.removeprefix(ours), rows, turned)


def _shaped(value: Tensor, part: _Part, name: str) -> Tensor:
    wanted = part.rows.T if part.turned else part.rows
    if value.squeeze().shape != wanted.squeeze().shape or not value.is_floating_point():
        raise UsageError(
            f"{name} is {value.dtype} of shape {tuple(value.shape)}, but the config calls for "
            f"floats of shape {tuple(wanted.shape)}."
        )
    value = value.reshape(wanted.shape)
    return value.T if part.turned else value


def present(folder: Path) -> bool:
    return (folder / WHOLE).exists() or (folder / _INDEX).exists()


def read(folder: Path, source: Original) -> Weights:
    """Under the family's usual names."""
    if not present(folder):
        pickled = any(folder.glob("pytorch_model*.bin"))
        raise FileNotFoundError(
            f"{folder} has no {WHOLE}. {PICKLE if pickled else 'Copy it again.'}"
        )
    path, names = folder / WHOLE, {WHOLE}
    stored: Weights = {}
    try:
        if not path.exists():
            path = folder / _INDEX
            names = set(json.loads(path.read_bytes())["weight_map"].values())
        for name in sorted(names):
            path = folder / Path(name).name
            stored |= safetensors.torch.load_file(path)
    except (safetensors.SafetensorError, FileNotFoundError, ValueError, KeyError) as error:
        raise UsageError(f"{path} is missing or cut off ({error}). Copy it again.") from None
    weights: Weights = {}
    for name, value in stored.items():
        usual = name.removeprefix(source.family.prefix)
        for pattern, replacement in source.family.renamed.items():
            usual = re.sub(pattern, replacement, usual)
        if weights.setdefault(usual, value) is not value:
            raise UsageError(f"The weights in {folder} hold {usual} twice, once as {name}.")
    return weights
