"""Training on series."""

import warnings
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric

from odeformer.errors import UsageError
from odeformer.integrate.solver import merged
from odeformer.settings import keywords_of
from odeformer.tasks.common.classification import Classification
from odeformer.tasks.common.task import TRAINING, ModelTask, at_least_float32
from odeformer.tasks.series.calibration import Calibration, Misses
from odeformer.tasks.series.config import Auto, ForecasterConfig, SeriesClassifierConfig
from odeformer.tasks.series.data import Series
from odeformer.tasks.series.linear import last_season
from odeformer.tasks.series.metrics import CalibratedErrors, ForecastErrors
from odeformer.tasks.series.model import Forecaster, SeriesClassifier
from odeformer.tasks.series.schema import Schema
from odeformer.tasks.series.windows import Window
from odeformer.training.task import Metrics, solver_settings
from odeformer.training.trials import AUTO, Trials

_FINEST = 1e-6  # the least scale of errors, in standard deviations


def _huber(errors: Tensor, read: Tensor, window: Window) -> Tensor:
    errors = errors / window.spread[:, None]
    return F.huber_loss(errors, torch.zeros_like(errors), reduction="none")


def _cauchy(errors: Tensor, read: Tensor, window: Window) -> Tensor:
    """The negative log-likelihood at the usual error's scale: violent moments drown no detail."""
    scale = (2 * errors.detach()[read].abs().nanmedian()).nan_to_num().clamp(min=_FINEST)
    return (errors / scale).square().log1p() + (scale / _FINEST).log()


_RECIPES: dict[str, Any] = {
    "hidden": {"lr": 3e-3, "solver": {}, "loss": _huber},
    "observed": {
        "lr": 5e-3,
        "loss": _cauchy,
        "solver": {
            "method": "bosh3",
            "per_sample": True,
            "rtol": 1e-6,
            "atol": 1e-2,
            "min_step": 0.04,
            "max_nfe": 1_000_000,
        },
    },
}
_BASELINES = {
    "linear": "a linear model",
    "last_value": "the last value",
    "last_season": "the last season",
}


def _usual_decay(state: str, schema: Schema) -> float:
    return 0.0 if state == "observed" else 0.5 if schema.small else 0.05


class Forecasting(ModelTask):
    """Learns the ODE behind a table of measurements. `Series` gives its batches."""

    model_class = Forecaster
    metric = "mse"
    budget: ClassVar[Mapping[str, int]] = {"max_steps": 2000}
    defaults: ClassVar[Mapping[str, Any]] = {"schedule": "linear"}

    @keywords_of(ForecasterConfig, more=TRAINING.values(), defaults=defaults)
    def __init__(
        self,
        *,
        state: str = AUTO,
        lr: float | Auto = "auto",
        weight_decay: float | Auto = "auto",
        **settings: Any,
    ) -> None:
        """`auto` is observed if there are rates or vectors, and else hidden; `fit` tries both.

        Args:
            lr: The peak learning rate: by default 0.003 for a hidden state, 0.005 for an observed.
            weight_decay: By default none for an observed state. For a hidden one 0.05, or 0.5 on
                a table of under 20,000 readings.
        """
        if state == AUTO:
            state = "observed" if settings.get("rates") or settings.get("vectors") else "hidden"
        recipe = _RECIPES.get(state, _RECIPES["hidden"])
        settings["solver"] = merged(recipe["solver"], solver_settings(settings.get("solver")))
        settings["lr"] = recipe["lr"] if lr == AUTO else lr
        if weight_decay == AUTO:
            weight_decay = _usual_decay(state, Schema.of(settings.get("schema")))
        super().__init__(state=state, weight_decay=weight_decay, **settings)

    @classmethod
    def training_defaults(cls, model: Any, freezes: bool = False) -> dict[str, Any]:
        state = model.config.state
        decay = _usual_decay(state, model.schema)
        return {"lr": _RECIPES[state]["lr"], "weight_decay": decay, **cls.defaults}

    @classmethod
    def trials(cls, data: Any, settings: dict[str, Any], checked: bool) -> Trials | None:
        if not isinstance(data, Series) or settings.get("state") != AUTO:
            return None
        states = ["hidden", "observed"] if Schema.of(settings["schema"]).complete else ["hidden"]
        states = ["hidden"] if settings["dropout"] not in (0, AUTO) else states
        states = ["observed"] if settings["rates"] or settings["vectors"] else states
        return Trials([{"state": state} for state in states], metric="mse")

    def setup(self, stage: str) -> None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if isinstance(data, Series):
            data.serve(self.model)
            if stage == "fit" and not self.model.linear.weight.any():
                self.model.linear.load_state_dict(data.linear.state_dict())
        super().setup(stage)

    def inputs_of(self, batch: Any) -> tuple[Any, ...]:
        return tuple(batch[: len(Window._fields)])

    def step(self, batch: Any) -> Metrics:
        window, targets, model = Window(*self.inputs_of(batch)), batch[-1], self.model
        if self.training:
            own, linear = model.forecasts(window, False)
        else:
            own, linear = model.sound_forecasts(window)
        read = targets.isfinite()
        errors = torch.where(read, at_least_float32(own) - targets.nan_to_num(), 0)
        losses = _RECIPES[model.config.state]["loss"](errors, read, window)
        weights = read * errors.new_tensor(model.schema.weights)
        loss = (weights * losses.nan_to_num(torch.inf)).sum() / weights.sum().clamp(min=1e-12)
        if self.training:
            return {"loss": loss}
        return {"loss": loss, "preds": self._misses(window, targets, own, linear)}

    def _misses(self, window: Window, targets: Tensor, own: Tensor, linear: Tensor) -> Misses:
        read, spread = targets.isfinite(), window.spread[:, None].expand_as(targets)
        last = window.last[:, None] * spread
        simple = torch.stack([linear, last, last_season(self.model.schema, window) * spread], -1)
        samples, times, _, target = read.nonzero().unbind(1)
        wanted = targets[read]
        errors = own[read] - wanted, simple[read] - wanted[:, None]
        return Misses(target, window.times[samples, times], spread[read], *errors)

    def configure_metrics(self) -> dict[str, Metric]:
        fitting = self.trainer.state.fn == "fit"
        return {"errors": (CalibratedErrors if fitting else ForecastErrors)(self.model)}

    def metric_inputs(self, batch: Any, result: Metrics) -> tuple[Any, ...] | None:
        return result.get("preds")

    def compare(self, metrics: Metrics) -> None:
        if not (baselines := self.details.get("baselines")) or "mse" not in metrics:
            return
        shown = ", ".join(f"{_BASELINES[name]} {mse:.4g}" for name, mse in baselines.items())
        print(f"The model's mse is {metrics['mse']:.4g}. That of {shown}.")
        best = min(baselines, key=baselines.__getitem__)
        if not metrics["mse"] < 0.99 * baselines[best]:
            warnings.warn(
                f"The model is no better than {_BASELINES[best]}. It may need more data, a longer "
                "--data.history, or the --data.inputs that drive the system.",
                stacklevel=2,
            )

    def extra_state(self) -> dict[str, Any]:
        return {"calibration": self.model.calibration and asdict(self.model.calibration)}

    def load_extra_state(self, state: dict[str, Any]) -> None:
        self.model.calibration = state["calibration"] and Calibration(**state["calibration"])

    def on_fit_start(self) -> None:
        if self.teacher is not None:
            raise UsageError("Forecasting learns from its readings alone. Leave --teacher out.")


class SeriesClassification(Classification):
    """Learns a class or a number for each series. `Series` with a `label_column` gives its batches.

    Args:
        metric: What picks the best model: loss (the default), accuracy, f1 or auroc. For numbers:
            rmse, pearson or loss.
        class_weights: balanced, so that each class counts the same in the training loss, or a
            list with a weight for each.
    """

    model_class = SeriesClassifier
    metric, higher_is_better = "loss", False
    budget: ClassVar[Mapping[str, int]] = {"max_steps": 2000}
    defaults: ClassVar[Mapping[str, Any]] = {"lr": 2e-3, "schedule": "linear"}

    @keywords_of(SeriesClassifierConfig, more=TRAINING.values(), defaults=defaults)
    def __init__(
        self,
        *,
        metric: str | None = None,
        class_weights: str | list[float] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        self._configure(metric, class_weights)

    def setup(self, stage: str) -> None:
        if isinstance(data := self.trainer.datamodule, Series):  # type: ignore[attr-defined]
            data.serve(self.model)
        super().setup(stage)

    def inputs_of(self, batch: Any) -> tuple[Any, ...]:
        return tuple(batch[: len(Window._fields)])
