"""The base of the built-in tasks, each of which trains one of our models."""

import inspect
import traceback
from collections.abc import Callable, Mapping
from dataclasses import asdict, fields
from typing import Any, ClassVar, Self

import lightning
from torch import Tensor

from odeformer.data.base import Data
from odeformer.fields.config import TransformerConfig
from odeformer.integrate.solver import Solver
from odeformer.models.base import Model
from odeformer.settings import F, keywords_of
from odeformer.training import recipes
from odeformer.training.distillation import Teacher
from odeformer.training.elastic import check_elastic
from odeformer.training.task import Figures, Task, solver_settings
from odeformer.training.tuning import Tuning, leave_frozen_out, put_frozen_back

_TRAINING = {
    n: p for n, p in inspect.signature(Task).parameters.items() if p.default is not p.empty
}


def task_keywords(model: type[Model]) -> Callable[[F], F]:
    """Give a task's constructor the keywords of its model, of the transformer and of `Task`."""
    # As a flag, a block is only ever a name, so that a config file cannot import one.
    block = inspect.Parameter(
        "block", inspect.Parameter.KEYWORD_ONLY, default=TransformerConfig.block, annotation=str
    )
    more = [block, *_TRAINING.values()]
    return keywords_of(
        model.config_class, TransformerConfig, Tuning, without=model.fixed, more=more
    )


def _take_tuning(settings: dict[str, Any]) -> Tuning:
    return Tuning(**{f.name: settings.pop(f.name) for f in fields(Tuning) if f.name in settings})


class ModelTask(Task):
    """A task around `self.model`, which gets each keyword that `Task` does not take."""

    model_class: ClassVar[type[Model]]
    teacher: Teacher | None = None
    _tuning = Tuning()
    _first_settings: Mapping[str, Any] = {}

    def __init__(self, **settings: Any) -> None:
        training = {name: settings.pop(name, p.default) for name, p in _TRAINING.items()}
        changes = training.pop("solver")
        super().__init__(**training)
        self._tuning = _take_tuning(settings)
        training |= asdict(self._tuning)
        solver = Solver(**solver_settings(changes))
        self.model: Any = self.model_class(**settings, solver=solver)
        self.model.require_head()
        if self.elastic_steps is not None:
            check_elastic(self, self.elastic_steps[0])
        training |= {"solver": asdict(solver), "elastic_steps": self.elastic_steps}
        self._first_settings = {k: v for k, v in self.model.settings.items() if not callable(v)}
        # From a constructor's frame, Lightning would look for a variable for each keyword.
        *_, (outermost, _line) = traceback.walk_stack(inspect.currentframe())
        self.save_hyperparameters(self._first_settings | training, frame=outermost)

    def configure_callbacks(self) -> list[lightning.Callback]:
        self._tuning.apply(self.model)  # only now, so that a state dict could be loaded before
        return super().configure_callbacks()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._tuning.apply(self.model)
        put_frozen_back(self, checkpoint)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if self._tuning.freezes:
            leave_frozen_out(self, checkpoint)
        now = self.model.settings if isinstance(self.model, Model) else self._first_settings
        if changed := {k: now[k] for k, v in self._first_settings.items() if now.get(k, v) != v}:
            checkpoint["hyper_parameters"] = checkpoint.get("hyper_parameters", {}) | changed

    @classmethod
    def recommended(cls, *args: Any, **settings: Any) -> Self:
        """As the constructor, but with the best settings known for the task wherever none is given.

        They are those that `odeformer fit` gives a new run. Any that the given settings cannot
        bear is left out.
        """
        given = dict(zip(inspect.signature(cls).parameters, args, strict=False)) | settings
        return cls(*args, **settings, **cls.recipe_for(given))

    @classmethod
    def recipe_for(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """What `recommended` adds to those arguments."""
        defaults: dict[str, Any] = {}
        for kind in cls.__mro__:  # a subclass's `**kwargs` stand for its parent's keywords
            parameters = inspect.signature(kind).parameters.values()
            defaults = {
                p.name: p.default for p in parameters if p.default is not p.empty
            } | defaults
            if not any(p.kind is p.VAR_KEYWORD for p in parameters) or kind is ModelTask:
                break
        return recipes.additions(cls.model_class, defaults, given)

    @classmethod
    def from_model(cls, model: Model, **settings: Any) -> Self:
        """The task of a trained model, to evaluate it or to train it further, in place.

        `settings` are the keywords of `Task`, and `lora`, `freeze` and `frozen_dtype`.
        """
        model.require_head()
        task, tuning = cls.__new__(cls), _take_tuning(settings)
        Task.__init__(task, **settings)
        task.model, task._tuning = model, tuning
        tuning.apply(model)
        return task.train(model.training)

    def forward(self, *inputs: Any, **named: Any) -> Any:
        return self.model(*inputs, **named)

    def setup(self, stage: str) -> None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if isinstance(data, Data) and not data.serves_trained and isinstance(self.model, Model):
            self.model.spec = self.model.spec.completed(data.spec)

    def on_fit_start(self) -> None:
        if self.teacher is not None:
            self.teacher.model.to(next(self.parameters()))

    def objective(self, figures: Figures) -> Tensor:
        if self.teacher is not None and "distillation" in figures:
            share = self.teacher.share
            mixed = (1 - share) * figures["loss"] + share * figures["distillation"]
            figures = figures | {"loss": mixed}
        return super().objective(figures)


def at_least_float32(logits: Tensor) -> Tensor:
    """A loss is taken in float32 or wider."""
    return logits if logits.element_size() >= 4 else logits.float()
