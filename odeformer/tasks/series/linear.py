"""A linear forecast by ridge regression. It is a baseline, and what the hidden state corrects."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from odeformer import internals
from odeformer.tasks.series.schema import Schema
from odeformer.tasks.series.windows import SLACK, Window

CLIP = 6.0  # standard deviations, past which a reading in a history is most often a slip
_LEAST_SPREAD = 1e-3  # of the first history's
_PENALTIES = (1e-6, 1e-4, 1e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0)
_MOST_FEATURES, _MOST_TARGETS = 1500, 20  # up to which each target gets weights for the inputs


def last_season(schema: Schema, window: Window) -> Tensor:
    """(batch, times, objects, targets): the history's bin a whole number of seasons before.

    It is NaN if the history holds no whole season.
    """
    period, history = schema.period, window.history[:, :, : len(schema.targets)]
    if not 0 < period <= schema.bins_back:
        return history.new_full((*window.times.shape, *history.shape[1:3]), torch.nan)
    times, rows = window.times.nan_to_num(), torch.arange(len(history), device=history.device)
    bins = schema.bins_back - 1 + times - (times / period - SLACK).ceil() * period
    return history.movedim(-1, 1)[rows[:, None], bins.round().long().clamp(0, schema.bins_back - 1)]


def inputs_at(window: Window, times: Tensor) -> Tensor:
    """(batch, times, objects, inputs): the latest that are known at each of those times."""
    known = window.times.nan_to_num(torch.inf).contiguous()
    if internals.exporting():  # ONNX has no binary search
        places = (known[:, None] < (times + SLACK)[:, None]).sum(-1)
    else:
        places = torch.searchsorted(known, (times + SLACK).expand(len(known), -1).contiguous())
    return window.inputs[torch.arange(known.shape[0], device=known.device)[:, None], places]


def interpolated(path: Tensor, at: Tensor) -> Tensor:
    """(batch, times, ...), from `path` (batch, points, ...), whose points lie at 0, 1, 2..."""
    at, rows = at.nan_to_num(), torch.arange(at.shape[0], device=at.device)[:, None]
    left = at.floor().clamp(max=path.shape[1] - 2).long()
    share = (at - left).view(*at.shape, *[1] * (path.ndim - 2)).to(path.dtype)
    return torch.lerp(path[rows, left], path[rows, left + 1], share)


class LinearForecast(nn.Module):
    """From a target's own history to each bin of the horizon, with one matrix for all targets.

    With inputs that vary, each target has its own, and a bin also reads the inputs up to its time.
    """

    weight: Tensor  # (1 or targets, features, bins ahead)

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.back, self.ahead, self.targets = (
            schema.bins_back,
            schema.bins_ahead,
            len(schema.targets),
        )
        self.by_window = schema.scaling == "window"
        more = len(schema.varying_inputs) * (self.back + self.ahead)
        self.inputs = (
            schema.varying_inputs
            if more <= _MOST_FEATURES and self.targets <= _MOST_TARGETS
            else []
        )
        features = self.back + 2 + len(self.inputs) * (self.back + self.ahead)
        self.register_buffer(
            "weight", torch.zeros(self.targets if self.inputs else 1, features, self.ahead)
        )

    def forward(self, window: Window, horizons: int) -> Tensor:
        """(batch, times, objects, targets). Past a horizon, it reads its own forecast."""
        past, last, inputs = self._sequences(window, horizons)
        path = [last[..., None]]
        for n in range(horizons):
            step = self._rescaled_horizon if n and self.by_window else self._horizon
            path.append(step(past, last, inputs[:, :, n * self.ahead :]))
            past, last = torch.cat([past, path[-1]], -1)[..., -self.back :], path[-1][..., -1]
        return interpolated(torch.cat(path, -1).movedim(-1, 1), window.times)

    def fit(self, training: tuple[Window, Tensor], validation: tuple[Window, Tensor]) -> None:
        """With the penalty that does best on the validation windows."""
        (x, y), (val_x, val_y) = (self._examples(*each) for each in (training, validation))
        for n in range(len(self.weight)):
            weights = self._ridge(x[n].double(), y[n].double()).to(self.weight.dtype)
            misses = F.huber_loss(
                val_x[n] @ weights,
                val_y[n].expand(len(weights), -1, -1),
                reduction="none",
                delta=CLIP,
            )
            self.weight[n] = weights[misses.nansum((1, 2)).argmin()]

    def _rescaled_horizon(self, past: Tensor, last: Tensor, inputs: Tensor) -> Tensor:
        """Each further history has a mean and a spread of its own."""
        level = past.mean(-1, keepdim=True)
        spread = past.std(-1, correction=0, keepdim=True).clamp(min=_LEAST_SPREAD)
        last = (last - level[..., 0]) / spread[..., 0]
        return level + spread * self._horizon((past - level) / spread, last, inputs)

    def _horizon(self, past: Tensor, last: Tensor, inputs: Tensor) -> Tensor:
        features = self._features(past, last, inputs)
        weight = self.weight.to(features.dtype)
        with torch.autocast(features.device.type, enabled=False):
            if self.inputs:
                return torch.einsum("botf,tfk->botk", features, weight)
            return features @ weight[0]

    def _sequences(self, window: Window, horizons: int) -> tuple[Tensor, Tensor, Tensor]:
        """The targets' bins and latest readings, and the inputs (batch, objects, bins, inputs)."""
        history = window.history.clamp(-CLIP, CLIP)
        bins = (
            torch.arange(1, horizons * self.ahead + 1, device=history.device)
            if self.inputs
            else history.new_zeros(0)
        )
        later = inputs_at(window, bins)[..., self.inputs].transpose(1, 2)
        inputs = torch.cat([history[:, :, self.targets :][:, :, self.inputs].mT, later], 2)
        return history[:, :, : self.targets], window.last.clamp(-CLIP, CLIP), inputs

    def _features(self, past: Tensor, last: Tensor, inputs: Tensor) -> Tensor:
        """The constant comes first, and the inputs last, in the order of their times."""
        shared = (
            inputs[:, :, None, : self.back + self.ahead].flatten(3).expand(-1, -1, self.targets, -1)
        )
        return torch.cat([torch.ones_like(last[..., None]), last[..., None], past, shared], -1)

    def _examples(self, window: Window, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The features, and the mean reading in each later bin, as (1 or targets, rows, ...)."""
        bins = window.times.nan_to_num().round().clamp(1, self.ahead).long() - 1
        index = bins[..., None, None].expand_as(targets)
        empty = targets.new_zeros(len(targets), self.ahead, *targets.shape[2:])
        sums = empty.scatter_add(1, index, (targets / window.spread[:, None]).nan_to_num())
        means = (sums / empty.scatter_add(1, index, targets.isfinite().float())).movedim(1, -1)
        x, y = self._features(*self._sequences(window, 1)), means.clamp(-2 * CLIP, 2 * CLIP)
        x, y = (each[window.real].transpose(0, 1) for each in (x, y))
        return (x, y) if self.inputs else (x.flatten(0, 1)[None], y.flatten(0, 1)[None])

    def _ridge(self, x: Tensor, y: Tensor) -> Tensor:
        """(penalties, features, bins). Bins that read the same rows and features share a solve."""
        weights, gram = x.new_zeros(len(_PENALTIES), x.shape[1], self.ahead), x.T @ x
        penalties = x.new_tensor(_PENALTIES)[:, None, None]
        products, missing = x.T @ y.nan_to_num(), y.isnan()
        if self.inputs or missing.any():
            groups = [slice(k, k + 1) for k in range(self.ahead)]
        else:
            groups = [slice(0, self.ahead)]
        for bins in groups:
            used = x.shape[1] - len(self.inputs) * (self.ahead - bins.stop)
            left_out = x[missing[:, bins.start], :used]
            ridge = penalties * torch.eye(used) * max(1, len(x) - len(left_out))
            ridge[:, 0, 0] = 1e-6  # the constant is free
            matrices = gram[:used, :used] - left_out.T @ left_out + ridge
            weights[:, :used, bins] = torch.cholesky_solve(
                products[:used, bins], torch.linalg.cholesky(matrices)
            )
        return weights
