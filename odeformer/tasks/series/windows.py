"""Windows, each a history up to an origin and the times after it, cut when a batch is made."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from odeformer.tasks.series.readings import Readings
from odeformer.tasks.series.schema import Schema

SLACK = 1e-3  # of the spacing: two times that differ by less were meant to be the same
_LEAST_SPREAD = 1e-9


class Window(NamedTuple):
    """A batch of them. Times count bins from the origin, and NaN is missing or padding.

    Values are in standard deviations of training. Under `scaling="window"` a target is also
    measured from its history's mean, and in `history` and `last` divided by its `spread`.

    Attributes:
        history: (batch, objects, variables, bins), the mean reading in each bin. An empty bin
            has the value before it, or else the first after it, or else zero.
        seen: Of that shape, true for a bin with a reading.
        last: (batch, objects, targets), the latest reading, or zero.
        level: (batch, objects, targets), that mean, or zero.
        spread: (batch, objects, targets), the history's standard deviation, or one.
        state: (batch, objects, targets), the latest time's readings at which none was missing.
        lag: (batch,), how long before the origin that was.
        phase: (batch,), the share of its season at which the origin lies, if dates tell.
        real: (batch, objects), false for padding.
        times: (batch, times), those that are asked about.
        inputs: (batch, 1 + times, objects, inputs), the latest known at the origin and each time.
    """

    history: Tensor
    seen: Tensor
    last: Tensor
    level: Tensor
    spread: Tensor
    state: Tensor
    lag: Tensor
    phase: Tensor
    real: Tensor
    times: Tensor
    inputs: Tensor


class Windows:
    """An origin is the number of a snapshot. A reading is stored once, in `readings`."""

    def __init__(self, readings: Readings, schema: Schema) -> None:
        self.readings, self.schema, self.targets = readings, schema, len(schema.targets)
        self.means, self.scales = np.array(schema.means), np.array(schema.scales)
        self.slack = SLACK * schema.spacing
        snapshots, counts = np.arange(len(readings.times)), readings.counts(slice(self.targets))
        self.has_target = counts > 0
        self.is_complete = counts == self.targets * readings.widths
        self._latest_complete = np.maximum.accumulate(np.where(self.is_complete, snapshots, -1))
        self.held_inputs = np.ascontiguousarray(held(readings, readings.values[:, self.targets :]))

    def batch(
        self, origins: np.ndarray, ends: np.ndarray, history: np.ndarray | None = None
    ) -> tuple[Window, Tensor, np.ndarray]:
        """The windows, their targets (batch, times, objects, targets), and the levels in float64.

        The times are those of the snapshots from each origin up to its `ends`. `history` may
        shorten how far back each looks.
        """
        readings, schema, count = self.readings, self.schema, self.targets
        widths = readings.widths[origins]
        shape = len(origins), int(widths.max())
        reach = schema.history if history is None else history
        # A classifier's history is a whole series, with the reading at its very start.
        firsts = readings.after(origins, (self.slack if schema.horizon else -self.slack) - reach)
        firsts = np.minimum(firsts, origins)

        window, snapshot, place, rows = self.rows(firsts, origins + 1)
        values, tokens = self._standard(readings.values[rows]), window * shape[1] + place
        level, spread = self._level_and_spread(values[:, :count], tokens, shape)
        values[:, :count] = (values[:, :count] - level[window, place]) / spread[window, place]
        ago = (readings.times[origins[window]] - readings.times[snapshot]) / schema.bin
        bins = schema.bins_back - 1 - np.floor(ago + SLACK).clip(max=schema.bins_back - 1)
        cells = tokens * schema.bins_back + bins.astype(np.int64)
        binned = _means(values, cells, math.prod(shape) * schema.bins_back)
        binned = binned.float().view(*shape, schema.bins_back, -1).mT.contiguous()
        last = _latest(values[:, :count], tokens, math.prod(shape))

        complete = self._latest_complete[origins]
        usable = complete >= readings.starts[readings.series[origins]]
        window, _, place, rows = self.rows(complete, complete + usable)
        state = np.full((*shape, count), np.nan)
        state[window, place] = self._standard(readings.values[rows])[:, :count]
        lag = np.where(usable, readings.times[origins] - readings.times[complete], 0) / schema.bin

        window, snapshot, place, rows = self.rows(origins, ends)
        step, length = snapshot - origins[window], max(2, int((ends - origins).max()))
        times = np.full((shape[0], length), np.nan)
        times[window, step] = (
            readings.times[snapshot] - readings.times[origins[window]]
        ) / schema.bin
        times = np.where(abs(times - times.round()) < SLACK * (times > 0.5), times.round(), times)
        later = np.full((shape[0], length, shape[1], len(self.means)), np.nan)
        later[window, step, place] = self._standard(
            np.concatenate([readings.values[rows, :count], self.held_inputs[rows]], 1)
        )
        dated = schema.dates and schema.season
        phase = readings.times[origins] % schema.season / schema.season if dated else 0 * lag
        return (
            Window(
                history=_filled(binned),
                seen=binned.isfinite(),
                last=last.view(*shape, count).float().nan_to_num(),
                level=_tensor(level),
                spread=_tensor(spread),
                state=_tensor(state),
                lag=_tensor(lag),
                phase=_tensor(phase),
                real=torch.from_numpy(np.arange(shape[1]) < widths[:, None]),
                times=_tensor(times[:, 1:]),
                inputs=_tensor(later[..., count:]).nan_to_num(),
            ),
            _tensor(later[:, 1:, :, :count] - level[:, None]),
            level,
        )

    def _standard(self, values: np.ndarray) -> np.ndarray:
        return (values - self.means) / np.where(self.scales > 0, self.scales, 1)

    def rows(self, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, ...]:
        """For each row of those spans of snapshots: its span, snapshot, object, and number."""
        readings = self.readings
        widths = readings.widths[starts]
        counts = (stops - starts) * widths
        span = np.repeat(np.arange(len(starts)), counts)
        within = np.arange(len(span)) - (counts.cumsum() - counts)[span]
        steps, objects = np.divmod(within, widths[span])
        return span, starts[span] + steps, objects, readings.rows[starts][span] + within

    def _level_and_spread(
        self, values: np.ndarray, tokens: np.ndarray, shape: tuple[int, int]
    ) -> tuple[np.ndarray, np.ndarray]:
        size = (*shape, self.targets)
        if self.schema.scaling == "global":
            return np.zeros(size), np.ones(size)
        level = _means(values, tokens, math.prod(shape)).nan_to_num().numpy()
        squares = _means((values - level[tokens]) ** 2, tokens, math.prod(shape)).nan_to_num(1)
        return level.reshape(size), squares.sqrt().clamp(min=_LEAST_SPREAD).numpy().reshape(size)


def sample_window(schema: Schema, batch: int, objects: int) -> Window:
    """A seeded one, of the shapes that a model of that schema takes."""
    generator, objects = (
        torch.Generator().manual_seed(batch),
        max(2, objects) if schema.object_column else 1,
    )

    def drawn(*shape: int) -> Tensor:
        return torch.randn(batch, *shape, generator=generator) / 2

    targets, ahead = (objects, len(schema.targets)), schema.bins_ahead
    return Window(
        history=drawn(objects, len(schema.variables), schema.bins_back),
        seen=drawn(objects, len(schema.variables), schema.bins_back) > -0.5,
        last=drawn(*targets),
        level=drawn(*targets),
        spread=drawn(*targets).exp(),
        state=4 * drawn(*targets),
        lag=torch.zeros(batch),
        phase=drawn() % 1,
        real=torch.ones(batch, objects, dtype=torch.bool),
        times=torch.arange(1.0, ahead + 1).repeat(batch, 1),
        inputs=drawn(1 + ahead, objects, len(schema.inputs)),
    )


def held(readings: Readings, values: np.ndarray) -> np.ndarray:
    """Each row's values, or where one is missing the latest of its series and object."""
    if not np.isnan(values).any():
        return values
    snapshot = np.repeat(np.arange(len(readings.times)), readings.widths)
    place = np.arange(len(snapshot)) - readings.rows[snapshot]
    return pd.DataFrame(values).groupby([readings.series[snapshot], place]).ffill().to_numpy()


def _means(values: np.ndarray, groups: np.ndarray, count: int) -> Tensor:
    """(count, variables), of the rows in each group; NaN where it has none."""
    rows, index = torch.from_numpy(values), torch.from_numpy(groups)
    sums, counts = torch.zeros(2, count, rows.shape[1], dtype=rows.dtype)
    seen = rows.isfinite().to(rows.dtype)
    return sums.index_add_(0, index, rows.nan_to_num()) / counts.index_add_(0, index, seen)


def _filled(bins: Tensor) -> Tensor:
    seen = bins.isfinite()
    if seen.all():
        return bins
    earlier = (seen * torch.arange(bins.shape[-1])).cummax(-1).values
    source = torch.maximum(earlier, seen.byte().argmax(-1, keepdim=True))
    return bins.gather(-1, source).nan_to_num()


def _latest(values: np.ndarray, groups: np.ndarray, count: int) -> Tensor:
    """(count, variables), from the last row of each group that has the variable."""
    rows = torch.from_numpy(np.concatenate([np.full((1, values.shape[1]), np.nan), values]))
    numbers = rows[1:].isfinite() * torch.arange(1, len(rows))[:, None]
    index = torch.from_numpy(groups)[:, None].expand_as(numbers)
    latest = numbers.new_zeros(count, rows.shape[1]).scatter_reduce_(0, index, numbers, "amax")
    return rows.gather(0, latest)


def _tensor(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values).float()
