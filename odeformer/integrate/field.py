"""What a solve may ask of a field."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

Function = Callable[[Tensor, Tensor], Tensor]


class PiecewiseField(nn.Module):
    """A field that tells the solve where it jumps, and which entries of the state are real.

    Attributes:
        breaks: The times where it jumps.
        real: Broadcasts to the state; false for entries that norms and integrals ignore.
    """

    breaks: tuple[float, ...] = ()
    real: Tensor | None = None

    def piece(self, t: float, x: Tensor) -> tuple[Function, Sequence[Tensor]]:
        """The smooth function that holds around `t` for states like `x`, and its tensors."""
        raise NotImplementedError


class Precision:
    """The autocast state at one moment, to be restored in a backward pass, which has none."""

    def __init__(self, device: torch.device) -> None:
        self.device = device.type
        self.enabled = torch.is_autocast_enabled(self.device)
        self.dtype = torch.get_autocast_dtype(self.device)

    def restore(self) -> AbstractContextManager[Any]:
        if not self.enabled and not torch.is_autocast_enabled(self.device):
            return nullcontext()
        # With the cache, the gradients of all evaluations would be summed in low precision.
        return torch.autocast(self.device, self.dtype, self.enabled, cache_enabled=False)


def trainable(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Those that need a gradient, each once: a tensor listed twice would count double."""
    return list({id(tensor): tensor for tensor in tensors if tensor.requires_grad}.values())


def mean_square(value: Tensor, real: Tensor | None) -> Tensor:
    """Over the real entries."""
    if real is None:
        return value.square().mean()
    real = real.expand_as(value)
    return torch.where(real, value, 0).square().sum() / real.sum().clamp(min=1)


def worst_sample(error: Tensor, real: Tensor | None) -> Tensor:
    """The largest root mean square along the first dimension, over the real entries.

    One step size serves a whole batch. Under a plain mean, easy samples and padding would let
    a hard sample miss its tolerance.
    """
    error = torch.atleast_1d(error.detach())
    if real is None:
        return error.reshape(len(error), -1).square().mean(1).max().sqrt()
    real = real.expand_as(error).flatten(1)
    squares = torch.where(real, error.flatten(1), 0).square()
    return (squares.sum(1) / real.sum(1).clamp(min=1)).max().sqrt()
