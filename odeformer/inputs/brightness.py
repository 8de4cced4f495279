"""Turning pictures of more than 8 bits into bytes.

Such a file does not say which value is white: a camera's 12 bits are stored in 16. So one level
is found for all the training pictures, and the model keeps it.
"""

import warnings
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image

KINDS = ("float", "integer")
_LEVELS = (255, 1023, 4095, 16383, 65535)
_OVERSHOOT = 1.5  # filters and resizing take floats past white


def kind_of(image: Image.Image) -> str | None:
    return {"F": "float", "I": "integer"}.get(image.mode[0])


def top(image: Image.Image) -> float:
    """The brightest value, but for a few hot pixels."""
    return float(np.quantile(_values(image), 0.999, method="lower"))


def level_above(kind: str, value: float) -> float:
    levels, slack = ((1, *_LEVELS), _OVERSHOOT) if kind == "float" else (_LEVELS, 1)
    return float(next((level for level in levels if value <= slack * level), value))


def in_bytes(image: Image.Image, white: Mapping[str, float], path: Path) -> Image.Image:
    if (kind := kind_of(image)) is None:
        return image
    values, level = _values(image), white.get(kind)
    if level is None:  # the model saw no such picture, or is from before levels were stored
        fitting = level_above(kind, top(image))
        level = 65535 if "16" in image.mode or fitting > 255 else fitting
        if level != (1 if kind == "float" else fitting) or level == 255:
            warnings.warn(
                f"The model does not know which value is white in {kind} pictures such as those "
                f"in {path.parent}, and takes {level:g}. If that is wrong, save them with 8 bits.",
                stacklevel=2,
            )
    if np.mean((values > _OVERSHOOT * level) | (values < (1 - _OVERSHOOT) * level)) > 0.01:
        warnings.warn(
            f"Pictures in {path.parent} have values far outside 0 to {level:g}, which become black "
            "or white. Rescale them, or train with another --data.white.",
            stacklevel=2,
        )
    return Image.fromarray((values.clip(0, level) * (255 / level)).round().astype(np.uint8))


def _values(image: Image.Image) -> np.ndarray:
    return np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
