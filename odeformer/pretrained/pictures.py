"""A pretrained model's preprocessing of pictures."""

from pathlib import Path
from typing import Any

import numpy as np

from odeformer.files.images import as_size
from odeformer.files.preprocessing import Preprocessing
from odeformer.pretrained.options import Options, blaming, is_there, unsupported
from odeformer.pretrained.original import Original

FILES = ("preprocessor_config.json", "processor_config.json")
RESAMPLING = {2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
OPTIONS = Options(
    applied="crop_size default_to_square do_center_crop do_normalize do_rescale do_resize "
    "image_mean image_std rescale_factor size",
    harmless="*data_format device disable_grouping do_convert_rgb image_seq_length pad_size "
    "return_tensors",
    only={
        "image_processor_type": ("ViTImageProcessor", "DeiTImageProcessor", "BitImageProcessor"),
        "resample": tuple(RESAMPLING),
        "do_pad": (None, False),
    },
)
_ONE_SIZE = "Pictures must end at the model's one size, by resizing or by a crop after that."


def read_preprocessing(folder: Path, source: Original) -> Preprocessing:
    from transformers import AutoImageProcessor

    size, channels = list(as_size(source.config.image_size)), source.config.num_channels
    if not any(is_there(folder / name) for name in FILES):
        return Preprocessing(size, "bilinear", mean=None, std=None)
    with blaming(f"The image processor in {folder} is damaged or unsupported"):
        theirs: Any = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    options = {name: getattr(theirs, name, None) for name in theirs.valid_kwargs.__annotations__}
    options["image_processor_type"] = type(theirs).__name__
    OPTIONS.check(options, FILES[0])

    resized = _sides(theirs.size) if theirs.do_resize else size
    cropped = options["do_center_crop"]
    final = _sides(theirs.crop_size) if cropped else resized
    fits = isinstance(final, list) and (final == size or source.family.any_size)
    if resized is None or not (fits or cropped):
        raise unsupported("size", _given(theirs.size), _ONE_SIZE)
    if cropped and not (fits and theirs.do_resize and _covers(resized, final)):
        raise unsupported("do_center_crop", True, _ONE_SIZE)
    scale = 255 * (theirs.rescale_factor if theirs.do_rescale else 1)
    mean, std = (
        (np.broadcast_to(values, channels) / scale).tolist()
        for values in ((theirs.image_mean, theirs.image_std) if theirs.do_normalize else (0, 1))
    )
    uncropped = resized if cropped else None
    return Preprocessing(final, RESAMPLING[theirs.resample], mean, std, uncropped)


def _given(size: Any) -> dict[str, int]:
    return {name: side for name, side in dict(size or {}).items() if side is not None}


def _sides(size: Any) -> Any:
    """[height, width], the length of the shorter side, or None for any other rule."""
    given = _given(size)
    if given.keys() == {"height", "width"}:
        return [given["height"], given["width"]]
    return given["shortest_edge"] if given.keys() == {"shortest_edge"} else None


def _covers(resized: int | list[int], crop: list[int]) -> bool:
    return all(side >= cut for side, cut in zip(as_size(resized), crop, strict=True))
