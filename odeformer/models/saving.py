"""A model on disk: `config.json`, `model.safetensors`, and for text `tokenizer.json`."""

import json
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import nn

from odeformer.errors import UsageError
from odeformer.files import replacing, write_text
from odeformer.inputs.preprocessing import Preprocessing
from odeformer.inputs.tokenizer import Tokenizer
from odeformer.integrate.solver import Solver
from odeformer.models.base import Model
from odeformer.models.image import ImageClassifier
from odeformer.models.language import LanguageModel, MaskedLanguageModel
from odeformer.models.text import TextClassifier
from odeformer.models.transformer import ODETransformer
from odeformer.models.translator import Translator

# 2 adds `plain`, `preprocessing`, `stop_ids` and a bare transformer. Their defaults read 1.
FORMAT_VERSION = 2
CONFIG, WEIGHTS, TOKENIZER = "config.json", "model.safetensors", "tokenizer.json"
FILES = (CONFIG, WEIGHTS, TOKENIZER)
_BARE = "ODETransformer"
MODELS: dict[str, type[Model]] = {
    model.task: model
    for model in (ImageClassifier, LanguageModel, MaskedLanguageModel, TextClassifier, Translator)
}


def load(folder: str | PathLike[str]) -> Any:
    """The model of a run folder, as a plain `nn.Module` on the CPU, in evaluation mode.

    It runs no code from the folder, and does not import Lightning.
    """
    folder = Path(folder)
    config = read_config(folder)
    if config["task"] not in (*MODELS, _BARE):
        raise UsageError(
            f"{folder} holds a {config['task']}, a class from outside odeformer, which is never "
            f"imported on a file's word. Name it on the command line with --model {config['task']}"
            f", or build it and call safetensors.torch.load_model(task, '{folder / WEIGHTS}')."
        )
    try:
        with torch.random.fork_rng([]):
            model = _bare(config) if config["task"] == _BARE else _model(config)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{folder / CONFIG} does not describe a model: {error}") from None
    if config.get("tokenizer") and isinstance(model, Model):
        model.tokenizer = Tokenizer.stored(folder / TOKENIZER, config.get("stop_ids"))
    load_weights(model, folder)
    return model.eval()


def load_task_model(folder: str | PathLike[str]) -> Model:
    model = load(folder)
    if not isinstance(model, Model):
        raise UsageError(
            f"{folder} holds a bare ODETransformer, with no embedding or head. Use it from Python."
        )
    return model


def _model(config: dict[str, Any]) -> Model:
    model = MODELS[config["task"]](**config["settings"], solver=config["solver"])
    model.classes, model.base_model = config.get("classes"), config.get("base_model")
    if config.get("preprocessing"):
        model.preprocessing = Preprocessing(**config["preprocessing"])
    return model


def _bare(config: dict[str, Any]) -> ODETransformer:
    model = ODETransformer(**config["settings"], solver=config["solver"])
    if config.get("final_norm"):
        model.final_norm = nn.LayerNorm(model.dim, **config["final_norm"])
    return model


def save(model: Any, folder: Path, notes: dict[str, str] | None = None) -> None:
    described = _describe(model) if isinstance(model, Model) else _describe_bare(model)
    if callable(described["settings"].get("block")):
        raise UsageError(
            "A block of your own cannot be stored by name, since loading runs no code. Save the "
            "weights with safetensors.torch.save_model, and build the model again to load them."
        )
    if described.get("tokenizer"):
        write_text(folder / TOKENIZER, model.tokenizer.to_json())
    save_module(model, described, model.solver, folder, notes)


def _describe(model: Model) -> dict[str, Any]:
    return {
        "task": model.task,
        "base_model": model.base_model,
        "settings": model.settings,
        "classes": model.classes,
        "preprocessing": model.preprocessing and asdict(model.preprocessing),
        "tokenizer": model.tokenizer is not None,
        "stop_ids": model.tokenizer and model.tokenizer.stop_ids,
    }


def _describe_bare(model: ODETransformer) -> dict[str, Any]:
    described: dict[str, Any] = {"task": _BARE, "settings": model.config.settings()}
    if type(norm := model.final_norm) is nn.LayerNorm:
        affine = {"elementwise_affine": norm.elementwise_affine, "bias": norm.bias is not None}
        described["final_norm"] = {"eps": norm.eps, **affine}
    elif not isinstance(norm, nn.Identity):
        raise UsageError(f"Of final norms only nn.LayerNorm can be stored, not {norm}.")
    return described


def save_module(
    module: nn.Module,
    described: dict[str, Any],
    solver: Solver | None,
    folder: Path,
    notes: dict[str, str] | None,
) -> None:
    """The weights go last, so that a folder that has them is whole."""
    stored = None if solver is None else asdict(solver)
    _write_config(folder, {"format_version": FORMAT_VERSION, **described, "solver": stored})
    with replacing(folder / WEIGHTS) as scratch:
        safetensors.torch.save_model(module, str(scratch), notes)
        scratch.chmod((folder / CONFIG).stat().st_mode)  # safetensors hides it from other users


def store_solver(folder: Path, solver: Solver) -> None:
    _write_config(folder, read_config(folder) | {"solver": asdict(solver)})


def _write_config(folder: Path, config: dict[str, Any]) -> None:
    write_text(folder / CONFIG, json.dumps(config, indent=2, ensure_ascii=False) + "\n")


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / CONFIG
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder. Give the --out folder of a run.")
    if not path.is_file():
        raise FileNotFoundError(
            f"{folder} holds no model: it has no {CONFIG}. Give the --out folder of a run. If "
            "that run stopped before its first validation, finish it with fit --resume."
        )
    try:
        config = json.loads(path.read_bytes())
        if config["format_version"] <= FORMAT_VERSION:
            return config | {name: config[name] for name in ("task", "settings", "solver")}
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"{path} is damaged, or not an odeformer model's ({error!r}). Copy it again."
        ) from None
    raise UsageError(
        f"{path} has format version {config['format_version']}, and this odeformer reads up to "
        f"{FORMAT_VERSION}. Upgrade odeformer."
    )


def load_weights(module: nn.Module, folder: Path) -> None:
    path = folder / WEIGHTS
    try:
        safetensors.torch.load_model(module, path, strict=True)
    except (safetensors.SafetensorError, FileNotFoundError) as error:
        raise UsageError(f"{path} is missing or cut off ({error}). Copy it again.") from None
    except RuntimeError as error:
        raise UsageError(f"{path} does not match {CONFIG}. {error}") from None


def read_notes(folder: Path) -> dict[str, str]:
    """What was saved beside the weights, in the same file so that the two never disagree."""
    try:
        with safetensors.safe_open(folder / WEIGHTS, "pt") as weights:
            return weights.metadata() or {}
    except (safetensors.SafetensorError, FileNotFoundError):
        return {}
