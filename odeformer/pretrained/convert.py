"""`from_pretrained`: any model that we can open, by folder or Hub name."""

import json
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from odeformer.errors import UsageError
from odeformer.models import registry, saving
from odeformer.models.base import Model
from odeformer.models.hub import locate
from odeformer.pretrained import inputs, weights
from odeformer.pretrained.families import ACTIVATIONS, FAMILIES, Family
from odeformer.pretrained.folding import fold, folded_shape

_NEVER = ("auto_map", "quantization_config", "pruned_heads")  # in any family


def from_pretrained(
    name_or_folder: str | PathLike[str],
    *,
    weight_sets: int | None = None,
    sandwich: int = 0,
    revision: str | None = None,
) -> Any:
    """A GPT-2 or ViT model of transformers as our own, or one of our own, in evaluation mode.

    A converted model has a weight set per layer under Euler, and gives the original's logits. It
    brings its tokenizer, or its preprocessing and labels. No code or pickle of the model is run.

    Args:
        name_or_folder: A folder, or a name on the Hugging Face Hub.
        weight_sets: Merge the layers inside the sandwich into this many sets.
        sandwich: Keep this many layers on each side out of the solve.
        revision: A branch, tag or commit on the Hub.
    """
    stored = _read_config(locate(name_or_folder, [saving.CONFIG], revision), name_or_folder)
    folding = weight_sets is not None or sandwich != 0
    if "format_version" in stored:
        model = registry.load(locate(name_or_folder, saving.FILES, revision))
    else:
        family, config = _family(stored, name_or_folder)  # before a download that may be long
        folded_shape(config.num_hidden_layers, weight_sets, sandwich)
        folder = locate(name_or_folder, [*weights.FILES, *inputs.FILES], revision)
        model = _converted(family, config, folder)
        model.base_model = (
            None if Path(name_or_folder).expanduser().is_dir() else str(name_or_folder)
        )
    return fold(model, weight_sets, sandwich) if folding else model


def _read_config(folder: Path, name: object) -> dict[str, Any]:
    try:
        return {**json.loads((folder / saving.CONFIG).read_bytes())}
    except (FileNotFoundError, ValueError, TypeError) as error:
        raise UsageError(
            f"{name} holds no model: its {saving.CONFIG} is missing or damaged ({error})."
        ) from None


def _family(stored: dict[str, Any], name: object) -> tuple[Family, Any]:
    """The family, and the config with the defaults of transformers filled in."""
    kind, architectures = stored.get("model_type"), stored.get("architectures") or []
    family = FAMILIES.get(str(kind))
    if family is None or not set(architectures) <= set(family.architectures):
        known = ", ".join(a for family in FAMILIES.values() for a in family.architectures)
        raise UsageError(
            f"{name} is a {', '.join(architectures) or 'model'} of the type {kind}, which is not "
            f"supported. These are: {known}."
        )
    for option in filter(stored.get, _NEVER):
        raise UsageError(
            f"{name} has {option} in its config, which is not supported: a model's own code is "
            "never run, and its weights must be whole."
        )
    try:
        from transformers import AutoConfig
    except ImportError:
        raise ImportError(
            f"Converting {name} needs the transformers extra. In a checkout of odeformer-torch, "
            "run: pip install '.[transformers]'"
        ) from None
    try:
        config = AutoConfig.for_model(**stored)
    except Exception as error:  # the library's checks raise classes of their own
        raise UsageError(f"The config of {name} is damaged: {error}") from None
    for option, valid in {**family.options, family.activation: tuple(ACTIVATIONS)}.items():
        if (value := getattr(config, option, valid[0])) not in valid:
            raise UsageError(
                f"{name} has {option}={value}, which is not supported. It must be "
                f"{' or '.join(map(str, valid))}."
            )
    return family, config


def _converted(family: Family, config: Any, folder: Path) -> Model:
    with torch.random.fork_rng([]):
        model = family.model(
            **family.settings(config),
            plain=True,
            dim=config.hidden_size,
            heads=config.num_attention_heads,
            depth=config.num_hidden_layers,
            block="sequential",
            weight_sets=config.num_hidden_layers,
            basis="piecewise",
            time_conditioning=False,
            sandwich=0,
            activation=ACTIVATIONS[getattr(config, family.activation)],
            norm="layer",
        )
    model.spec = inputs.read_spec(model, config, folder)
    weights.fill(model, family, config, folder)
    return model.eval()
