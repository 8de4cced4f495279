"""A forecaster's errors over a data set, beside those of simple forecasts."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from odeformer.tasks.series.calibration import Calibration, Misses

BASELINES = ("linear", "last_value", "last_season")


class ForecastErrors(Metric):
    """Each target weighs the same. A forecast that diverged has an infinite error."""

    sums: Tensor  # (targets, kinds)

    def __init__(self, model: Any, **settings: Any) -> None:
        super().__init__(**settings)
        self.calibration, self.schema = model.calibration, model.schema
        self.add_state("sums", torch.zeros(len(model.schema.targets), 4 + len(BASELINES)), "sum")

    def update(self, *parts: Tensor) -> None:
        misses, calibration = Misses(*parts), self.calibration
        errors = misses.at(calibration.trust if calibration else 1).abs()
        errors = torch.where(errors.isnan(), torch.inf, errors)
        widths = calibration.half_widths(misses.target, misses.lead) if calibration else torch.nan
        own = [torch.ones_like(errors), errors.square(), errors, errors <= widths * misses.spread]
        kinds = torch.cat([torch.stack(own, 1), misses.baselines.square()], 1)
        self.sums += torch.zeros_like(self.sums).index_add_(0, misses.target, kinds.float())

    def compute(self) -> dict[str, Any]:
        sums = self.sums.cpu().double()
        read, varies = sums[:, 0] > 0, torch.tensor(self.schema.scales[: len(sums)]) > 0
        sums = sums[read & varies if (read & varies).any() else read]
        _, mse, mae, coverage, *baselines = (sums / sums[:, :1]).mean(0).tolist()
        simple = {name: mse for name, mse in zip(BASELINES, baselines, strict=True) if mse == mse}
        coverage = coverage if self.calibration else torch.nan
        return {"mse": mse, "mae": mae, "coverage": coverage, "baselines": simple}


class CalibratedErrors(Metric):
    """It first calibrates the model on the same errors."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.models = [model]  # a list, so that it is no part of this module
        for name in Misses._fields:
            self.add_state(name, [], "cat")

    def update(self, *parts: Tensor) -> None:
        for name, part in zip(Misses._fields, parts, strict=True):
            getattr(self, name).append(part)

    def compute(self) -> dict[str, Any]:
        misses = Misses(*[dim_zero_cat(getattr(self, name)).cpu() for name in Misses._fields])
        (model,) = self.models
        model.calibration = Calibration.fit(misses, len(model.schema.targets), model.corrects)
        errors = ForecastErrors(model, sync_on_compute=False)
        errors.update(*misses)
        return errors.compute()
