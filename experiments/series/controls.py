"""Models without an ODE, with the forecaster's own data, summary, loss and calibration."""

import math
from typing import Any

import torch
from torch import Tensor, nn

import odeformer as of
from odeformer.tasks.series.hidden import HiddenState
from odeformer.tasks.series.linear import inputs_at
from odeformer.tasks.series.windows import Window


def ordinary_layers(dim: int, heads: int, dropout: float) -> nn.Module:
    """Four of them, unshared."""
    shape = {"block": "sequential", "weight_sets": 4, "time_conditioning": False}
    return of.ODETransformer(dim, heads, 4, mlp_ratio=2, zero_init=True, dropout=dropout, **shape)


class _AllAtOnce(HiddenState):
    """Ordinary layers read the summary, and a matrix gives the state at every unit of time."""

    def __init__(self, config: Any, schema: Any) -> None:
        super().__init__(config, schema)
        self.spread_out = nn.Linear(config.dim, (config.depth + 1) * config.dim)

    def _path(self, layers: Any, x: Tensor, real: Any, window: Window, units: int) -> Tensor:
        return self.spread_out(layers(x, real)).unflatten(-1, (-1, x.shape[-1])).transpose(1, 2)


class _Recurrent(HiddenState):
    """A GRU starts from the summary, and reads the inputs at every bin."""

    def __init__(self, config: Any, schema: Any) -> None:
        super().__init__(config, schema)
        self.unit = 1.0
        self.gru = nn.GRU(len(schema.inputs), config.dim, batch_first=True)

    def _path(self, _field: Any, x: Tensor, real: Any, window: Window, units: int) -> Tensor:
        inputs = inputs_at(window, torch.arange(units))[:, :, 0]
        return torch.cat([x, self.gru(inputs, x.transpose(0, 1).contiguous())[0]], 1)[:, :, None]


class _Stepping(nn.Module):
    """Ordinary layers map the bodies at one reading to those at the next."""

    def __init__(self, observed: Any, dim: int) -> None:
        super().__init__()
        self.observed, schema = observed, observed.schema
        self.embed = nn.Linear(len(schema.variables), dim)
        self.head = nn.Linear(dim, len(schema.targets))
        nn.init.zeros_(self.head.weight)

    def forward(self, layers: Any, window: Window, reach: float) -> Tensor:
        states, paces = [window.state], torch.tensor(self.observed.schema.paces)
        for _ in range(math.ceil(reach - 1e-6)):
            x = states[-1]
            centred = torch.cat([x[..., :3] - x[..., :3].mean(1, keepdim=True), x[..., 3:]], -1)
            tokens = self.embed(torch.cat([centred, window.inputs[:, 0]], -1))
            states.append(x + paces * self.head(layers(tokens, window.real)))
        bins = window.times.nan_to_num().round().long()
        return (
            torch.stack(states, 1)[torch.arange(len(bins))[:, None], bins] - window.level[:, None]
        )


class Layers(of.Forecasting):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        model, config = self.model, self.model.config
        model.encoder = ordinary_layers(config.dim, config.heads, config.dropout)
        if config.state == "observed":
            model.dynamics = _Stepping(model.dynamics, config.dim)
        else:
            model.dynamics = _AllAtOnce(config, model.schema)


class GRU(of.Forecasting):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        model = self.model
        model.dynamics = _Recurrent(model.config, model.schema)


class LayersClassifier(of.SeriesClassification):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        config = self.model.config
        self.model.encoder = ordinary_layers(config.dim, config.heads, config.dropout)
