"""An observed state: the table's own columns, under a learned law of motion."""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from odeformer import internals
from odeformer.errors import UsageError
from odeformer.files.report import listed
from odeformer.files.rows import key
from odeformer.tasks.series.linear import inputs_at, interpolated
from odeformer.tasks.series.schema import Schema
from odeformer.tasks.series.windows import Window
from odeformer.transformer.model import ODETransformer
from odeformer.transformer.pairs import OwnLaw, PairSum


@dataclass(frozen=True)
class Units:
    """The state is `stretch` · z + `shift` for standardised z, so a vector's axes share a scale.

    Attributes:
        paces: The usual size of each learned slope, or 0 where a rate gives it.
        rates: With `drift`, the slopes that rates give: state @ rates + drift.
    """

    stretch: tuple[float, ...]
    shift: tuple[float, ...]
    paces: tuple[float, ...]
    rates: tuple[tuple[float, ...], ...]
    drift: tuple[float, ...]
    vectors: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, config: Any, schema: Schema) -> "Units":
        count, bins = len(schema.targets), schema.bins_ahead / config.depth
        means, scales = np.array(schema.means[:count]), np.array(schema.scales[:count])
        sizes, centres = np.where(scales > 0, scales, 1), means.copy()
        moves = np.array(schema.paces) * scales * bins  # in the table's units
        vectors = [_places(schema, names, "vectors") for names in config.vectors or ()]
        for n, places in enumerate(vectors):
            centres[places] *= n == 0  # only a position has no zero of its own
            squares = scales[places] ** 2 + (means - centres)[places] ** 2
            sizes[places], moves[places] = np.sqrt(squares.mean()) or 1, moves[places].mean()
        rates, drift, unit = np.zeros((count, count)), np.zeros(count), bins * schema.bin
        for pair in (config.rates or {}).items():
            x, v = _places(schema, pair, "rates")
            rates[v, x], drift[x], moves[x] = (
                unit * sizes[v] / sizes[x],
                unit * centres[v] / sizes[x],
                0,
            )
        stretch = np.where(scales > 0, scales, 1) / sizes
        parts = (stretch, (means - centres) / sizes, moves / sizes, rates, drift)
        return cls(*map(_frozen, (*[part.tolist() for part in parts], vectors)))


def _frozen(values: Any) -> Any:
    return tuple(map(_frozen, values)) if isinstance(values, list) else values


def _places(schema: Schema, names: Any, setting: str) -> list[int]:
    places = {key(name): n for n, name in enumerate(schema.targets)}
    for name in names:
        if key(name) not in places:
            raise UsageError(
                f"--model.{setting} names {name!r}, which is none of the targets: "
                f"{listed(schema.targets, 30)}."
            )
    return [places[key(name)] for name in names]


class Law(nn.Module):
    """What the rates say, and what is learned for the rest."""

    returns_slope = True
    paces: Tensor
    rates: Tensor
    drift: Tensor

    def __init__(self, units: Units, inputs: int, width: int, pairs: bool) -> None:
        super().__init__()
        kind = PairSum if pairs else OwnLaw
        self.learned = kind(len(units.paces), inputs, width, units.vectors)
        for name in ("paces", "rates", "drift"):
            self.register_buffer(name, torch.tensor(getattr(units, name)), persistent=False)

    def forward(self, x: Tensor, t: Tensor, **keywords: Any) -> Tensor:
        return self.paces * self.learned(x, t, **keywords) + x @ self.rates + self.drift


@dataclass(frozen=True)
class _MakeLaw:
    """Unlike a partial function it equals its copy, as the check on saving a model needs."""

    units: Units
    inputs: int
    width: int
    pairs: bool

    def __call__(self, _dim: int) -> Law:
        return Law(self.units, self.inputs, self.width, self.pairs)


class ObservedState(nn.Module):
    """It starts from the latest time at which every target was read."""

    stretch: Tensor
    shift: Tensor

    def __init__(self, config: Any, schema: Schema) -> None:
        super().__init__()
        self.schema, self.unit = schema, schema.bins_ahead / config.depth  # in bins
        units = Units.of(config, schema)
        for name in ("stretch", "shift"):
            self.register_buffer(name, torch.tensor(getattr(units, name)), persistent=False)

    @staticmethod
    def usual(schema: Schema) -> dict[str, Any]:
        return {"dim": 48, "depth": schema.bins_ahead, "dropout": 0.0}

    @staticmethod
    def transformer(config: Any, schema: Schema) -> dict[str, Any]:
        pairs = schema.object_column is not None
        law = _MakeLaw(Units.of(config, schema), len(schema.inputs), config.dim, pairs)
        inputs = len(schema.inputs) or None
        return {"dim": len(schema.targets), "heads": 1, "block": law, "condition_dim": inputs}

    def forward(self, field: ODETransformer, window: Window, reach: float) -> Tensor:
        """(batch, times, objects, targets), less the `level`."""
        x = window.state.nan_to_num() * self.stretch + self.shift
        real = window.real if self.schema.object_column else None
        times = (window.times + window.lag[:, None]) / self.unit
        inputs = window.inputs.unbind(1) if self.schema.inputs else [None] * (1 + times.shape[1])
        if internals.exporting():  # whose graph takes fixed units of time, and interpolates
            path = interpolated(self._at_units(field, x, real, window), times).transpose(0, 1)
        elif self.schema.varying_inputs:  # an input holds until the next reading
            gaps = times.diff(dim=1, prepend=torch.zeros_like(times[:, :1])).nan_to_num()
            states = [x]
            for gap, condition in zip(gaps.unbind(1), inputs, strict=False):
                states.append(field(states[-1], real, until=gap, condition=condition))
            path = torch.stack(states[1:])
        else:
            ends = times.nan_to_num().amax(1)
            until = ends if field.solver.per_sample else ends.max()
            if field.solver.gradient == "backsolve" and (times == times[0]).all():
                times = times[0]  # it serves only times that all samples share
            solution = field.solve(x, real, until=until, times=times, condition=inputs[0])
            path = cast(Tensor, solution.path)
        return (path.transpose(0, 1) - self.shift) / self.stretch - window.level[:, None]

    def _at_units(
        self, field: ODETransformer, x: Tensor, real: Tensor | None, window: Window
    ) -> Tensor:
        """(batch, 1 + depth, objects, targets)."""
        starts = self.unit * torch.arange(field.depth) * bool(self.schema.varying_inputs)
        inputs = inputs_at(window, starts).unbind(1)
        states = [x]
        for condition in inputs if self.schema.inputs else [None] * field.depth:
            states.append(field(states[-1], real, until=1, condition=condition))
        return torch.stack(states, 1)
