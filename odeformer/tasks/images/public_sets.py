"""Public image data sets."""

import gzip
import zlib
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from odeformer.errors import UsageError
from odeformer.tasks.common.splitting import by_position
from odeformer.tasks.images.data import ImageData, Pictures


class _PublicSet(ImageData):
    """Has a test part. A fixed tenth of the rest is the validation part."""

    def stored(self, train: bool) -> Pictures:
        raise NotImplementedError

    def pictures(self, part: str) -> Pictures:
        pixels, labels = self.stored(part != "test")
        if part == "test":
            return pixels, labels
        chosen = by_position(labels) == (part == "val")
        return pixels[chosen], labels[chosen]


class Digits(_PublicSet):
    """1,797 handwritten digits of 8 × 8 pixels, from scikit-learn. A fixed fifth is the test part.

    Args:
        batch_size: Images in a batch, on each device.
        shift: Training images move by up to this many pixels.
        workers: Processes that prepare batches ahead. They change no result.
    """

    def __init__(self, batch_size: int = 32, shift: int = 0, workers: int = 0) -> None:
        super().__init__(batch_size, shift, flip=False, workers=workers)

    def class_names(self) -> list[str]:
        return list("0123456789")

    def stored(self, train: bool) -> Pictures:
        from sklearn.datasets import load_digits

        digits = load_digits()
        chosen = by_position(digits.target, 0.2) != train
        pixels = (digits.images[chosen, None] * (255 / 16)).round().astype(np.uint8)
        return pixels, digits.target[chosen]


class FashionMNIST(_PublicSet):
    """70,000 grey pictures of clothes, 28 × 28 (Xiao, Rasul and Vollgraf, 2017).

    Args:
        path: A folder that holds the four `idx` files, gzipped or not, or is to download them.
        batch_size: Images in a batch, on each device.
        shift: Training images move by up to this many pixels.
        flip: Whether half of the training images are mirrored.
        workers: Processes that prepare batches ahead. They change no result.
    """

    def __init__(
        self,
        path: str = "data",
        batch_size: int = 64,
        shift: int = 2,
        flip: bool = True,
        workers: int = 0,
    ) -> None:
        super().__init__(batch_size, shift, flip, workers)
        self.path = Path(path).expanduser()

    def class_names(self) -> list[str]:
        return list(_torchvision("FashionMNIST").classes)

    def stored(self, train: bool) -> Pictures:
        prefix = "train" if train else "t10k"
        pixels = self._idx(f"{prefix}-images-idx3-ubyte")
        return pixels[:, None], self._idx(f"{prefix}-labels-idx1-ubyte")

    def _idx(self, name: str) -> np.ndarray:
        raw = self.path / "FashionMNIST" / "raw"  # where torchvision puts them
        places = [folder / (name + end) for folder in (self.path, raw) for end in ("", ".gz")]
        if not any(place.is_file() for place in places):
            source = _torchvision("FashionMNIST")
            files = ", ".join(file for file, _ in source.resources)
            _download(source, self.path, True, f"{files} from {source.mirrors[0]}")
        path = next(place for place in places if place.is_file())
        try:
            data = gzip.decompress(path.read_bytes()) if path.suffix else path.read_bytes()
            shape = np.frombuffer(data, ">i4", count=data[3], offset=4)
            return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape)
        except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
            raise UsageError(f"{path} is damaged ({error}). Delete it and try again.") from None


class CIFAR10(_PublicSet):
    """60,000 colour pictures of 32 × 32 pixels (Krizhevsky, 2009).

    Args:
        path: A folder that holds the Python archive, or is to download it.
        batch_size: Images in a batch, on each device.
        shift: Training images move by up to this many pixels.
        flip: Whether half of the training images are mirrored.
        workers: Processes that prepare batches ahead. They change no result.
    """

    source: ClassVar[str] = "CIFAR10"

    def __init__(
        self,
        path: str = "data",
        batch_size: int = 64,
        shift: int = 4,
        flip: bool = True,
        workers: int = 0,
    ) -> None:
        super().__init__(batch_size, shift, flip, workers)
        self.path = Path(path).expanduser()

    def class_names(self) -> list[str]:
        return list(self._test.classes)

    def stored(self, train: bool) -> Pictures:
        part = self._open(train) if train else self._test
        return part.data.transpose(0, 3, 1, 2), np.array(part.targets)

    @cached_property
    def _test(self) -> Any:
        return self._open(False)

    def _open(self, train: bool) -> Any:
        source = _torchvision(self.source)
        return _download(source, self.path, train, f"{source.filename} from {source.url}")


class CIFAR100(CIFAR10):
    """As `CIFAR10`, with 100 classes."""

    source = "CIFAR100"


def _torchvision(name: str) -> Any:
    import torchvision.datasets  # takes seconds, so only for those who need it

    return getattr(torchvision.datasets, name)


def _download(source: Any, path: Path, train: bool, files: str) -> Any:
    try:
        return source(path, train=train, download=True)
    except (OSError, RuntimeError, EOFError) as error:
        raise OSError(
            f"Could not download {source.__name__} ({str(error).strip().splitlines()[-1]}). "
            f"Fetch {files}, and put that in {path.resolve()}, or in the folder --data.path names."
        ) from None
