"""`from_pretrained`: any model that we can open, by folder or Hub name."""

from os import PathLike
from pathlib import Path
from typing import Any

import torch

from odeformer import migrations
from odeformer.errors import UsageError
from odeformer.inputs.spec import InputSpec
from odeformer.models import registry, saving
from odeformer.models.base import Model
from odeformer.models.hub import locate, not_given
from odeformer.models.image import ImageClassifier
from odeformer.models.language import LanguageModel, MaskedLanguageModel
from odeformer.pretrained import generation, options, pictures, text, weights
from odeformer.pretrained.family import Settings, unsupported
from odeformer.pretrained.folding import fold, folded_shape
from odeformer.pretrained.options import Original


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
    stored = options.read_json(locate(name_or_folder, [saving.CONFIG], revision) / saving.CONFIG)
    if not stored:
        raise UsageError(f"{name_or_folder} holds no model: its {saving.CONFIG} is missing.")
    folding = weight_sets is not None or sandwich != 0
    if migrations.is_description(stored):
        model = registry.load(locate(name_or_folder, saving.FILES, revision))
    else:
        source = options.original(stored, name_or_folder)  # before a download that may be long
        folded_shape(source.settings()["depth"], weight_sets, sandwich)
        files = pictures.FILES if source.head.model is ImageClassifier else text.FILES
        folder = locate(name_or_folder, [*weights.FILES, *files], revision)
        on_hub = not Path(name_or_folder).expanduser().is_dir()
        if on_hub and not weights.present(folder):
            raise _no_weights(str(name_or_folder), revision)
        model = _converted(source, stored, folder)
        options.warn_of(options.unknown_options(stored, source), saving.CONFIG)
        model.base_model = str(name_or_folder) if on_hub else None
    return fold(model, weight_sets, sandwich) if folding else model


def _no_weights(name: str, revision: str | None) -> FileNotFoundError:
    """Without a network, the Hub's client gives whatever part of a model it has kept."""
    import huggingface_hub

    try:
        huggingface_hub.list_repo_files(name, revision=revision)
    except Exception as error:  # the library passes on its HTTP client's own
        return not_given(name, error)
    return FileNotFoundError(f"{name} has no {weights.WHOLE}. {weights.PICKLE}")


def _converted(source: Original, stored: dict[str, Any], folder: Path) -> Model:
    config, found = source.config, weights.read(folder, source)
    origin = {"config": {name: value for name, value in stored.items() if name[:1] != "_"}}
    if source.head.model is ImageClassifier:
        preprocessing = pictures.read_preprocessing(folder, source)
        config.image_size = list(preprocessing.size)
        settings, inputs = source.settings(), {"preprocessing": preprocessing}
    else:
        settings = source.settings()
        inputs = {"tokenizer": _read_text(source, folder, settings, origin)}
        if source.head.bare and "pooler.dense.weight" in found:  # kept for the way back
            settings["head_activation"] = "tanh"
    count = settings.get("num_classes")
    classes = [str(config.id2label[n]) for n in range(count)] if count else None
    with torch.device("meta"):
        model = source.head.model(**settings)
    weights.fill(model, source, found, folder)
    model.spec, model.origin = InputSpec(classes=classes, **inputs), origin  # type: ignore[arg-type]
    return model.eval()


def _read_text(source: Original, folder: Path, settings: Settings, origin: dict[str, Any]) -> Any:
    """The tokenizer. It adds what the text's files say to `settings` and `origin`."""
    config, given = source.config, {}
    if source.head.model is LanguageModel:
        if (folder / generation.FILE).exists():
            given = options.read_json(folder / generation.FILE)
            options.warn_of([n for n in given if not generation.is_option(n)], generation.FILE)
        else:
            given = {name: getattr(config, name) for name in ("bos_token_id", "eos_token_id")}
            given |= {k: v for k, v in origin["config"].items() if generation.is_option(k)}
    tokenizer, origin["tokenizer"] = text.read_tokenizer(folder, given)
    if not settings.get("num_classes"):
        origin["sentences"] = text.sentence_files(folder)
        settings |= text.sentence_settings(origin["sentences"])
    if tokenizer is not None and source.head.model is MaskedLanguageModel:
        settings["mask_id"] = tokenizer.mask_id
    takes_last = settings.get("num_classes") and settings.get("pooling") == "last"
    if takes_last and tokenizer and tokenizer.framed([-1])[-1] == config.pad_token_id:
        reason = "Each text ends with that token, which transformers would take for padding."
        raise unsupported("pad_token_id", config.pad_token_id, reason)
    return tokenizer
