"""Measurements over time, from a table."""

import hashlib
from collections import Counter
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.files.mapped import SharedCall
from odeformer.files.rows import TableOptions
from odeformer.settings import keywords_of
from odeformer.tasks.common.data import Data, Examples, Seen, existing
from odeformer.tasks.common.spec import InputSpec
from odeformer.tasks.series import batches, parts
from odeformer.tasks.series.clock import in_words
from odeformer.tasks.series.labels import Labels, kind_of
from odeformer.tasks.series.linear import LinearForecast
from odeformer.tasks.series.measuring import Plan
from odeformer.tasks.series.readings import PARTS, TEST, TRAIN, VAL, Readings
from odeformer.tasks.series.schema import Schema
from odeformer.tasks.series.sources import TABLES, read_source
from odeformer.tasks.series.unfamiliar import check_trainable
from odeformer.tasks.series.windows import Windows

_EPOCH, _LONG_EPOCH = 250, 1000  # updates between two validations
_FEW_HORIZONS = 3
_VALIDATED = 3000, 2_000_000  # windows and readings, at most, in a validation during training
# Windows, and histories of a target, that the linear forecast is fitted on at most.
_FOR_LINEAR = 4000, 60_000
# Readings ahead, on which an observed state trains. More average noise out, but pairs cost much.
_LEAD, _LEAD_OF_OBJECTS = 4, 1
_CHOICES = {
    "labels": ("classes", "numbers"),
    "scaling": ("global", "window"),
    "decimal": (".", ","),
}


class Series(Data):
    """A table of measurements, or a folder with train, valid and test tables.

    A wide table has a column for each variable. A long one has the columns variable and value.
    Without a valid part, a tenth of many series is held out, or the last tenth of a few.

    Args:
        path: The file or folder.
        time_column: Numbers or dates. By default one with a usual name, or the only one of dates.
        series_column: Which series a row belongs to. By default id, series or unique_id.
        object_column: For things that act on each other, which of them a row is of.
        inputs: Variables that are known ahead, such as a pump's voltage or a body's charge.
        targets: The variables to forecast. By default every other numeric one.
        history: How far a model looks back: a number in the time column's unit, or such as 96h.
        horizon: Likewise, how far ahead it is trained and scored.
        valid_from: The time at which the validation part begins.
        test_from: The time at which the test part begins.
        label_column: A class or a number for each series, for SeriesClassification.
        labels: classes or numbers. By default numbers, if they have fractions or over 20 values.
        scaling: global, or window to scale each history by its own mean and spread. By default
            window where the level moves, as under a trend.
        date_format: Such as %d/%m/%Y. Needed only where the dates leave it in doubt.
        decimal: The decimal mark. Needed only where the numbers leave it in doubt.
        batch_size: Windows in a batch, on each device; by default by their size.
        workers: Processes that prepare batches ahead. They change no result.
    """

    can_change = True
    _observed = False  # whether its model has an observed state

    @keywords_of(TableOptions)
    def __init__(
        self,
        path: str | None = None,
        *,
        time_column: int | str | None = None,
        series_column: int | str | None = None,
        object_column: int | str | None = None,
        inputs: list[str] | str | None = None,
        targets: list[str] | str | None = None,
        history: float | str | None = None,
        horizon: float | str | None = None,
        valid_from: float | str | None = None,
        test_from: float | str | None = None,
        label_column: int | str | None = None,
        labels: str | None = None,
        scaling: str | None = None,
        date_format: str | None = None,
        decimal: str | None = None,
        batch_size: int | None = None,
        workers: int = 0,
        **table: Any,
    ) -> None:
        super().__init__(1 if batch_size is None else batch_size, workers)
        self.path, self.options = existing(path, TABLES), TableOptions(**table)
        self._batch_size, self.unit = batch_size, "windows" if label_column is None else "series"
        self.settings: dict[str, Any] = {
            "time_column": time_column,
            "series_column": series_column,
            "object_column": object_column,
            "label_column": label_column,
            "inputs": _names(inputs),
            "targets": _names(targets),
            "history": history,
            "horizon": horizon,
            "valid_from": valid_from,
            "test_from": test_from,
            "labels": labels,
            "scaling": scaling,
            "date_format": date_format,
            "decimal": decimal,
        }
        for name, valid in _CHOICES.items():
            if self.settings[name] is not None:
                checks.one_of(name, self.settings[name], valid)

    def serve(self, model: Any) -> None:
        """Cut the batches as that model needs them."""
        if self.given.schema is None and model.schema != self.windows.schema:
            self.follow(model.spec, trained=False)
        if self._labelled != hasattr(model.config, "labels"):
            raise UsageError(
                "SeriesClassification needs a --data.label_column, and Forecasting takes none."
            )
        if self.trainer is not None and self.trainer.state.fn == "fit":
            check_trainable(self.windows, model.schema)
        self._observed = getattr(model.config, "state", None) == "observed"
        if self._observed and not self.windows.schema.complete:
            raise UsageError(
                "An observed state needs every target at nearly every time, which this table "
                "lacks. Give --model.state hidden without rates or vectors, or fewer "
                "--data.targets."
            )

    def check_spec(self, spec: InputSpec, trained: bool) -> None:
        if spec.schema is None:
            raise UsageError(
                "Series feeds only Forecasting and SeriesClassification. Change --data."
            )
        for name in ("windows", "linear", "labels", "_marks"):
            vars(self).pop(name, None)

    @property
    def batch_size(self) -> int:
        return self._batch_size or batches.usual_size(self.windows, self._observed)

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        self._batch_size = size

    @property
    def epoch_batches(self) -> int:
        """A validation part of a few horizons would pick among many checkpoints by chance."""
        schema, times = self.windows.schema, (self.readings.parts == VAL).sum()
        few = times * schema.spacing < _FEW_HORIZONS * schema.horizon
        return _LONG_EPOCH if few else _EPOCH

    @property
    def readings(self) -> Readings:
        return self.windows.readings

    @cached_property
    def windows(self) -> Windows:
        known = Schema.of(self.given.schema) if self.given.schema else None
        source = read_source(self.path, self.options, self.settings, known, self.report)
        readings, plan = source.readings, Plan(source, self.settings, known, self.path)
        self._marks = parts.snapshot_marks(readings, source.columns)
        saws = [self.run_saw or {}, *self.ancestors_saw]
        trained = np.concatenate(
            [self._marks[:0], *[saw["train"] for saw in saws if "train" in saw]]
        )
        if self.run_saw is None:
            labels = readings.labels
            classes = (
                labels if labels and kind_of(labels, self.settings["labels"]) == "classes" else None
            )
            parts.hold_out(readings, plan.holds_out_series, plan.horizon, classes)
            trained = np.concatenate([trained, self._marks[readings.parts == TRAIN]])
        if count := parts.leave_out_trained(
            readings, self._marks, trained, self.run_saw is not None
        ):
            self.report.leave_out(count, f"held-out time(s) of {self.path} that were trained on.")
        schema = plan.schema()
        roles = {"times": schema.time_column, "series": schema.series_column}
        self.report.columns = {role: name for role, name in roles.items() if name}
        return Windows(readings, schema)

    @cached_property
    def labels(self) -> Labels:
        return Labels.of(self.readings, self.settings["labels"], self.given, self.path, self.report)

    @cached_property
    def linear(self) -> LinearForecast:
        schema, most = self.windows.schema, _FOR_LINEAR[0]
        most = min(most, max(100, _FOR_LINEAR[1] // batches.tokens_in(self.windows)))
        examples = [parts.all_spans(self.windows, TRAIN), self._spans("val")]
        linear = LinearForecast(schema)
        linear.fit(*[self.windows.batch(*spans.thinned(most))[:2] for spans in examples])
        return linear

    @property
    def spec(self) -> InputSpec:
        spec = replace(self.given, schema=self.given.schema or self.windows.schema.stored())
        return replace(spec, **self.labels.described()) if self._labelled else spec

    def summary_line(self) -> str:
        schema = self.windows.schema
        spans = f"a history of {in_words(schema.history, schema)}"
        if not self._labelled:
            spans += f" and a horizon of {in_words(schema.horizon, schema)}"
        season = f", and a season of {in_words(schema.season, schema)}" if schema.season else ""
        return (
            f"{len(self.readings.names):,} series of {len(schema.targets):,} target(s) and "
            f"{len(schema.inputs):,} input(s), with {spans}{season}."
        )

    @property
    def has_test(self) -> bool:
        return bool((self.readings.parts == TEST).any())

    def class_counts(self, part: str) -> dict[str, int] | None:
        if not self._labelled or self.labels.kind != "classes":
            return None
        counts = Counter(
            self.labels.values[self.readings.series[self._spans(part).origins]].tolist()
        )
        return {name: counts[n] for n, name in enumerate(self.labels.names)}

    def seen(self) -> Seen:
        return {part: self._marks_in(part) for part in self.part_names}

    def digest(self, part: str) -> str:
        labels = "\0".join(self.readings.labels or ()).encode(errors="surrogatepass")
        return hashlib.sha256(self._marks_in(part).tobytes() + labels).hexdigest()[:32]

    def validated_share(self, part: str) -> float:
        if self.run_saw is None:
            return super().validated_share(part)
        return float(np.isin(self._marks_in(part), self.run_saw.get("val", [])).mean())

    def read(self, part: str) -> Examples:
        return self._in_order(self._spans(part))

    def train_dataloader(self) -> DataLoader[Any]:
        """Each batch is drawn anew, so that an epoch is as long on a small table as on a large."""
        if self._labelled:
            draw = partial(
                batches.drawn_series, self.windows, self._spans("train"), self.labels.values
            )
        else:
            lead = _LEAD_OF_OBJECTS if self.windows.schema.object_column else _LEAD
            spans, weights = parts.training_spans(self.windows, lead if self._observed else None)
            draw = partial(
                batches.drawn_windows, self.windows, spans, weights.cumsum(), self._observed
            )
        return self.shuffled(Examples(self.epoch_batches * self.batch_size, SharedCall(draw)))

    def val_dataloader(self) -> DataLoader[Any]:
        if self.trainer is None or self.trainer.state.fn != "fit" or self._labelled:
            return self.in_order(self.part("val"))
        spans = self._spans("val")
        readings = batches.tokens_in(self.windows) * np.mean(spans.ends - spans.origins)
        most = min(_VALIDATED[0], max(20, int(_VALIDATED[1] / readings)))
        return self.in_order(self._in_order(spans.thinned(most)))

    def in_order(self, examples: Examples, batch_size: int | None = None) -> DataLoader[Any]:
        size = self._batch_size or batches.size_in_use(self.windows)
        return super().in_order(examples, batch_size or size)

    @property
    def _labelled(self) -> bool:
        return self.windows.schema.label_column is not None

    def _marks_in(self, part: str) -> np.ndarray:
        chosen = self.readings.parts == PARTS.index(part)
        return self._marks[chosen]

    def _in_order(self, spans: parts.Spans) -> Examples:
        labels = self.labels.values if self._labelled else None
        batch = partial(batches.chosen, self.windows, spans, labels)
        return Examples(len(spans.origins), SharedCall(batch))

    def _spans(self, part: str) -> parts.Spans:
        windows, number = self.windows, PARTS.index(part)
        if self._labelled:
            spans = parts.whole_series(self.readings, number)
        elif number == TRAIN:
            spans = parts.all_spans(windows, TRAIN)
        else:
            spans = parts.scored_spans(windows, number)
        if not len(spans.origins) and self._labelled:
            raise UsageError(
                f"The {part} part of {self.path} has no series with a label. Give more series of "
                "each class, and check --data.series_column."
            )
        if not len(spans.origins):
            raise UsageError(
                f"The {part} part of {self.path} has no {self.unit}. It needs a reading within the "
                "horizon of an earlier one. Give more readings, or other parts or a longer "
                "--data.horizon."
            )
        return spans


def _names(given: list[str] | str | None) -> list[str] | None:
    """A flag may give them as a,b or as [a,b]."""
    return [name.strip() for name in given.split(",")] if isinstance(given, str) else given
