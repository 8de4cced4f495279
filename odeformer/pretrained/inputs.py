"""A pretrained model's tokenizer, or its preprocessing and labels."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from odeformer.errors import UsageError
from odeformer.inputs.preprocessing import Preprocessing
from odeformer.inputs.spec import InputSpec
from odeformer.inputs.tokenizer import Tokenizer
from odeformer.models.base import Model
from odeformer.models.image import ImageClassifier

_PROCESSOR = "preprocessor_config.json"
_VOCABULARIES = ("tokenizer.json", "vocab.json")
FILES = (_PROCESSOR, *_VOCABULARIES, "merges.txt", "tokenizer_config.json", "*_tokens*.json")
_RESAMPLING = {2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
_PROBE = "A naïve test, of 2 lines.\n The end"


def read_spec(model: Model, config: Any, folder: Path) -> InputSpec:
    if isinstance(model, ImageClassifier):
        classes = [str(config.id2label[n]) for n in range(config.num_labels)]
        return InputSpec(classes=classes, preprocessing=_preprocessing(model, folder))
    if any((folder / name).exists() for name in _VOCABULARIES):
        return InputSpec(tokenizer=_tokenizer(config, folder))
    warnings.warn(f"{folder} has no tokenizer, so the model takes only ids.", stacklevel=4)
    return InputSpec()


def _tokenizer(config: Any, folder: Path) -> Tokenizer:
    from transformers import AutoTokenizer

    try:
        theirs: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        inner = tokenizers.Tokenizer.from_str(theirs.backend_tokenizer.to_str())
    except Exception as error:  # the library raises nothing narrower
        raise UsageError(
            f"The tokenizer in {folder} is damaged or unsupported ({error})."
        ) from None
    ends = config.eos_token_id
    ours = Tokenizer(inner, [ends] if isinstance(ends, int) else list(ends or ()))
    if ours.encode(_PROBE) != theirs(_PROBE)["input_ids"]:
        raise UsageError(
            f"The tokenizer in {folder} adds tokens to each text (add_bos_token or add_eos_token), "
            "which is not supported."
        )
    return ours


def _preprocessing(model: ImageClassifier, folder: Path) -> Preprocessing:
    from transformers import AutoImageProcessor, ViTImageProcessor

    height, width = model.image_size
    theirs: Any = ViTImageProcessor(size={"height": height, "width": width})
    theirs.image_mean = theirs.image_std = 0.5  # for any number of channels
    if (folder / _PROCESSOR).exists():
        theirs = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    else:
        warnings.warn(
            f"{folder} has no {_PROCESSOR}, so pictures get ViT's usual mean and deviation of 0.5.",
            stacklevel=5,
        )
    size = {name: side for name, side in dict(theirs.size).items() if side is not None}
    unsupported = {
        "image_processor_type": not type(theirs).__name__.startswith(("ViTI", "DeiTI")),
        "size": theirs.do_resize and size != {"height": height, "width": width},
        "resample": theirs.resample not in _RESAMPLING,
        "do_center_crop": getattr(theirs, "do_center_crop", False),
        "do_pad": getattr(theirs, "do_pad", False),
    }
    for option in filter(unsupported.get, unsupported):
        raise UsageError(
            f"{option}={getattr(theirs, option, type(theirs).__name__)} in {folder / _PROCESSOR} "
            f"is not supported. Pictures must be stretched to {height} × {width}, bilinearly or "
            "bicubically."
        )
    scale = 255 * (theirs.rescale_factor if theirs.do_rescale else 1)
    mean, std = (
        (np.broadcast_to(values, model.channels) / scale).tolist()
        for values in ((theirs.image_mean, theirs.image_std) if theirs.do_normalize else (0, 1))
    )
    return Preprocessing([height, width], _RESAMPLING[theirs.resample], mean, std)
