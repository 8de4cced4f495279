"""`from_pretrained`: any model that we can open, by folder or Hub name."""

import glob
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from odeformer import migrations
from odeformer.errors import UsageError
from odeformer.pretrained import generation, pictures, sentences, text, weights
from odeformer.pretrained.folding import fold, folded_shape
from odeformer.pretrained.options import read_json, unsupported
from odeformer.pretrained.original import Original, original
from odeformer.tasks import loading
from odeformer.tasks.common.model import Model
from odeformer.tasks.common.spec import InputSpec
from odeformer.tasks.images.model import ImageClassifier
from odeformer.tasks.text.language.masked import MaskedLanguageModel
from odeformer.tasks.text.language.model import LanguageModel
from odeformer.tasks.text.tokens.tokenizer import Tokenizer
from odeformer.transformer import saving
from odeformer.transformer.hub import asking_the_hub, locate

_FILES = (*weights.FILES, *pictures.FILES, *text.FILES, *sentences.FILES, generation.FILE)


def from_pretrained(
    name_or_folder: str | PathLike[str],
    *,
    weight_sets: int | None = None,
    sandwich: int = 0,
    revision: str | None = None,
) -> Any:
    """A model of transformers as our own, or one of our own, in evaluation mode.

    A converted model has a weight set per layer under Euler, and gives the original's logits, or
    without a head its states. It brings its tokenizer or preprocessing, and its labels. No code or
    pickle of the model is run.

    Args:
        name_or_folder: A folder, or a name on the Hugging Face Hub.
        weight_sets: Merge the layers inside the sandwich into this many sets.
        sandwich: Keep this many layers on each side out of the solve.
        revision: A branch, tag or commit on the Hub.
    """
    stored = read_json(locate(name_or_folder, [saving.CONFIG], revision) / saving.CONFIG)
    if not stored:
        raise UsageError(f"{name_or_folder} holds no model: its {saving.CONFIG} is missing.")
    if migrations.is_description(stored):
        model = loading.load(locate(name_or_folder, saving.FILES, revision))
    else:
        source = original(stored, name_or_folder)  # both refuse before a download that may be long
        folded_shape(source.settings()["depth"], weight_sets, sandwich)
        folder = locate(name_or_folder, _FILES, revision)
        if shards := [glob.escape(name) for name in weights.names_in(folder) if name not in _FILES]:
            folder = locate(name_or_folder, [*_FILES, *shards], revision)
        hub_name = None if Path(name_or_folder).expanduser().is_dir() else str(name_or_folder)
        if hub_name and not weights.files_in(folder):
            _require_the_hub(hub_name, revision)
        model = _converted(source, stored, folder)
        model.base_model = hub_name
    return model if weight_sets is None and sandwich == 0 else fold(model, weight_sets, sandwich)


def _require_the_hub(name: str, revision: str | None) -> None:
    """Without a network, its client gives whatever part of a model it has kept."""
    import huggingface_hub

    with asking_the_hub(name):
        huggingface_hub.list_repo_files(name, revision=revision)


def _converted(source: Original, stored: dict[str, Any], folder: Path) -> Model:
    origin = {
        "config": {name: value for name, value in stored.items() if not name.startswith("_")},
        "sentences": {} if source.head.classifies else sentences.read_files(folder),
    }
    if origin["sentences"]:  # whose config often names a head that it was saved without
        source = source.without_head()
    found = weights.read(folder, source)
    if source.head.model is LanguageModel:
        origin["generation"] = generation.read(folder, source.config.to_dict() | stored)
    preprocessing, tokenizer = None, None
    if source.head.model is ImageClassifier:
        preprocessing = pictures.read_preprocessing(folder, source)
        source.config.image_size = list(preprocessing.size)
    elif text.has_tokenizer(folder):
        tokenizer = _read_tokenizer(source, folder, origin)

    settings = source.settings() | sentences.pooling_settings(origin["sentences"])
    if "pooler.dense.weight" in found:
        settings |= source.head.pooler(source.config)
    if tokenizer is not None and source.head.model is MaskedLanguageModel:
        settings["mask_id"] = tokenizer.mask_id
    with torch.device("meta"):
        model = source.head.model(**settings)
    weights.fill(model, source, found)
    labels = source.config.id2label
    classes = [str(labels.get(n, f"LABEL_{n}")) for n in range(settings.get("num_classes", 0))]
    model.spec = InputSpec(
        classes=classes or None, preprocessing=preprocessing, tokenizer=tokenizer
    )
    model.origin = origin
    return model.eval()


def _read_tokenizer(source: Original, folder: Path, origin: dict[str, Any]) -> Tokenizer:
    """What only the way back needs goes into `origin`."""
    config, settings, theirs = source.config, source.settings(), text.open_tokenizer(folder)
    origin["tokenizer"] = {name: getattr(theirs, name) for name in text.OPTIONS.harmless.split()}
    longest = config.max_position_embeddings if settings.get("sliding") else settings["context"]
    options = sentences.options_in(origin["sentences"])
    tokenizer = text.converted(theirs, longest, options, **origin.pop("generation", {}))
    reads_last = source.head.classifies and settings["pooling"] == "last"
    if reads_last and tokenizer.framed([-1])[-1] == config.pad_token_id:
        reason = "Each text ends with that token, which transformers would take for padding."
        raise unsupported("pad_token_id", config.pad_token_id, reason)
    return tokenizer
