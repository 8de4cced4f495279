"""A user's own pictures, in a folder for each class."""

import hashlib
import tempfile
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.files.deep import GUESS, KINDS
from odeformer.files.images import (
    Size,
    as_size,
    entries,
    find_images,
    name_of,
    read_image,
    upright_size,
    white_levels,
)
from odeformer.files.naming import by_part, only_a_part, report_unused
from odeformer.files.report import Report, listed
from odeformer.tasks.common.data import class_numbers, existing
from odeformer.tasks.common.listed import ListedData
from odeformer.tasks.common.spec import InputSpec
from odeformer.tasks.images.data import ImageData, Pictures

MAX_SIDE = 64  # of the size chosen by default
_FOLDER = "a folder with a folder of images for each class, or with train/, val/ and test/ of those"

Labelled = list[tuple[Path, str]]


class ImageFolder(ImageData, ListedData):
    """Pictures in class folders: alone, or inside `train/`, `val/` and `test/`.

    Without `val/`, about a tenth is held out, chosen by each file's content.

    Args:
        path: The folder.
        image_size: A side, or [height, width], that pictures are stretched to. By default their
            median size, scaled down to at most 64 pixels a side.
        batch_size: Images in a batch, on each device.
        shift: Training images move by up to this many pixels; by default a twentieth of a side.
        flip: Whether half of the training images are mirrored, which can change a label.
        white: The value that is white in pictures of more than 8 bits, such as 4095. By default
            the lowest usual one that holds all the training pictures.
        workers: Processes that prepare batches ahead. They change no result.
    """

    def __init__(
        self,
        path: str | None = None,
        image_size: int | list[int] | None = None,
        batch_size: int = 32,
        shift: int | None = None,
        flip: bool = False,
        white: float | None = None,
        workers: int = 0,
    ) -> None:
        super().__init__(batch_size, shift, flip, workers)
        self.path = existing(path, _FOLDER)
        self._size = None if image_size is None else as_size(image_size)
        if white is not None:
            checks.positive("white", white)
        self.white = white
        self._channels: int | None = None
        self._classes: list[str] | None = None
        self._decoded: dict[str, np.ndarray] = {}

    @property
    def spec(self) -> InputSpec:
        return replace(super().spec, white=self._white or None)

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

    def class_names(self) -> list[str]:
        if self._classes is None:
            names = sorted({name for _, name in self.examples("train")})
            if len(names) < 2:
                raise UsageError(
                    f"{self.path} has only one class, {names[0]!r}. Training needs at least two: "
                    f"--data.path must be {_FOLDER}."
                )
            self._classes = names
        return self._classes

    def pictures(self, part: str) -> Pictures:
        names = [name for _, name in self.examples(part)]
        labels = class_numbers(names, self.class_names(), f"The {part} part of {self.path}")
        if self._channels is None:  # by what the pictures show, not by how they were saved
            grey = all((image == image[0]).all() for image in self._decode("train", 3))
            self._channels = 1 if grey else 3
        return self._decode(part, self._channels)[:, : self._channels], labels

    def _decode(self, part: str, channels: int) -> np.ndarray:
        """Each picture is decoded once, into a temporary file, so memory does not limit them."""
        if part not in self._decoded:
            self._size = size = self._size or self._median_size()
            files = self.examples(part)
            white = self._white | {GUESS: 1} if self.is_runs_own else self._white
            form = size, channels, self.given.preprocessing, white
            with tempfile.TemporaryFile() as file:
                for path, _ in files:
                    file.write(read_image(path, *form).tobytes())
                file.flush()
                pixels = np.memmap(file, np.uint8, "r", shape=(len(files), channels, *size))
            self._decoded[part] = pixels
        return self._decoded[part]

    def _median_size(self) -> Size:
        median = np.median([upright_size(path) for path, _ in self.examples("train")], axis=0)
        height, width = median * min(1, MAX_SIDE / median.max())
        return max(1, round(height)), max(1, round(width))

    @cached_property
    def _white(self) -> dict[str, float]:
        stored = (self.given.white or {}) if self.serves_trained else {}
        if self.white is not None:
            return stored | dict.fromkeys(KINDS, self.white)
        if self.serves_trained:
            return stored
        return white_levels(path for path, _ in self.examples("train"))

    def content(self, example: tuple[Path, str]) -> bytes:
        with example[0].open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    def class_of(self, example: tuple[Path, str]) -> str:
        return example[1]

    def find(self) -> dict[str, Labelled]:
        if not self.path.is_dir():
            raise UsageError(f"{self.path} is a file. --data.path must be {_FOLDER}.")
        if parts := self._part_folders():
            advice = "Only folders named train, val or test are read."
            report_unused(self.path, list(parts.values()), self.report, advice)
        else:
            parts = {"train": self.path}
        files = {part: _by_class(_unpacked(folder), self.report) for part, folder in parts.items()}
        if not any(files.values()):
            raise UsageError(f"{self.path} has no images in class folders. It must be {_FOLDER}.")
        return {part: found for part, found in files.items() if found}

    def _part_folders(self) -> dict[str, Path]:
        """Empty where the folders are classes, as "train" is beside "car" and "plane"."""
        folders = _folders(self.path)
        parts = by_part(filter(self.may_name_a_part, folders))
        if len(parts) == 1 < len(folders):  # "train_station" may be a class too
            parts = by_part(f for f in filter(self.may_name_a_part, folders) if only_a_part(f.name))
        if not any(_folders(folder) for found in parts.values() for folder in found):
            if len(parts) > 1 and all(only_a_part(f.name) for f in folders):
                raise UsageError(
                    f"{listed([folder.name for folder in folders])} in {self.path} hold pictures "
                    "but no classes. Inside each, put the pictures in a folder for each class."
                )
            return {}
        for part, found in parts.items():
            if len(found) > 1:
                raise UsageError(
                    f"{self.path} has two folders for the {part} part, {found[0].name} and "
                    f"{found[1].name}. Join them, or move one away."
                )
        return {part: found[0] for part, found in parts.items()}


def _folders(folder: Path) -> list[Path]:
    return [entry for entry in entries(folder) if entry.is_dir()]


def _unpacked(folder: Path) -> Path:
    """Unpacking train.zip often gives train/train/."""
    inner = folder / folder.name
    return inner if entries(folder) == [inner] and inner.is_dir() and _folders(inner) else folder


def _by_class(folder: Path, report: Report) -> Labelled:
    files: Labelled = []
    left_out = []
    for entry in entries(folder):
        if entry.is_dir() and entries(entry):
            files += [(path, name_of(entry)) for path in find_images(entry, report)]
        else:
            left_out.append(entry.name)
    if left_out:
        what = f"entries of {folder} that are not folders of images, such as {left_out[0]}."
        report.leave_out(len(left_out), what)
    return files
