"""Sizes of a state. `real` broadcasts to it, and is false for the entries to ignore."""

import torch
from torch import Tensor

from odeformer import internals

SMALL = 1 / 16  # a state below this size is far below 1


def largest(x: Tensor) -> Tensor:
    """The largest magnitude, or NaN."""
    if internals.exporting() or internals.transforming():  # these lack aminmax
        return x.detach().abs().max()
    low, high = x.detach().aminmax()
    return high.maximum(-low)


def sample_peaks(x: Tensor, real: Tensor | None) -> Tensor:
    """The largest magnitude of each sample along the first dimension."""
    x = torch.atleast_1d(x.detach() if real is None else torch.where(real, x.detach(), 0))
    return x.reshape(len(x), -1).abs().amax(1)


def state_scale(peak: Tensor) -> Tensor:
    """What a default that is made for states near 1 is multiplied by. Zero tells no size."""
    return torch.where((peak > 0) & (peak < SMALL), peak.clamp(min=1e-10), 1)


def mean_square(value: Tensor, real: Tensor | None) -> Tensor:
    if real is None:
        return value.square().mean()
    real = real.expand_as(value)
    return torch.where(real, value, 0).square().sum() / real.sum().clamp(min=1)


def sample_sizes(error: Tensor, real: Tensor | None) -> Tensor:
    """The root mean square of each sample along the first dimension.

    Where one step size serves a whole batch, the largest decides. Under a plain mean, easy samples
    and padding would let a hard sample miss its tolerance.
    """
    error = torch.atleast_1d(error.detach())
    if real is None:
        return error.reshape(len(error), -1).square().mean(1).sqrt()
    real = real.expand_as(error).flatten(1)
    squares = torch.where(real, error.flatten(1), 0).square()
    return (squares.sum(1) / real.sum(1).clamp(min=1)).sqrt()
