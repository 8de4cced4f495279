"""Rotary positions (Su et al., 2021): each number turns with the one half a head away."""

from typing import Any

import torch
from torch import Tensor

from odeformer import internals
from odeformer.errors import UsageError
from odeformer.transformer.config import TransformerConfig
from odeformer.transformer.scaling import scaled

Rotation = tuple[Tensor, Tensor]  # cosines and signed sines, (batch or 1, tokens, 1, head width)


def rotation_of(config: TransformerConfig, positions: Tensor, dtype: torch.dtype) -> Rotation:
    """For positions (batch or 1, tokens, axes). Each axis takes a run of the pairs."""
    base, width = config.rotary, config.head_width
    assert base is not None
    pairs, axes, device = width // 2, positions.shape[-1], positions.device
    if pairs < axes:
        raise UsageError(
            f"A head of width {width} has {pairs} pair(s) to rotate, too few for {axes} axes of "
            f"positions. Set head_dim to at least {2 * axes}, or take fewer heads."
        )
    # In float32, angles at a position of 10,000 are off by a thousandth.
    narrow = device.type == "mps" or internals.exporting()
    wide = torch.float32 if narrow else torch.float64
    runs = []
    for axis in range(axes):
        count = pairs // axes + (axis < pairs % axes)
        frequencies = base ** (torch.arange(count, device=device, dtype=wide) / -count)
        frequencies, gain = scaled(frequencies, base, config.rotary_scaling)
        runs.append(positions[..., axis, None].to(wide) * frequencies)
    angles = torch.cat(runs, -1)[:, :, None]
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    if gain != 1:
        cos, sin = gain * cos, gain * sin
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotate(x: Tensor, rotation: Rotation | None, by_head: bool = False) -> Tensor:
    """x is (batch, tokens, heads, width). With `by_head`, the result is stored head by head."""
    if rotation is None:
        return x
    cos, sin = rotation
    if internals.traced() or cos.requires_grad:
        return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin).to(x.dtype)
    return (_Rotate.apply if torch.is_grad_enabled() else _turned)(x, cos, sin, by_head)


def _turned(x: Tensor, cos: Tensor, sin: Tensor, by_head: bool) -> Tensor:
    half = x.shape[-1] // 2
    partners = x.transpose(1, 2).roll(half, -1).transpose(1, 2) if by_head else x.roll(half, -1)
    if x.dtype != cos.dtype:  # under autocast
        return (partners * sin).addcmul_(x, cos).to(x.dtype)
    return partners.mul_(sin).addcmul_(x, cos)


class _Rotate(torch.autograd.Function):
    """Its gradient is the inverse rotation, in half the passes that autograd would make."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, by_head: bool) -> Tensor:
        ctx.rotation = cos, sin
        return _turned(x, cos, sin, by_head)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin = ctx.rotation
        return _turned(grad, cos, -sin, False), None, None, None
