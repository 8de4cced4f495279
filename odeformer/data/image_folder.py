"""A user's own pictures, in a folder for each class."""

import tempfile
import warnings
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from odeformer.data.base import PARTS, class_numbers, existing, hold_out
from odeformer.data.images import ImageData, Pictures
from odeformer.errors import UsageError
from odeformer.inputs.images import (
    Size,
    as_size,
    entries,
    find_images,
    name_of,
    read_image,
    upright_size,
)
from odeformer.inputs.spec import InputSpec

MAX_SIDE = 64  # of the size chosen by default
_LAYOUT = "a folder with a folder of images for each class, or with train/, val/ and test/ of those"

Labelled = list[tuple[Path, str]]


class ImageFolder(ImageData):
    """Pictures in class folders: alone, or inside `train/`, `val/` and `test/`.

    Without `val/`, a fixed tenth of each class is held out.

    Args:
        path: The folder.
        image_size: A side, or [height, width], that pictures are stretched to. By default their
            median size, scaled down to at most 64 pixels a side.
        batch_size: Images in a batch, on each device.
        shift: Training images move by up to this many pixels; by default a twentieth of a side.
        flip: Whether half of the training images are mirrored, which can change a label.
    """

    def __init__(
        self,
        path: str | None = None,
        image_size: int | list[int] | None = None,
        batch_size: int = 32,
        shift: int | None = None,
        flip: bool = False,
    ) -> None:
        super().__init__(batch_size, shift, flip)
        self.path = existing(path, _LAYOUT)
        self._size = None if image_size is None else as_size(image_size)
        self._channels: int | None = None
        self._classes: list[str] | None = None
        self._decoded: dict[str, np.ndarray] = {}

    @property
    def has_test(self) -> bool:
        return "test" in self._files

    def follow(self, spec: InputSpec, *, trained: bool = True) -> None:
        super().follow(spec, trained=trained)
        self._size = self._size or as_size(spec.image_size or ())
        if spec.preprocessing is not None and self._size != as_size(spec.preprocessing.size):
            raise UsageError(
                f"A pretrained model keeps its image_size of {spec.preprocessing.size}. Leave "
                "--data.image_size out."
            )
        self._channels, self._classes, self._decoded = spec.channels, spec.classes, {}

    def check_classes(self, classes: list[str] | None) -> None:
        """Its folders are numbered by name, and an unknown one is refused when it is read."""

    def describe(self) -> dict[str, Any]:
        self.class_names()
        for part in self._files:  # so that a broken file is found before training
            self.part(part)
        return super().describe()

    def class_names(self) -> list[str]:
        if self._classes is None:
            names = sorted({name for _, name in self._labelled("train")})
            if len(names) < 2:
                raise UsageError(
                    f"{self.path} has only one class, {names[0]!r}. Training needs at least two: "
                    f"--data.path must be {_LAYOUT}."
                )
            self._classes = names
        return self._classes

    def pictures(self, part: str) -> Pictures:
        names = [name for _, name in self._labelled(part)]
        labels = class_numbers(names, self.class_names(), f"The {part} part of {self.path}")
        if self._channels is None:  # by what the pictures show, not by how they were saved
            grey = all((image == image[0]).all() for image in self._decode("train", 3))
            self._channels = 1 if grey else 3
        return self._decode(part, self._channels)[:, : self._channels], labels

    def _decode(self, part: str, channels: int) -> np.ndarray:
        """Each picture is decoded once, into a temporary file, so memory does not limit them."""
        if part not in self._decoded:
            self._size = size = self._size or self._median_size()
            files = self._labelled(part)
            with tempfile.TemporaryFile() as file:
                for path, _ in files:
                    file.write(read_image(path, size, channels, self.given.preprocessing).tobytes())
                file.flush()
                pixels = np.memmap(file, np.uint8, "r", shape=(len(files), channels, *size))
            self._decoded[part] = pixels
        return self._decoded[part]

    def _median_size(self) -> Size:
        median = np.median([upright_size(path) for path, _ in self._labelled("train")], axis=0)
        height, width = median * min(1, MAX_SIDE / median.max())
        return max(1, round(height)), max(1, round(width))

    def _labelled(self, part: str) -> Labelled:
        if not self._files.get(part):
            raise UsageError(
                f"{self.path} has no images for the {part} part. It must be {_LAYOUT}, with at "
                "least two images of each class."
            )
        return self._files[part]

    @cached_property
    def _files(self) -> dict[str, Labelled]:
        if not self.path.is_dir():
            raise UsageError(f"{self.path} is a file. --data.path must be {_LAYOUT}.")
        folders = [entry for entry in entries(self.path) if entry.is_dir()]
        parts = {PARTS[f.name.lower()]: f for f in folders if f.name.lower() in PARTS}
        # A folder of bare pictures that is called "train" is a class, beside "car" and "plane".
        if not any(entry.is_dir() for folder in parts.values() for entry in entries(folder)):
            named_test = self._classes and PARTS.get(self.path.resolve().name.lower()) == "test"
            parts = {"test" if named_test else "train": self.path}
        elif others := [folder.name for folder in folders if folder not in parts.values()]:
            warnings.warn(f"Left out of {self.path}: {', '.join(others)}.", stacklevel=2)
        files = {part: found for part, folder in parts.items() if (found := _by_class(folder))}
        if "train" in files and "val" not in files:
            every = files["train"]
            held = hold_out(np.array([name for _, name in every]))
            files["train"] = [every[n] for n in np.flatnonzero(~held)]
            files["val"] = [every[n] for n in np.flatnonzero(held)]
        if not files:
            raise UsageError(f"{self.path} has no images in class folders. It must be {_LAYOUT}.")
        return files


def _by_class(folder: Path) -> Labelled:
    files: Labelled = []
    left_out = []
    for entry in entries(folder):
        images = find_images(entry) if entry.is_dir() else []
        files += [(path, name_of(entry)) for path in images]
        left_out += [] if images else [entry.name]
    if left_out:
        warnings.warn(
            f"Left out {len(left_out)} entries of {folder} that are not folders of images, such "
            f"as {left_out[0]}.",
            stacklevel=2,
        )
    return files
