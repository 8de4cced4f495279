"""A hidden state: tokens sum up the history, and a bounded ODE carries them on."""

import math
from typing import Any, cast

import torch
from torch import Tensor, nn

from odeformer.tasks.series.linear import inputs_at, interpolated
from odeformer.tasks.series.schema import Schema
from odeformer.tasks.series.summary import Summary, harmonics, usual_width
from odeformer.tasks.series.windows import Window
from odeformer.transformer.model import ODETransformer

_SAMPLES = 4  # of the inputs in a unit of time, at most


class HiddenState(nn.Module):
    """A forecast is read off the tokens, as weights on the season's waves and on the inputs.

    Between two units of time it is interpolated, so it does not depend on what else is asked.
    """

    def __init__(self, config: Any, schema: Schema) -> None:
        super().__init__()
        self.schema, self.unit = schema, schema.bins_ahead / config.depth  # in bins
        self.summary = Summary(schema, config.dim, config.dropout)
        self.samples = _samples(schema, config.depth)
        terms = 1 + harmonics(schema, torch.zeros(())).numel() + len(schema.varying_inputs)
        outputs = terms * (len(schema.targets) if schema.object_column else 1)
        self.head = nn.Linear(config.dim, outputs)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    @staticmethod
    def usual(schema: Schema) -> dict[str, Any]:
        """Inputs that vary need short steps. Without them, the waves hold what changes fast."""
        most = 24 if schema.varying_inputs else 4 if schema.season or not schema.complete else 12
        depth = math.ceil(schema.bins_ahead / math.ceil(schema.bins_ahead / most))
        return {
            "dim": usual_width(schema),
            "depth": depth,
            "dropout": 0.0 if schema.driven else 0.1,
        }

    @staticmethod
    def transformer(config: Any, schema: Schema) -> dict[str, Any]:
        """A norm would hide the size of the state, which is what inputs act on."""
        inputs = len(schema.varying_inputs) * _samples(schema, config.depth)
        shape = {"dim": config.dim, "heads": config.heads, "mlp_ratio": 2, "bias": True}
        more = {"norm": "none", "dropout": config.dropout, "condition_dim": inputs or None}
        return shape | more | {"block": "bounded"}

    def forward(self, field: ODETransformer, window: Window, reach: float) -> Tensor:
        """(batch, times, objects, targets), for times up to `reach`, less the `level`."""
        tokens, real = self.summary(window)
        units = max(1, math.ceil(reach / self.unit - 1e-6))
        path = self._path(field, tokens.tanh(), real, window, units)
        terms = interpolated(self.head(path), window.times / self.unit)
        times, inputs = (
            window.times.nan_to_num(),
            window.inputs[:, 1:, :, self.schema.varying_inputs],
        )
        waves = nn.functional.pad(harmonics(self.schema, times), (1, 0), value=1)
        basis = torch.cat([waves[:, :, None].expand(-1, -1, inputs.shape[2], -1), inputs], -1)
        terms = terms.view(*basis.shape[:3], len(self.schema.targets), -1)
        return (terms * basis[:, :, :, None]).sum(-1) * window.spread[:, None]

    def _path(
        self, field: ODETransformer, x: Tensor, real: Tensor | None, window: Window, units: int
    ) -> Tensor:
        """(batch, 1 + units, tokens, dim)."""
        path = [x[None]]
        if not self.schema.varying_inputs:  # a horizon at a time, so that max_nfe limits each
            for start in range(0, units, field.depth):
                count = min(field.depth, units - start)
                solution = field.solve(path[-1][-1], real, until=count, times=range(1, count + 1))
                path.append(cast(Tensor, solution.path))
            return torch.cat(path).transpose(0, 1)
        # A unit of time is driven by the inputs up to its start, so none acts before it is known.
        steps = torch.arange(1 - self.samples, 1 + (units - 1) * self.samples, device=x.device)
        inputs = inputs_at(window, steps * self.unit / self.samples)[
            ..., self.schema.varying_inputs
        ]
        conditions = inputs.unflatten(1, (units, self.samples)).transpose(2, 3).flatten(3)
        for condition in conditions.unbind(1):
            condition = condition if real is not None else condition[:, 0]
            path.append(field(path[-1][-1], real, until=1, condition=condition)[None])
        return torch.cat(path).transpose(0, 1)


def _samples(schema: Schema, depth: int) -> int:
    return min(_SAMPLES, math.ceil(schema.bins_ahead / depth))
