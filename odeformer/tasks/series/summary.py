"""A history as tokens: one for each target, or where there are objects, one for each of those."""

import math

import torch
from torch import Tensor, nn

from odeformer.tasks.series.linear import CLIP
from odeformer.tasks.series.schema import Schema
from odeformer.tasks.series.windows import Window
from odeformer.transformer.products import Linear

_GROUPS = 24  # of bins, at most
_HARMONICS = 4


def usual_width(schema: Schema) -> int:
    return 16 if schema.small else 32 if schema.readings < 500_000 else 48


def harmonics(schema: Schema, bins: Tensor) -> Tensor:
    """(..., waves) of the season at those times, as far as the bins resolve them."""
    period = schema.period
    orders = torch.arange(1, min(_HARMONICS, int(period / 2)) + 1, device=bins.device)
    angles = 2 * math.pi * (bins[..., None] / (period or 1) % 1) * orders
    return torch.cat([angles.cos(), angles.sin()], -1)


class Summary(nn.Module):
    """Recent bins are read one by one, and earlier ones in ever larger groups."""

    pooling: Tensor  # (bins, groups)
    waves: Tensor  # (bins, harmonics)

    def __init__(self, schema: Schema, dim: int, dropout: float) -> None:
        super().__init__()
        self.schema, self.targets = schema, len(schema.targets)
        waves = harmonics(schema, torch.arange(1.0 - schema.bins_back, 1))
        self.register_buffer("pooling", _pooling(schema.bins_back), persistent=False)
        self.register_buffer("waves", 2 * waves / schema.bins_back, persistent=False)
        features = 2 * self.pooling.shape[1] + waves.shape[1] + 3
        self.of_objects = schema.object_column is not None
        self.own = Linear(features * (self.targets if self.of_objects else 1), dim)
        self.shared = Linear(features * len(schema.inputs) + waves.shape[1] + 1, dim, bias=False)
        self.names = nn.Parameter(torch.randn(1 if self.of_objects else self.targets, dim) / 2)
        self.mlp = nn.Sequential(
            nn.Linear(dim, 2 * dim), nn.GELU(), nn.Dropout(dropout), nn.Linear(2 * dim, dim)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, window: Window) -> tuple[Tensor, Tensor | None]:
        """The tokens (batch, tokens, dim), and which are real if some may be padding."""
        values, seen = window.history.clamp(-CLIP, CLIP), window.seen.to(window.history.dtype)
        last = window.last[..., None].clamp(-CLIP, CLIP)
        latest = torch.cat([last, values[:, :, self.targets :, -1:]], 2)
        extremes = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
        parts = [values @ self.pooling, seen @ self.pooling, values @ self.waves, latest, *extremes]
        features = self.dropout(torch.cat(parts, -1))  # (batch, objects, variables, features)
        own, inputs = features[:, :, : self.targets], features[:, :, self.targets :].flatten(2)
        phase = harmonics(self.schema, window.phase * self.schema.period)
        phase = phase[:, None].expand(-1, own.shape[1], -1)
        zero = torch.zeros_like(own[:, :, 0, :1])  # ONNX cannot pad what is empty
        shared = self.shared(torch.cat([inputs, phase, zero], -1))
        x = self.own(own.flatten(2) if self.of_objects else own[:, 0]) + shared + self.names
        return x + self.mlp(x), window.real if self.of_objects else None


def _pooling(bins: int) -> Tensor:
    ago = torch.arange(bins - 1, -1, -1.0)
    if bins > _GROUPS:  # about one bin in each of the first six groups
        ago = (_GROUPS * (ago / 6).asinh() / math.asinh(bins / 6)).floor().minimum(ago)
    members = (ago[:, None] == torch.arange(min(bins, _GROUPS))).float()
    return members / members.sum(0).clamp(min=1)
