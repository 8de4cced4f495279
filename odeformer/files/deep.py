"""Pictures of more than 8 bits, and turning them into bytes.

Such a file does not say which value is white: a camera's 12 bits are stored in 16. So one level
is found for all the training pictures, and the model keeps it.
"""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageFile

from odeformer.errors import UsageError

KINDS = ("float", "integer")
RAW = "raw"  # among a model's levels: it takes colour at the full range, and zero always as black
GUESS = "guess"  # among them: a white that is in doubt is taken as a viewer takes it
_LEVELS = (255, 1023, 4095, 16383, 65535)
_OVERSHOOT = 1.5  # filters and resizing take floats past white


class Deep(NamedTuple):
    values: np.ndarray  # (height, width, 1 or 3)
    opacity: np.ndarray | float = 1.0
    zero_is_white: bool = False
    orientation: int = 1  # by EXIF's numbers
    white: float | None = None  # where the file says

    @property
    def size(self) -> tuple[int, int]:
        return self.values.shape[1], self.values.shape[0]

    @property
    def kind(self) -> str:
        return "float" if self.values.dtype.kind == "f" else "integer"

    def floats(self) -> np.ndarray:
        return np.nan_to_num(self.values.astype(np.float32), posinf=0, neginf=0)

    def top(self) -> float:
        """The largest value, but for a few hot pixels."""
        return float(np.quantile(self.floats(), 0.999, method="lower"))


def from_pillow(image: ImageFile.ImageFile, path: Path) -> Deep | None:
    """None for a picture that Pillow reads whole into bytes. It must not be loaded yet."""
    if image.format == "PNG" and ";16" in str(image.tile[0].args):  # Pillow drops the low byte
        import imagecodecs

        values = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
        return _from_channels(values, has_alpha=values.shape[2] in (2, 4))
    if image.mode[0] not in "IF":
        return None
    is_scaled = image.format == "PPM" and image.mode != "F"  # by Pillow, from the file's own white
    return Deep(np.asarray(image)[..., None], white=65535 if is_scaled else None)


def from_tiff(page: Any) -> Deep | None:
    """From a page of tifffile. Pillow opens few such files in colour, and misreads some."""
    colours = {0: 1, 1: 1, 2: 3}.get(page.photometric)  # white is zero, black is zero, RGB
    has_alpha = page.extrasamples[:1] in ((1,), (2,))
    has_more_bands = colours == 1 and page.samplesperpixel > 1 + has_alpha
    if page.dtype.name in ("bool", "uint8") or colours is None or has_more_bands:
        return None
    values = page.asarray()
    values = np.moveaxis(values, 0, 2) if page.axes == "SYX" else np.atleast_3d(values)
    picture = _from_channels(values[..., : colours + has_alpha], has_alpha)
    if page.extrasamples[:1] == (1,):  # the colours were multiplied by the opacity
        plain = picture.values / np.maximum(picture.opacity, 1e-6)
        picture = picture._replace(values=plain.astype(values.dtype))
    if values.dtype.name == "uint16" and page.bitspersample in range(9, 16):
        picture = picture._replace(white=2**page.bitspersample - 1)
    orientation = page.tags.valueof("Orientation", 1)
    return picture._replace(zero_is_white=page.photometric == 0, orientation=orientation)


def _from_channels(values: np.ndarray, has_alpha: bool) -> Deep:
    if not has_alpha:
        return Deep(values)
    opaque = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
    return Deep(values[..., :-1], values[..., -1:] / opaque)


def level_above(kind: str, value: float) -> float:
    """The lowest usual white that holds the value."""
    levels, slack = ((1, *_LEVELS), _OVERSHOOT) if kind == "float" else (_LEVELS, 1)
    return float(next((level for level in levels if value <= slack * level), value))


def in_bytes(picture: Deep, white: Mapping[str, float], path: Path) -> Image.Image:
    """On a white ground. `white` has the model's level for each kind of picture."""
    values, is_colour = picture.floats(), picture.values.shape[2] == 3
    level = 65535 if RAW in white and is_colour else white.get(picture.kind)
    level = level or _plain_level(picture, path, GUESS in white)
    outside = np.mean((values > _OVERSHOOT * level) | (values < (1 - _OVERSHOOT) * level))
    cure = "Rescale it, or train with another --data.white."
    if outside > 0.5:
        raise UsageError(f"Most of {path} is far outside the model's range, 0 to {level:g}. {cure}")
    if outside > 0.01:
        warnings.warn(
            f"A picture in {path.parent} has values far outside 0 to {level:g}, which become "
            f"black or white. {cure}",
            stacklevel=2,
        )
    values = values.clip(0, level)
    shades = values // 256 if is_colour and level == 65535 else values * (255 / level)
    if picture.zero_is_white and RAW not in white:
        shades = 255 - shades
    shades = shades * picture.opacity + 255 * (1 - picture.opacity)
    pixels = shades.round().astype(np.uint8)
    return Image.fromarray(pixels if is_colour else pixels[..., 0]).convert("RGB")


def _plain_level(picture: Deep, path: Path, guess: bool) -> float:
    """For a model that saw no picture of this kind. A dark 16 bits look like a bright 12."""
    if picture.white is not None:
        return picture.white
    fitting = level_above(picture.kind, top := picture.top())
    if guess:
        return 65535 if picture.values.dtype.name == "uint16" or fitting > 255 else fitting
    if top > 0 and fitting not in (1, 65535):
        raise UsageError(
            f"{path} has more than 8 bits and values up to about {top:g}, and the model does not "
            f"know which value is white in such a picture. Save it with 8 bits, or give that value "
            f"as --data.white to fit or test; in Python, as model.white = {{{picture.kind!r}: N}}."
        )
    return fitting
