"""Reading picture files, however they were saved, into one form."""

import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.files import deep
from odeformer.files.preprocessing import Preprocessing
from odeformer.files.report import Report

MAX_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_SUFFIXES = ".jpg .jpeg .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .avif"
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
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
    with _opened(path) as picture:
        width, height = picture.size
        return (width, height) if _orientation(picture, path) >= 5 else (height, width)


def white_levels(paths: Iterable[Path]) -> dict[str, float]:
    """The value that is white in these pictures, for each kind of more than 8 bits among them."""
    levels: dict[str, float] = {}
    for path in paths:
        with _opened(path) as picture:
            if not isinstance(picture, deep.Deep):
                continue
        level = deep.level_above(picture.kind, picture.top())
        levels[picture.kind] = max(levels.get(picture.kind, 0), level)
        if np.mean(picture.floats() < -0.1 * level) > 0.01:
            raise UsageError(
                f"{path} has values well below 0, which would all become black. Shift the "
                "pictures' values, or give --data.white to use only those from 0 to that."
            )
    return levels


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
    with _opened(path) as picture:
        if isinstance(picture, deep.Deep):
            image = deep.in_bytes(picture, white or {}, path)
        else:
            if preprocessing is None:  # a large JPEG need not be decoded in full
                picture.draft(None, (8 * max(size),) * 2)
            image = _rgb(picture)
        image = _upright(image, _orientation(picture, path))
    if preprocessing is None:
        image = image.resize(size[::-1], Image.Resampling.BILINEAR)
    pixels = np.array(image if channels == 3 else image.convert("L"))
    pixels = np.atleast_3d(pixels).transpose(2, 0, 1)
    if preprocessing is None:
        return pixels
    return preprocessing.resized(torch.from_numpy(pixels).contiguous()).numpy()


def _orientation(picture: Image.Image | deep.Deep, path: Path) -> int:
    """By EXIF's numbers. To find it can take a whole decoding."""
    if isinstance(picture, deep.Deep):
        return picture.orientation
    if picture.format == "TIFF":  # which Pillow turns by itself
        return 1
    if picture.format == "PNG":  # whose EXIF data may follow the pixels
        picture.load()
    try:
        found = picture.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # Pillow raises many kinds
        warnings.warn(f"{path} has damaged EXIF data, so it is not rotated.", stacklevel=2)
        return 1
    return int(found) if found in range(1, 9) else 1


def _upright(image: Image.Image, orientation: int) -> Image.Image:
    image.info = {}  # Pillow would write the rest of the EXIF data again, and fail on damage
    image.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise Image.DecompressionBombError


def _deep_tiff(file: BinaryIO) -> deep.Deep | None:
    if file.read(4) not in _TIFF_STARTS:
        return None
    import tifffile

    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        _check_size(page.imagelength, page.imagewidth)
        return deep.from_tiff(page)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image | deep.Deep]:
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            path.open("rb") as file,  # given a path, Pillow scrambles a raw TIFF that it turns
        ):
            if tiff := _deep_tiff(file):
                yield tiff
                return
            with Image.open(file, formats=_FORMATS) as image:
                _check_size(image.height, image.width)
                if picture := deep.from_pillow(image, path):
                    yield picture._replace(orientation=_orientation(image, path))
                else:
                    yield image
    except UsageError:
        raise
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
