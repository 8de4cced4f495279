"""A pretrained model's preprocessing of pictures."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from odeformer.errors import UsageError
from odeformer.inputs.images import as_size
from odeformer.inputs.preprocessing import Preprocessing
from odeformer.pretrained.options import Original, read_json, warn_of

FILES = ("preprocessor_config.json", "processor_config.json")
RESAMPLING = {2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
_KNOWN = (
    "crop_size data_format default_to_square device disable_grouping do_center_crop do_convert_rgb "
    "do_normalize do_pad do_rescale do_resize feature_extractor_type image_mean "
    "image_processor_type image_std input_data_format processor_class resample rescale_factor "
    "return_tensors size"
)


def read_preprocessing(folder: Path, source: Original) -> Preprocessing:
    size, channels = list(as_size(source.config.image_size)), source.config.num_channels
    stored = read_json(path := folder / FILES[1]).get("image_processor")
    stored = stored or read_json(path := folder / FILES[0])
    if not stored:
        warnings.warn(
            f"{folder} has no {FILES[0]}, so pictures get ViT's usual mean and deviation of 0.5.",
            stacklevel=4,
        )
        return Preprocessing(size, "bilinear", [0.5] * channels, [0.5] * channels)
    theirs = _processor(folder, path)
    resize, cropped = _sides(theirs.size), getattr(theirs, "do_center_crop", False)
    final = _sides(theirs.crop_size) if cropped else resize if theirs.do_resize else size
    fits = isinstance(final, list) and (final == size or source.family.any_size)
    unsupported = {
        "image_processor_type": not type(theirs).__name__.startswith(("ViTI", "DeiTI", "BitI")),
        "size": (theirs.do_resize and resize is None) or not (fits or cropped),
        "do_center_crop": cropped and not (fits and theirs.do_resize and _covers(resize, final)),
        "resample": theirs.resample not in RESAMPLING,
        "do_pad": getattr(theirs, "do_pad", False),
    }
    for option in filter(unsupported.get, unsupported):
        raise UsageError(
            f"{option}={stored.get(option, type(theirs).__name__)} in {path} is not supported. "
            "Pictures must be resized, bilinearly or bicubically, and end at the model's one size "
            "by that or by a crop."
        )
    known = _KNOWN.split()
    warn_of([k for k, v in stored.items() if k not in known and k[0] != "_" and v], path.name)
    scale = 255 * (theirs.rescale_factor if theirs.do_rescale else 1)
    mean, std = (
        (np.broadcast_to(values, channels) / scale).tolist()
        for values in ((theirs.image_mean, theirs.image_std) if theirs.do_normalize else (0, 1))
    )
    return Preprocessing(final, RESAMPLING[theirs.resample], mean, std, resize if cropped else None)


def _processor(folder: Path, path: Path) -> Any:
    from transformers import AutoImageProcessor

    try:
        return AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the library raises nothing narrower
        raise UsageError(f"{path} is damaged or unsupported ({error}).") from None


def _sides(size: Any) -> Any:
    """[height, width], the length of the shorter side, or None for any other rule."""
    given = {name: side for name, side in dict(size or {}).items() if side is not None}
    if given.keys() == {"height", "width"}:
        return [given["height"], given["width"]]
    return given["shortest_edge"] if given.keys() == {"shortest_edge"} else None


def _covers(resize: int | list[int] | None, crop: list[int]) -> bool:
    return resize is not None and all(a >= b for a, b in zip(as_size(resize), crop, strict=True))
