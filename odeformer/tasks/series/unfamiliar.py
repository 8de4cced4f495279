"""Tables unlike that of training: of a few readings, out of range, or at another constant."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeformer.errors import UsageError
from odeformer.tasks.series.clock import in_words
from odeformer.tasks.series.linear import CLIP
from odeformer.tasks.series.readings import TRAIN
from odeformer.tasks.series.schema import Schema
from odeformer.tasks.series.windows import Window, Windows, held

_FEW = 4  # readings: fewer do not show a spread, or that a series is out of range
_NORMAL_HALF = 1.28  # standard deviations, within which 80% of a normal variable lie


def half_widths(model: Any, window: Window) -> Tensor:
    """Validation seldom sees a history of a few readings, so training's spread of 1 stands in."""
    schema, count = model.schema, len(model.schema.targets)
    few = window.seen[:, None, :, :count].sum(-1).cpu() < min(_FEW, schema.bins_back)
    spread, leads = window.spread[:, None].cpu(), window.times[..., None, None].cpu().double()
    half = model.calibration.half_widths(torch.arange(count), leads)
    half = half * torch.where(few, spread.clamp(min=1), spread)
    if model.config.state == "hidden" and schema.complete:
        return torch.where(few, half.clamp(min=_NORMAL_HALF), half)
    return half


def remoteness_of(window: Window, targets: int) -> np.ndarray:
    """(batch, targets): the standard deviations by which the latest readings all miss the mean."""
    seen, sizes = window.seen[:, :, :targets], window.history[:, :, :targets].abs()
    latest = seen & (seen.flip(-1).cumsum(-1).flip(-1) <= _FEW)
    least = sizes.masked_fill(~latest, torch.inf).amin(-1) * (latest.sum(-1) == _FEW)
    return least.nan_to_num(0, posinf=1e30).amax(1).float().cpu().numpy()


def check_range(windows: Windows, series: np.ndarray, remoteness: np.ndarray) -> None:
    """A hidden state takes a reading past `CLIP` for a slip, and so would not follow a real one."""
    remoteness = np.nan_to_num(remoteness) * (windows.scales[: windows.targets] > 0)
    if not (remote := remoteness > CLIP).any():
        return
    worst, target = np.unravel_index(remoteness.argmax(), remoteness.shape)
    name = windows.readings.names[series[worst]]
    which = windows.schema.targets[target] + f" in {name!r}" * bool(name)
    said = (
        f"The latest readings of {which} lie {remoteness.max():,.1f} standard deviations from the "
        f"mean in training, and the model reads at most {CLIP:g}."
    )
    cure = "Check their unit, or train on such readings with --data.scaling window."
    if (remoteness > 2 * CLIP).all(0).any():
        raise UsageError(f"{said} {cure}")
    doubt = f"The forecasts of {remote.any(1).sum():,} series lean to that mean."
    warnings.warn(f"{said} {doubt} {cure}", stacklevel=5)


def check_trainable(windows: Windows, schema: Schema) -> None:
    """A model keeps the horizon and the scales of the table that it was built for."""
    if not np.isclose(windows.schema.horizon, schema.horizon):
        raise UsageError(
            f"The model is built for a horizon of {in_words(schema.horizon, schema)}. Leave "
            "--data.horizon out, or train a new model without --init."
        )
    training = np.repeat(windows.readings.parts == TRAIN, windows.readings.widths)
    for n, name in enumerate(schema.variables):
        values = windows.readings.values[training, n]
        by_window = schema.scaling == "window" and name in schema.targets
        if by_window or not schema.scales[n] or np.isnan(values).all():
            continue
        if (usual := np.nanmedian(abs(values - schema.means[n])) / schema.scales[n]) > CLIP:
            raise UsageError(
                f"The usual {name} lies {usual:,.1f} standard deviations from its mean in the "
                "model's first table, whose scales it keeps. Check its unit, or train a new model "
                "without --init."
            )


def hold_constants(windows: Windows, values: np.ndarray) -> None:
    """A target that never changed in training keeps its latest reading, which may be another."""
    for n in np.flatnonzero(windows.scales[: windows.targets] == 0):
        latest = held(windows.readings, windows.readings.values[:, [n]])
        values[..., n] = np.where(np.isnan(latest + values[..., n]), values[..., n], latest)
