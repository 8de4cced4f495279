"""The base of the built-in tasks, each of which trains one of our models."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, fields
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from odeformer.integrate.solver import Solver
from odeformer.settings import F, keywords_of
from odeformer.tasks.common.data import Data
from odeformer.tasks.common.distillation import Teacher
from odeformer.tasks.common.model import Model
from odeformer.tasks.common.seen import by_name
from odeformer.training.elastic import check_elastic
from odeformer.training.task import Metrics, Task, solver_settings
from odeformer.training.tuning import (
    Tuning,
    leave_frozen_out,
    merge_adapters,
    put_frozen_back,
    thaw,
)
from odeformer.transformer.config import TransformerConfig

TRAINING = {n: p for n, p in inspect.signature(Task).parameters.items() if p.default is not p.empty}
_PRETRAINED_RATE = 1e-4
_PARTIAL_RATE = 1e-3  # for adapters and heads, which start from nothing
# What trains best on pictures and on text alike. Each task adds its own.
COMMON_DEFAULTS = {
    "activation": "relu2",
    "zero_init": True,
    "optimizer": "muon",
    "schedule": "linear",
}


def task_keywords(model: type[Model], defaults: Mapping[str, Any] = {}) -> Callable[[F], F]:
    """Give a task's constructor the keywords of its model, of the transformer and of `Task`."""
    # As a flag, a block is only ever a name, so that a config file cannot import one.
    block = inspect.Parameter(
        "block", inspect.Parameter.KEYWORD_ONLY, default=TransformerConfig.block, annotation=str
    )
    more = [block, *TRAINING.values()]
    configs = model.config_class, TransformerConfig, Tuning
    return keywords_of(*configs, without=model.fixed, more=more, defaults=defaults)


def _take_tuning(settings: dict[str, Any]) -> Tuning:
    return Tuning(**{f.name: settings.pop(f.name) for f in fields(Tuning) if f.name in settings})


class ModelTask(Task):
    """A task around `self.model`, which gets each keyword that `Task` does not take."""

    model_class: ClassVar[type[Model]]
    defaults: ClassVar[Mapping[str, Any]] = {}  # where they are not the model's or `Task`'s
    teacher: Teacher | None = None
    tuning = Tuning()
    _first_settings: Mapping[str, Any] = {}

    def __init__(self, **settings: Any) -> None:
        settings = self._usable_defaults(settings) | settings
        training = {name: settings.pop(name, p.default) for name, p in TRAINING.items()}
        changes = training.pop("solver")
        super().__init__(**training)
        self.tuning = _take_tuning(settings)
        training |= asdict(self.tuning)
        solver = Solver(**solver_settings(changes))
        self.model: Any = self.model_class(**settings, solver=solver)
        self.model.require_head()
        if self.elastic_steps is not None:
            check_elastic(self, self.elastic_steps[0])
        training |= {"solver": asdict(solver), "elastic_steps": self.elastic_steps}
        training["kinetic"] = self.kinetic
        self._first_settings = {k: v for k, v in self.model.settings.items() if not callable(v)}
        self.hparams.update(self._first_settings | training)
        self._hparams_initial = dict(self.hparams)  # which loggers record

    def _usable_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """A default that the user's block or heads cannot take is off. If given, it is refused."""
        defaults = dict(self.defaults)
        if callable(given.get("block")):
            built_in = {one.name for one in fields(TransformerConfig) if "built_in" in one.metadata}
            return {name: value for name, value in defaults.items() if name not in built_in}
        if defaults.get("rotary"):
            shape: dict[str, Any] = (
                defaults | dict(given) | {"rotary": None, "rotary_scaling": None}
            )
            names = {one.name for one in fields(TransformerConfig)}
            width = TransformerConfig(**{k: v for k, v in shape.items() if k in names}).head_width
            if width % 2 or width < self.model_class.least_rotary_width:
                defaults["rotary"] = None
        return defaults

    def _prepare(self, fitting: bool, undo: ExitStack) -> None:
        self.tuning.apply(self.model)  # only now, so that a state dict could be loaded before
        undo.callback(thaw, self.model)
        if fitting and not self.tuning.freezes:
            merge_adapters(self.model)  # an earlier task's
        super()._prepare(fitting, undo)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.tuning.apply(self.model)
        put_frozen_back(self, checkpoint)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if self.tuning.freezes:
            leave_frozen_out(self, checkpoint)
        now = self.model.settings if isinstance(self.model, Model) else self._first_settings
        if changed := {k: now[k] for k, v in self._first_settings.items() if now.get(k, v) != v}:
            checkpoint["hyper_parameters"] = checkpoint.get("hyper_parameters", {}) | changed

    @classmethod
    def training_defaults(cls, model: Model, freezes: bool = False) -> dict[str, Any]:
        """For a model that exists. The task's own rate would undo what a converted one knows."""
        if model.config.pretrained:
            rate = _PARTIAL_RATE if freezes else _PRETRAINED_RATE
            return {"optimizer": "adamw", "schedule": "cosine", "lr": rate}
        return {name: value for name, value in cls.defaults.items() if name in TRAINING}

    @classmethod
    def from_model(cls, model: Model, **settings: Any) -> Self:
        """The task of a trained model, to evaluate it or to train it further, in place.

        `settings` are the keywords of `Task`, and `lora`, `freeze` and `frozen_dtype`.
        """
        model.require_head()
        task, tuning = cls.__new__(cls), _take_tuning(settings)
        Task.__init__(task, **cls.training_defaults(model, tuning.freezes) | settings)
        task.model, task.tuning = model, tuning
        tuning.apply(model)
        return task.train(model.training)

    def forward(self, *inputs: Any, **named: Any) -> Any:
        return self.model(*inputs, **named)

    def exportable(self, batch: Any) -> nn.Module:
        return self.model if isinstance(self.model, Model) else super().exportable(batch)

    def setup(self, stage: str) -> None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if isinstance(data, Data) and not data.serves_trained and isinstance(self.model, Model):
            self.model.spec = self.model.spec.completed(data.spec)
        if isinstance(data, Data) and stage == "fit" and isinstance(self.model, Model):
            seen = by_name([data.seen(), *data.ancestors_saw])
            self.model.seen = seen | {n: old for n, old in self.model.seen.items() if n not in seen}

    def on_fit_start(self) -> None:
        if self.teacher is not None:
            self.teacher.model.to(next(self.parameters()))

    def objective(self, metrics: Metrics) -> Tensor:
        if self.teacher is not None and "distillation" in metrics:
            share = self.teacher.share
            mixed = (1 - share) * metrics["loss"] + share * metrics["distillation"]
            metrics = metrics | {"loss": mixed}
        return super().objective(metrics)


def at_least_float32(logits: Tensor) -> Tensor:
    """A loss is taken in float32 or wider."""
    return logits if logits.element_size() >= 4 else logits.float()
