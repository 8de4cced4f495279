"""Arrays that other processes map from a file, and so need no copy of.

On macOS and Windows a data worker is a new process, which gets its examples as a pickle.
"""

import itertools
import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

_SMALL = 4096  # bytes, which are not worth a file


class SharedArray:
    """An array to read. Its pickle names a file, which lasts as long as this object."""

    def __init__(self, array: np.ndarray, file: Path | None = None) -> None:
        """`file` already holds the array's bytes. Otherwise the first pickle writes one."""
        self.array, self._file = array, file

    @classmethod
    def of_file(cls, file: Path, dtype: np.dtype, shape: tuple[int, ...]) -> "SharedArray":
        array = np.memmap(file, dtype, "r", shape=shape) if all(shape) else np.empty(shape, dtype)
        return cls(array, file)

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.asarray(self.array[index])

    def __reduce__(self) -> tuple[Any, ...]:
        if self._file is None:
            with tempfile.NamedTemporaryFile(prefix="odeformer-", delete=False) as file:
                weakref.finalize(self, _remove, Path(file.name), os.getpid())
                self.array.tofile(file)
            self._file = Path(file.name)
        return self.of_file, (self._file, self.array.dtype, self.array.shape)


def _remove(file: Path, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError):  # Windows removes no file that is mapped
            file.unlink()


class SharedCall:
    """A function, whose pickle names a file for each large array that it holds, however deeply."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call
        self._pickled: tuple[bytes, list[SharedArray]] | None = None

    def __call__(self, *arguments: Any) -> Any:
        return self._call(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._pickled is None:
            arrays: list[SharedArray] = []

            def stays_inside(buffer: pickle.PickleBuffer) -> bool:
                if large := buffer.raw().nbytes > _SMALL:
                    arrays.append(SharedArray(np.frombuffer(buffer.raw(), np.uint8)))
                return not large

            self._pickled = pickle.dumps(self._call, 5, buffer_callback=stays_inside), arrays
        return _with_arrays, self._pickled


def _with_arrays(pickled: bytes, arrays: list[SharedArray]) -> Any:
    return pickle.loads(pickled, buffers=[shared.array for shared in arrays])


class SharedRows:
    """Rows of whole numbers, such as token ids, of any lengths."""

    def __init__(self, rows: Sequence[Sequence[int]], dtype: type = np.int32) -> None:
        self._values = SharedArray(np.fromiter(itertools.chain.from_iterable(rows), dtype))
        self._starts = SharedArray(np.cumsum([0, *map(len, rows)]))

    def take(self, indices: Sequence[int]) -> list[list[int]]:
        starts, stops = self._starts[indices].tolist(), self._starts[np.add(indices, 1)].tolist()
        return [self._values[a:b].tolist() for a, b in zip(starts, stops, strict=True)]
