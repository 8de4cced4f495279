"""How a pretrained model wants its pictures."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from odeformer import checks
from odeformer.errors import UsageError

RESAMPLING = ("bilinear", "bicubic")
_NARROWEST = 1000  # the ratio of the sides, past which resizing by the shorter fills the memory


@dataclass(frozen=True)
class Preprocessing:
    """Stretch to `size`, scale to between 0 and 1, then (x − mean) / std for each channel.

    With `uncropped`, a picture is resized to that and its middle is cut to `size`. One number is
    the length of the shorter side. `mean` and `std` are None if the model's files do not say.
    """

    size: Sequence[int]
    resample: str
    mean: Sequence[float] | None
    std: Sequence[float] | None
    uncropped: int | Sequence[int] | None = None

    def __post_init__(self) -> None:
        checks.one_of("resample", self.resample, RESAMPLING)

    def resized(self, pixels: Tensor) -> Tensor:
        """Bytes (..., channels, height, width), as in transformers: Pillow rounds otherwise."""
        from torchvision.transforms import v2  # takes seconds, so only for those who need it

        sides, (height, width) = self.uncropped or self.size, self.size
        if isinstance(sides, int) and max(pixels.shape[-2:]) > _NARROWEST * min(pixels.shape[-2:]):
            raise UsageError(
                f"A picture of {pixels.shape[-1]} × {pixels.shape[-2]} pixels is too narrow for "
                "this model, which enlarges the shorter side. Crop it, or remove it."
            )
        wanted = [sides] if isinstance(sides, int) else list(sides)
        pixels = v2.functional.resize(pixels, wanted, v2.InterpolationMode(self.resample))
        top, left = (pixels.shape[-2] - height) // 2, (pixels.shape[-1] - width) // 2
        return pixels[..., top : top + height, left : left + width]

    def __call__(self, pixels: Tensor) -> Tensor:
        """The model's input from a batch of bytes. Grey pictures fill every channel."""
        if self.mean is None or self.std is None:
            raise UsageError(
                "This model was converted without a preprocessor_config.json, so how it wants its "
                "pictures is not known. Add that of the model it descends from, and convert again."
            )
        mean, std = (
            torch.tensor(values, device=pixels.device)[:, None, None]
            for values in (self.mean, self.std)
        )
        if list(pixels.shape[-2:]) != list(self.size):  # those from files are resized already
            pixels = self.resized(pixels)
        return (pixels / 255 - mean) / std


def as_input(pixels: Tensor, preprocessing: Preprocessing | None) -> Tensor:
    return pixels / 255 if preprocessing is None else preprocessing(pixels)
