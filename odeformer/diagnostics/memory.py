"""Measuring and bounding the memory of a backward pass."""

import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from odeformer.fields.scope import tensors_in
from odeformer.internals import TorchDispatchMode


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most memory that `work` holds at once in tensors that it made."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with _LiveTensors() as live:
        work()
    return live.peak


class _LiveTensors(TorchDispatchMode):
    """The process's own peak cannot be reset between measurements, so count storages."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        for address, storage in _storages(result).items():
            if address not in given:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)


def _storages(tree: Any) -> dict[int, torch.UntypedStorage]:
    dense = [t for t in tensors_in(tree) if t.layout == torch.strided]
    return {t.untyped_storage().data_ptr(): t.untyped_storage() for t in dense}


@contextmanager
def spilled() -> Iterator[None]:
    """Keep what autograd saves in a temporary file. The backward pass must run inside too."""
    with tempfile.TemporaryFile() as file:

        def write(tensor: Tensor) -> Any:
            if tensor.numel() <= 1 or (tensor.is_leaf and tensor.requires_grad):
                return tensor.detach()  # small, or a weight that is in memory anyway
            offset = file.seek(0, 2)
            file.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            return offset, tensor.shape, tensor.dtype, tensor.device

        def read(saved: Any) -> Tensor:
            if isinstance(saved, Tensor):
                return saved
            offset, shape, dtype, device = saved
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
            file.seek(offset)
            file.readinto(tensor.view(-1).view(torch.uint8).numpy().data)
            return tensor.to(device)

        with torch.autograd.graph.saved_tensors_hooks(write, read):
            yield
