"""CIFAR-100 as picture files, decoded once for all the runs of a process."""

from functools import cache
from pathlib import Path

from odeformer import ImageFolder
from odeformer.tasks.images.data import ImageData, Pictures

_folder = cache(ImageFolder)


class Cifar(ImageData):
    """`path` holds `train/` and `test/`, each with a folder for each class."""

    def __init__(
        self,
        path: str = "cifar100",
        image_size: int = 32,
        batch_size: int = 64,
        shift: int = 0,
        flip: bool = False,
    ) -> None:
        super().__init__(batch_size, shift, flip)
        self.path = Path(path)
        self._folder = _folder(path, image_size)

    def class_names(self) -> list[str]:
        return self._folder.class_names()

    def pictures(self, part: str) -> Pictures:
        return self._folder.pictures(part)
