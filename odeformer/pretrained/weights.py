"""Moving weights between a model of transformers and ours. That library reads and writes them."""

import re
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor

from odeformer.errors import UsageError
from odeformer.pretrained.family import Weights
from odeformer.pretrained.options import blaming, read_json
from odeformer.pretrained.original import Original
from odeformer.tasks.common.model import Model

_ADAPTER, _WHOLE, _INDEX = (
    "adapter_config.json",
    "model.safetensors",
    "model.safetensors.index.json",
)
FILES = (_WHOLE, _INDEX, _ADAPTER)


def names_in(folder: Path) -> list[str]:
    """Of the files with the weights: one, or else the shards that the index names."""
    if (folder / _WHOLE).exists():
        return [_WHOLE]
    with blaming(f"{folder / _INDEX} is damaged"):
        names = sorted(set(read_json(folder / _INDEX).get("weight_map", {}).values()))
        paths = [PurePosixPath(name.replace("\\", "/")) for name in names]
    for path in paths:
        if path.suffix != ".safetensors" or path.is_absolute() or ".." in path.parts:
            raise UsageError(f"{folder / _INDEX} names {path}, no .safetensors file of that model.")
    return names


def files_in(folder: Path) -> list[Path]:
    return [folder / name for name in names_in(folder) if (folder / name).exists()]


def _load(folder: Path, source: Original) -> tuple[Any, dict[str, Any]]:
    """The model of transformers, and that library's report of the weights that did not fit."""
    if not files_in(folder):
        raise FileNotFoundError(
            f"{folder} has no model.safetensors. A pickle such as pytorch_model.bin could run "
            "code, so it is never read. If you trust one, load and save it with transformers."
        )
    if (folder / _ADAPTER).exists():
        raise UsageError(f"{folder} has an {_ADAPTER}. In PEFT, call merge_and_unload first.")
    for file in files_in(folder):
        file.open("rb").close()  # safetensors would call any fault of the disk a missing file
    with blaming(f"The weights in {folder} are damaged or cut off"):
        return source.model_class.from_pretrained(
            folder,
            config=source.config,
            dtype=torch.float32,
            use_safetensors=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )


def read(folder: Path, source: Original) -> Weights:
    """The config learns whether the head is in fact tied.

    Weights of other heads are passed over, but none is drawn at random and no layer is left out.
    """
    theirs, report = _load(folder, source)
    optional = () if source.head.classifies else ("pooler", "seq_relationship")
    in_a_layer = source.family.layers.format(r"\d+") + ".*(?<!masked_bias)$"
    faults = {
        "missing": [n for n in report["missing_keys"] if set(n.split(".")).isdisjoint(optional)],
        "extra": [n for n in report["unexpected_keys"] if re.search(in_a_layer, n)],
        "not of the shape that the config calls for": [n for n, *_ in report["mismatched_keys"]],
    }
    for fault, names in faults.items():
        if names:
            untied = " (for tie_word_embeddings=False)" if names == ["lm_head.weight"] else ""
            shown = ", ".join(_short(name, theirs) for name in sorted(names)[:3])
            raise UsageError(
                f"The weights in {folder} do not match its config of a {source.architecture}: "
                f"{len(names)} {fault}, such as {shown}{untied}."
            )
    if (head := theirs.get_output_embeddings()) is not None:
        source.config.tie_word_embeddings = head.weight is theirs.get_input_embeddings().weight
    state = theirs.state_dict()
    return {_short(name, theirs): state[name] for name in state.keys() - report["missing_keys"]}


def fill(model: Model, source: Original, theirs: Weights) -> None:
    """Give a model on the meta device its weights. A bias that they leave out is zero."""
    source.family.fit_positions(theirs, source.config)
    ours = {}
    for name, weight in model.state_dict().items():
        parts = _take_parts(name, source, theirs) or [torch.zeros(weight.shape)]
        ours[name] = torch.cat(parts).reshape(weight.shape).contiguous()
    model.load_state_dict(ours, assign=True)


def write(ours: Weights, target: Original, folder: Path) -> None:
    """With its config, which gets any bias that has left zero."""
    for option, pattern in target.family.optional_biases.items():
        if any(weight.any() for name, weight in ours.items() if re.search(pattern, name)):
            setattr(target.config, option, True)
    with torch.random.fork_rng([]):
        model = target.model_class(target.config)
    state = model.state_dict()
    theirs = {_short(name, model): weight for name, weight in state.items()}
    target.family.fit_positions(theirs, target.config)
    for name, weight in ours.items():
        start = 0
        for part in _take_parts(name, target, theirs):
            part.copy_(weight.flatten()[start : start + part.numel()].view(part.shape))
            start += part.numel()
    unfilled_pooler = {name for name in theirs if name.startswith("pooler.")}
    model.save_pretrained(folder, state_dict={n: state[n] for n in state.keys() - unfilled_pooler})
    for file in files_in(folder):  # which safetensors hides from other users
        file.chmod((folder / "config.json").stat().st_mode)


def _short(name: str, theirs: Any) -> str:
    return name.removeprefix(f"{theirs.base_model_prefix}.")


def _take_parts(name: str, source: Original, theirs: Weights) -> list[Tensor]:
    """Views of those of their weights whose rows make up ours of that name."""
    family, in_layer = source.family, re.fullmatch(r"encoder\.blocks\.(\d+)\.(.*)", name)
    table, layer = {**family.outer, **source.head.names}, ""
    if in_layer:
        table, layer, name = dict(family.layer), family.layers.format(in_layer[1]), in_layer[2]
    start = next(each for each in table if name.startswith(each))
    names = [layer + each + name.removeprefix(start) for each in table[start].split()]
    parts = [theirs.pop(each) for each in names if each in theirs]
    if not parts and not name.endswith(".bias"):
        raise UsageError(f"This version of transformers has no weight {names[0]}. Try another.")
    return [part.t() if in_layer and family.transposed else part for part in parts]
