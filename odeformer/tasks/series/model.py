"""The models of series: one that forecasts, and one that labels."""

import math
from dataclasses import asdict, replace
from typing import Any, Self

import pandas as pd
import torch
from torch import Tensor, nn

from odeformer import internals
from odeformer.export.signature import Inputs, Signature
from odeformer.integrate.solution import SolveError
from odeformer.settings import values_of
from odeformer.tasks.common.model import Model
from odeformer.tasks.series import questions
from odeformer.tasks.series.calibration import Calibration
from odeformer.tasks.series.config import ForecasterConfig, SeriesClassifierConfig
from odeformer.tasks.series.hidden import HiddenState
from odeformer.tasks.series.linear import LinearForecast
from odeformer.tasks.series.observed import ObservedState
from odeformer.tasks.series.schema import Schema
from odeformer.tasks.series.summary import Summary, usual_width
from odeformer.tasks.series.windows import Window, sample_window

STATES: dict[str, Any] = {"hidden": HiddenState, "observed": ObservedState}
_DIVERGED = 1e6  # standard deviations


class SeriesModel(Model):
    """Its call takes the parts of a `Window`. Its transformer's settings follow from its own."""

    def transformer_settings(self, given: dict[str, Any]) -> dict[str, Any]:
        self.schema = Schema.of(self.config.schema)
        usual = self._usual(self.schema).items()
        self.config = replace(
            self.config, **{k: v for k, v in usual if getattr(self.config, k) == "auto"}
        )
        return {"time_conditioning": False, **self._transformer(self.config), **given}

    def _usual(self, schema: Schema) -> dict[str, Any]:
        """The `dim`, `depth` and `dropout` that suit the data."""
        raise NotImplementedError

    def _transformer(self, config: Any) -> dict[str, Any]:
        raise NotImplementedError

    @property
    def settings(self) -> dict[str, Any]:
        return values_of(self.config)

    def preprocess(self, frame: pd.DataFrame) -> Window:
        """The call's arguments: each series' latest history, and a time for each bin ahead."""
        return questions.latest_windows(self, questions.numbers_of(frame, self.schema))

    def export_signature(self) -> Signature:
        def sample(batch: int, objects: int) -> Inputs:
            return sample_window(self.schema, batch, objects)._asdict()

        free_axes = {name: {0: "batch"} for name in Window._fields}
        for name in Window._fields if self.schema.object_column else ():
            if name not in ("lag", "phase", "times"):
                free_axes[name][2 if name == "inputs" else 1] = "objects"
        return Signature(sample=sample, free_axes=free_axes, outputs=("outputs",))


class Forecaster(SeriesModel):
    """Forecasts a table's targets for any later time.

    Attributes:
        calibration: What validation found, or None if there was none.
        corrects: Whether its forecast is a correction of the linear one.
    """

    task, pipeline = "Forecasting", "time-series-forecasting"
    config_class = ForecasterConfig

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.dynamics = STATES[self.config.state](self.config, self.schema)
        self.linear = LinearForecast(self.schema)
        self.calibration: Calibration | None = None
        # A system that inputs drive runs free for long, which a linear forecast cannot.
        self.corrects = self.config.state == "hidden" and not self.schema.driven

    def _transformer(self, config: Any) -> dict[str, Any]:
        return {"depth": config.depth, **STATES[config.state].transformer(config, self.schema)}

    def _usual(self, schema: Schema) -> dict[str, Any]:
        return STATES[self.config.state].usual(schema)

    def forecast(self, frame: pd.DataFrame, horizon: float | str | None = None) -> pd.DataFrame:
        """The frame's questions, with each target filled in, and its 80% interval.

        A question is a row whose targets are blank, after its series' last reading. The interval is
        in `NAME_low` and `NAME_high`. A forecast that diverges is NaN.

        Args:
            frame: With the columns of the table that the model trained on.
            horizon: Adds questions that continue each series for so long, such as 12 or "96h".
        """
        return questions.forecast(self, questions.numbers_of(frame, self.schema), horizon).table

    def forward(self, *window: Tensor) -> Tensor:
        """(batch, times, objects, targets) in standard deviations, less the window's `level`."""
        return self.trusted(*self.forecasts(Window(*window), False))

    def trusted(self, own: Tensor, linear: Tensor) -> Tensor:
        """With as much of its correction as validation chose to keep."""
        if not self.corrects or self.calibration is None:
            return own
        return linear.lerp(own, self.calibration.trust)

    def forecasts(self, window: Window, with_linear: bool) -> tuple[Tensor, Any]:
        """The model's own, and the linear one if that is asked for or needed."""
        ahead = self.schema.bins_ahead
        reach = ahead if internals.exporting() else float(window.times.nan_to_num().max())
        own, linear = self.dynamics(self.encoder, window, reach), None
        if with_linear or self.corrects:
            linear = self._linear(window, reach)
        own = own + linear if self.corrects else own
        if internals.exporting():  # whose graph ends with the horizon
            own = own.masked_fill((window.times > ahead)[..., None, None], torch.nan)
        return own, linear

    def sound_forecasts(self, window: Window) -> tuple[Tensor, Tensor]:
        """Both forecasts, with NaN in the model's own from where a window diverges."""
        try:
            own, linear = self.forecasts(window, True)
        except SolveError:
            return self._by_halves(window)
        diverged = ~(own.abs() < _DIVERGED * window.spread[:, None].clamp(min=1))
        diverged &= window.real[:, None, :, None] & window.times.isfinite()[..., None, None]
        since = diverged.flatten(2).any(2).cumsum(1) > 0
        return own.masked_fill(since[..., None, None], torch.nan), linear

    def _linear(self, window: Window, reach: float) -> Tensor:
        horizons = max(1, math.ceil(reach / self.schema.bins_ahead - 1e-6))
        return self.linear(window, horizons) * window.spread[:, None]

    def _by_halves(self, window: Window) -> tuple[Tensor, Tensor]:
        if len(window.times) == 1:
            linear = self._linear(window, float(window.times.nan_to_num().max()))
            return torch.full_like(linear, torch.nan), linear
        halves = zip(*[part.tensor_split(2) for part in window], strict=True)
        owns, linears = zip(*[self.sound_forecasts(Window(*half)) for half in halves], strict=True)
        return torch.cat(owns), torch.cat(linears)

    def description(self) -> dict[str, Any]:
        return super().description() | {
            "calibration": self.calibration and asdict(self.calibration)
        }

    @classmethod
    def from_description(cls, described: dict[str, Any]) -> Self:
        model = super().from_description(described)
        model.calibration = described.get("calibration") and Calibration(**described["calibration"])
        return model


class SeriesClassifier(SeriesModel):
    """Gives logits for a series, or with `labels="numbers"` (batch, 1) in the labels' own unit."""

    task, pipeline = "SeriesClassification", None
    config_class = SeriesClassifierConfig

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        config = self.config
        self.summary = Summary(self.schema, config.dim, config.dropout)
        self.norm = nn.LayerNorm(config.dim)
        self.head = nn.Linear(config.dim, config.num_classes)

    def _transformer(self, config: Any) -> dict[str, Any]:
        shape = {"dim": config.dim, "heads": config.heads, "depth": config.depth}
        return shape | {"mlp_ratio": 2, "dropout": config.dropout, "zero_init": True}

    def _usual(self, schema: Schema) -> dict[str, Any]:
        return {"dim": usual_width(schema), "depth": 2, "dropout": 0.2}

    def forward(self, *window: Tensor) -> Tensor:
        tokens, real = self.summary(Window(*window))
        states = self.encoder(tokens, real)
        weights = torch.ones_like(states[..., :1]) if real is None else real[..., None]
        outputs = self.head(self.norm((states * weights).sum(1) / weights.sum(1)))
        if self.config.labels != "numbers":
            return outputs
        return self.config.label_mean + self.config.label_scale * outputs.float()

    def predict(self, frame: pd.DataFrame) -> pd.DataFrame:
        """A row for each series, with its `prediction`, and for classes their probabilities."""
        numbers = questions.numbers_of(frame, self.schema)
        return self.labelled(*questions.outputs_for_series(self, numbers))

    def labelled(self, names: list[str], outputs: Tensor) -> pd.DataFrame:
        table = pd.DataFrame({self.schema.series_column or "series": names})
        if self.config.labels == "numbers":
            return table.assign(prediction=outputs[:, 0].numpy())
        classes = self.classes or [str(n) for n in range(outputs.shape[1])]
        table["prediction"] = [classes[n] for n in outputs.argmax(1).tolist()]
        table[[f"probability_{name}" for name in classes]] = outputs.softmax(1).numpy()
        return table
