"""Reading picture files, however they were saved, into one form."""

import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.inputs import brightness
from odeformer.inputs.preprocessing import Preprocessing
from odeformer.inputs.report import Report

MAX_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_SUFFIXES = ".jpg .jpeg .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .avif"
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r"}
_TURNS = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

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
    shown = [p for p in folder.iterdir() if p.name.lower() not in _CLUTTER]
    shown = [p for p in shown if not p.name.startswith((".", "~$"))]  # ~$: Excel has it open
    return sorted(shown, key=name_of)


def find_images(folder: Path, report: Report | None = None) -> list[Path]:
    """The pictures in a folder and below it. Other files are left out, with a warning."""
    files = list(files_below(folder))
    suffixes = _SUFFIXES.split()
    others = [path for path in files if path.suffix.lower() not in suffixes]
    if others:
        (report or Report()).leave_out(
            len(others),
            f"file(s) in {folder}, such as {others[0].name}. Pictures must end in one of: "
            f"{_SUFFIXES}",
        )
    return [path for path in files if path.suffix.lower() in suffixes]


def files_below(folder: Path, seen: set[Path] | None = None) -> Iterator[Path]:
    seen = set() if seen is None else seen
    if folder.resolve() not in seen:  # links can form a loop
        seen.add(folder.resolve())
        for path in entries(folder):
            yield from files_below(path, seen) if path.is_dir() else [path]


def upright_size(path: Path) -> Size:
    with _opened(path) as image:
        return image.size if _orientation(image, path) >= 5 else (image.height, image.width)


def white_levels(paths: Iterable[Path]) -> dict[str, float]:
    """The value that is white in these pictures, for each kind of more than 8 bits among them."""
    tops: dict[str, float] = {}
    for path in paths:
        with _opened(path) as image:
            if kind := brightness.kind_of(image):
                tops[kind] = max(tops.get(kind, 0), brightness.top(image))
    return {kind: brightness.level_above(kind, top) for kind, top in tops.items()}


def read_image(
    path: Path,
    size: Size,
    channels: int,
    preprocessing: Preprocessing | None = None,
    white: Mapping[str, float] | None = None,
) -> np.ndarray:
    """The picture upright, on white, stretched to `size`: bytes of (channels, height, width)."""
    if channels not in (1, 3):
        raise UsageError(f"Picture files give 1 or 3 channels, but the model takes {channels}.")
    with _opened(path) as stored:
        if preprocessing is None:  # a large JPEG need not be decoded in full
            stored.draft(None, (8 * max(size),) * 2)
        stored.load()
        turn = _TURNS.get(_orientation(stored, path))
        image = _rgb(brightness.in_bytes(stored, white or {}, path))
    image = image if turn is None else image.transpose(turn)
    if preprocessing is None:
        image = image.resize(size[::-1], Image.Resampling.BILINEAR)
    pixels = np.array(image if channels == 3 else image.convert("L"))
    pixels = np.atleast_3d(pixels).transpose(2, 0, 1)
    if preprocessing is None:
        return pixels
    return preprocessing.resized(torch.from_numpy(pixels).contiguous()).numpy()


def _orientation(image: Image.Image, path: Path) -> int:
    if image.format == "TIFF":  # which Pillow turns by itself
        return 1
    try:
        found = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # Pillow raises many kinds
        warnings.warn(f"{path} has damaged EXIF data, so it is not rotated.", stacklevel=2)
        return 1
    return int(found) if found in _TURNS else 1


def _rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            path.open("rb") as file,  # given a path, Pillow scrambles a raw TIFF that it turns
            Image.open(file, formats=_FORMATS) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise UsageError(
            f"{path} is over the limit of {MAX_PIXELS:,} pixels. Shrink it, or remove it."
        ) from None
    except Image.UnidentifiedImageError:
        raise UsageError(f"{path} cannot be read as an image. Replace it, or remove it.") from None
    except Exception as error:  # Pillow raises many kinds for a damaged file
        raise UsageError(
            f"{path} cannot be read as an image ({error}). Replace it, or remove it."
        ) from None
