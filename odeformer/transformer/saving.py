"""A model on disk: `config.json`, `model.safetensors`, and for text `tokenizer.json`."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import nn

from odeformer import migrations
from odeformer.errors import UsageError
from odeformer.files.safe import replacing, write_text
from odeformer.integrate.sharding import holds_sharded
from odeformer.integrate.solver import Solver
from odeformer.transformer.weights import plain_weights

CONFIG, WEIGHTS, TOKENIZER = "config.json", "model.safetensors", "tokenizer.json"
FILES = (CONFIG, WEIGHTS, TOKENIZER)


def restore(kind: Any, folder: Path, weights: bool = True) -> Any:
    """The folder's model, which is of that `Shareable` class, in evaluation mode.

    Without `weights` it is on the meta device, and the file is only checked against it.
    """
    config = read_config(folder)
    try:
        with torch.random.fork_rng([]) if weights else torch.device("meta"):
            model = kind.from_description(config)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{folder / CONFIG} does not describe a model: {error}") from None
    model.read_files(folder, config)
    load_weights(model, folder, shapes_only=not weights)
    return model.eval()


def stored_weights(model: Any) -> dict[str, torch.Tensor]:
    """The weights of a `Shareable`, or an error if it would load as another model."""
    if holds_sharded(model):
        raise UsageError(
            "This device holds only a part of a sharded model. Load a checkpoint, or torch's "
            "get_model_state_dict with full_state_dict=True, into a new model, and store that."
        )
    described = model.description() | {"solver": model.solver}
    if callable(described["settings"].get("block")):
        raise UsageError(
            "A block of your own cannot be stored by name, since loading runs no code. Save the "
            "weights with safetensors.torch.save_model, and build the model again to load them."
        )
    ours = next(kind for kind in type(model).__mro__ if kind.__module__.startswith("odeformer."))
    with torch.device("meta"):
        built = ours.from_description(described)  # type: ignore[attr-defined]
    return plain_weights(model, built)


def save(
    model: Any, folder: Path, notes: dict[str, str] | None = None, chosen: Mapping[str, Any] = {}
) -> None:
    weights, described = stored_weights(model), model.description()
    if any(weight.is_meta for weight in weights.values()):
        raise UsageError("The model is on the meta device, so it has no weights to store yet.")
    _write_config(folder, described | {"solver": asdict(model.solver)}, chosen)
    model.write_files(folder)
    _write_weights(folder, weights, notes)


def save_module(
    module: nn.Module,
    described: dict[str, Any],
    folder: Path,
    notes: dict[str, str],
    chosen: Mapping[str, Any],
) -> None:
    """Store a user's own module as it is. Only its class can open it again."""
    _write_config(folder, described, chosen)
    _write_weights(folder, module.state_dict(), notes)


def store_choice(folder: Path, solver: Solver, **settings: Any) -> None:
    """How to run the stored weights: a solver, and settings that shape no weight."""
    chosen = read_choice(folder) | {"solver": asdict(solver)} | settings
    _write_config(folder, read_config(folder), chosen)


def read_choice(folder: Path) -> dict[str, Any]:
    """What `store_choice` was given, which holds for the run's later weights too."""
    described = read_config(folder)
    values = described["settings"] | {"solver": described["solver"]}
    return {name: values[name] for name in described.get("chosen", ()) if name in values}


def _write_config(folder: Path, described: dict[str, Any], chosen: Mapping[str, Any]) -> None:
    if chosen:
        settings = described["settings"] | chosen
        solver = settings.pop("solver")
        described = described | {"settings": settings, "solver": solver, "chosen": list(chosen)}
    text = json.dumps(migrations.stamp(described), indent=2, ensure_ascii=False)
    write_text(folder / CONFIG, text + "\n")


def _write_weights(
    folder: Path, weights: dict[str, torch.Tensor], notes: dict[str, str] | None
) -> None:
    """They go last, so that a folder that has them is whole."""
    apart, seen = {}, set()
    for name, weight in weights.items():  # safetensors refuses two names for the same memory
        address = weight.untyped_storage().data_ptr()
        apart[name] = (weight.clone() if address in seen else weight).contiguous()
        seen.add(address)
    notes = {name: str(note) for name, note in migrations.stamp(notes or {}).items()}
    with replacing(folder / WEIGHTS) as scratch:
        safetensors.torch.save_file(apart, scratch, notes)
        scratch.chmod((folder / CONFIG).stat().st_mode)  # safetensors hides it from other users


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / CONFIG
    if not folder.is_dir():
        raise FileNotFoundError(
            f"{folder} is not a folder. Give the --out folder of a run, or for a model on the Hub "
            "that of odeformer convert."
        )
    if not path.is_file():
        raise FileNotFoundError(
            f"{folder} holds no model: it has no {CONFIG}. Give the --out folder of a run. If "
            "that run stopped before its first validation, finish it with fit --resume."
        )
    try:
        stored = json.loads(path.read_bytes())
        if "model_type" not in stored:
            return migrations.description(stored, path)
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(
            f"{path} is damaged, or not an odeformer model's ({error!r}). Copy it again."
        ) from None
    raise UsageError(
        f"{folder} holds a model of transformers. Run odeformer convert {folder} --out RUN and "
        "give that RUN, or in Python open it with of.from_pretrained."
    )


def read_weights(folder: Path) -> dict[str, torch.Tensor]:
    """The file is mapped, so a tensor takes memory only from when it is read until it is freed."""
    path = folder / WEIGHTS
    try:
        tensors = safetensors.torch.load_file(path)
    except (safetensors.SafetensorError, FileNotFoundError) as error:
        raise UsageError(f"{path} is missing or cut off ({error}). Copy it again.") from None
    return migrations.weights(tensors, read_notes(folder), read_config(folder)["settings"], path)


def load_weights(module: nn.Module, folder: Path, shapes_only: bool = False) -> None:
    stored = read_weights(folder)
    if shapes_only:
        stored = {name: weight.to("meta") for name, weight in stored.items()}
    own = module.state_dict(keep_vars=True)
    found = {id(own[name]): weight for name, weight in stored.items() if name in own}
    tied = {name: found[id(weight)] for name, weight in own.items() if id(weight) in found}
    try:
        module.load_state_dict(tied | stored)  # a tied weight may be stored under one name
    except RuntimeError as error:
        raise UsageError(f"{folder / WEIGHTS} does not match {CONFIG}. {error}") from None


def read_notes(folder: Path) -> dict[str, str]:
    """What was saved beside the weights, in the same file so that the two never disagree."""
    try:
        with safetensors.safe_open(folder / WEIGHTS, "pt") as weights:
            return weights.metadata() or {}
    except (safetensors.SafetensorError, FileNotFoundError):
        return {}
