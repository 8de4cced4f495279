"""What the image data modules share: batches of bytes, and their augmentation."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.files.mapped import SharedArray
from odeformer.files.preprocessing import Preprocessing, as_input
from odeformer.tasks.common.data import Data, Examples
from odeformer.tasks.common.spec import InputSpec

Pictures = tuple[np.ndarray, np.ndarray]  # bytes of (count, channels, height, width), and labels


class ImageData(Data):
    def __init__(self, batch_size: int, shift: int | None, flip: bool, workers: int = 0) -> None:
        super().__init__(batch_size, workers)
        if shift is not None:
            checks.whole("shift", shift, 0)
        self.shift, self.flip = shift, flip
        self._counts: dict[str, np.ndarray] = {}

    def pictures(self, part: str) -> Pictures:
        raise NotImplementedError

    def class_names(self) -> list[str]:
        raise NotImplementedError

    def class_counts(self, part: str) -> dict[str, int]:
        self.part(part)
        return dict(zip(self.class_names(), self._counts[part].tolist(), strict=True))

    def read(self, part: str) -> Examples:
        pixels, labels = self.pictures(part)
        self._counts[part] = np.bincount(labels, minlength=len(self.class_names()))
        shift = round(min(pixels.shape[2:]) / 20) if self.shift is None else self.shift
        augmentation = (shift, self.flip) if part == "train" else (0, False)
        shared = SharedArray(pixels), SharedArray(labels)
        batch = partial(_batch, *shared, *augmentation, self.given.preprocessing)
        return Examples(len(labels), batch)

    @property
    def spec(self) -> InputSpec:
        classes = self.class_names()
        channels, *size = self.part("val").batch([0])[0].shape[1:]
        return replace(self.given, classes=classes, image_size=size, channels=channels)

    def check_spec(self, spec: InputSpec, trained: bool) -> None:
        if spec.image_size is None:
            raise UsageError(f"{type(self).__name__} cannot feed a text model. Change --data.")
        if trained or spec.classes is not None:
            self.check_classes(spec.classes)

    def check_classes(self, classes: list[str] | None) -> None:
        if classes != self.class_names():
            raise UsageError(
                f"The model was trained on other classes than those of {type(self).__name__}. "
                "Choose another --data."
            )


def _batch(
    pixels: SharedArray,
    labels: SharedArray,
    shift: int,
    flip: bool,
    preprocessing: Preprocessing | None,
    indices: list[int],
) -> tuple[Tensor, Tensor]:
    images = augment(torch.from_numpy(pixels[indices]), shift, flip)
    return as_input(images, preprocessing), torch.from_numpy(labels[indices]).long()


def augment(images: Tensor, shift: int, flip: bool) -> Tensor:
    """Move each image by up to `shift` pixels, repeating its edge, and mirror half of them.

    torchvision's transforms would make one draw for the whole batch.
    """
    count = len(images)
    if flip:
        images = torch.where(torch.rand(count, 1, 1, 1) < 0.5, images.flip(3), images)
    for axis, shape in ((2, (-1, 1)), (3, (1, -1))) if shift else ():
        side = images.shape[axis]
        source = torch.arange(side).view(shape) + torch.randint(-shift, shift + 1, (count, 1, 1, 1))
        images = images.gather(axis, source.clamp(0, side - 1).expand_as(images))
    return images
