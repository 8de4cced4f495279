"""Reading picture files, however they were saved, into one form."""

import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.inputs.preprocessing import Preprocessing

MAX_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_SUFFIXES = ".jpg .jpeg .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .avif"
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r"}

Size = tuple[int, int]  # height, width


def as_size(size: int | Sequence[int]) -> Size:
    sides = list(size) if isinstance(size, Sequence) else [size, size]
    if len(sides) != 2:
        raise UsageError(f"image_size must be a number or [height, width], not {size!r}.")
    for side in sides:
        checks.whole("image_size", side)
    return int(sides[0]), int(sides[1])


def name_of(path: Path) -> str:
    """macOS stores an accent apart from its letter, and other systems with it."""
    return unicodedata.normalize("NFC", path.name)


def entries(folder: Path) -> list[Path]:
    """What a person would see in the folder, in a fixed order."""
    shown = [p for p in folder.iterdir() if p.name[0] != "." and p.name.lower() not in _CLUTTER]
    return sorted(shown, key=name_of)


def find_images(folder: Path) -> list[Path]:
    """The pictures in a folder and below it. Other files are left out, with a warning."""
    files = list(_files(folder, set()))
    suffixes = _SUFFIXES.split()
    others = [path for path in files if path.suffix.lower() not in suffixes]
    if others:
        warnings.warn(
            f"Left out {len(others)} file(s) in {folder}, such as {others[0].name}. "
            f"Pictures must end in one of: {_SUFFIXES}",
            stacklevel=2,
        )
    return [path for path in files if path.suffix.lower() in suffixes]


def _files(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if folder.resolve() not in seen:  # links can form a loop
        seen.add(folder.resolve())
        for path in entries(folder):
            yield from _files(path, seen) if path.is_dir() else [path]


def upright_size(path: Path) -> Size:
    with _opened(path) as image:
        on_its_side = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        on_its_side &= image.format != "TIFF"  # whose size Pillow has turned already
        return image.size if on_its_side else (image.height, image.width)


def read_image(
    path: Path, size: Size, channels: int, preprocessing: Preprocessing | None = None
) -> np.ndarray:
    """The picture upright, on white, stretched to `size`: bytes of (channels, height, width)."""
    if channels not in (1, 3):
        raise UsageError(f"Picture files give 1 or 3 channels, but the model takes {channels}.")
    with _opened(path) as stored:
        if preprocessing is None:  # a large JPEG need not be decoded in full
            stored.draft(None, (8 * max(size),) * 2)
        image = _rgb(ImageOps.exif_transpose(stored))
    if preprocessing is None:
        image = image.resize(size[::-1], Image.Resampling.BILINEAR)
    pixels = np.array(image if channels == 3 else image.convert("L"))
    pixels = np.atleast_3d(pixels).transpose(2, 0, 1)
    if preprocessing is None:
        return pixels
    return preprocessing.resized(torch.from_numpy(pixels).contiguous()).numpy()


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":  # Pillow would clip these at 255
        values = np.asarray(image, dtype=np.float32)
        top = values.max()
        white = 65535 if "16" in image.mode or top > 255 else 255
        white = 1 if image.mode == "F" and top <= 1 else white
        image = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path, formats=_FORMATS) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise UsageError(
            f"{path} is over the limit of {MAX_PIXELS:,} pixels. Shrink it, or remove it."
        ) from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise UsageError(
            f"{path} cannot be read as an image ({error}). Replace it, or remove it."
        ) from None
