"""Keeping the model that does best on validation data."""

import json
import math
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import lightning
import safetensors
from lightning.pytorch.callbacks import Checkpoint
from torch import Tensor, nn

from odeformer.errors import UsageError
from odeformer.models import saving
from odeformer.models.base import Model, solving_parts
from odeformer.training.place import validate_aside
from odeformer.training.sharding import unsharded

_SAME_LOSS, _SAME_LOW_LOSS = 1e-3, 2e-2  # relative, on any device; the latter in 16 bits


def stored_model(task: Any) -> Model | None:
    """The task's model, if that is one of ours, as built, and all that the task trains."""
    model = getattr(task, "model", None)
    if not isinstance(model, Model) or len(model.state_dict()) != len(task.state_dict()):
        return None
    try:
        saving.stored_weights(model)
    except UsageError:
        return None
    return model


def best_figures(folder: Path) -> dict[str, float]:
    return json.loads(saving.read_notes(folder).get("validation", "{}"))


class BestModel(Checkpoint):
    """A resumed run first scores its stored model again, since the data may have changed.

    Args:
        named: The `model` of the run's config.
        outdated: Whether the validation data is known to have changed.
    """

    def __init__(self, folder: Path, named: dict[str, Any], outdated: bool) -> None:
        self.folder, self.named, self.outdated = folder, named, outdated
        self.figures = best_figures(folder)
        self._scored: dict[str, Tensor] = {}
        self._earlier: dict[str, Tensor] = {}  # the stored weights, while they are scored again
        self._lent = ExitStack()

    def on_train_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        if self.figures and trainer.enable_validation:
            self._earlier = _stored_weights(self.folder, pl_module)
        if self._earlier:
            validate_aside(trainer)
            self._earlier = {}
        elif self.figures and self.outdated:
            self.figures = {}
            if trainer.is_global_zero:
                saving.change_notes(self.folder, {"validation": "{}"})
                warnings.warn(
                    "The run's best model cannot be scored on the new data, so the next validation "
                    "replaces it.",
                    stacklevel=2,
                )

    def on_validation_epoch_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        if self._earlier:
            self._lent.enter_context(_holding(pl_module, self._earlier))

    def on_validation_batch_start(
        self, trainer: lightning.Trainer, pl_module: Any, *_: Any, **__: Any
    ) -> None:
        """A callback may lend the task other weights, such as an average, for validation alone."""
        if not self._scored and trainer.is_global_zero:
            self._scored = _copy_weights(pl_module)

    def on_validation_epoch_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        if self._earlier:
            self._lent.close()

    def on_validation_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        scored, self._scored = self._scored, {}
        logged = trainer.callback_metrics.items()
        figures = {name[4:]: float(value) for name, value in logged if name.startswith("val/")}
        if self._earlier:
            if trainer.is_global_zero and (self._has_moved(trainer, figures) or self.outdated):
                saving.change_notes(self.folder, {"validation": json.dumps(figures)})
            self.figures = {} if math.isnan(figures.get("loss", 0)) else figures
        elif not trainer.sanity_checking and not math.isnan(figures.get("loss", 0)):
            better = not self.figures or _rank(pl_module, figures) < _rank(pl_module, self.figures)
            self.figures = figures if better else self.figures
            if better and trainer.is_global_zero:
                self._store(pl_module, scored, trainer.global_step)

    def on_train_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        if not self.figures:  # there is no validation data
            with unsharded(pl_module, "cpu"):
                if trainer.is_global_zero:
                    self._store(pl_module, {}, trainer.global_step)

    def _has_moved(self, trainer: lightning.Trainer, figures: dict[str, float]) -> bool:
        before, now = self.figures.get("loss", 0), figures.get("loss", 0)
        allowed = _SAME_LOW_LOSS if "16" in str(trainer.precision) else _SAME_LOSS
        if math.isclose(before, now, rel_tol=allowed):
            return False
        warnings.warn(
            f"The run's best model had a validation loss of {before:.4g}, and now has {now:.4g}: "
            "the validation data, or how it is scored, has changed. The new score is the one to "
            "beat.",
            stacklevel=2,
        )
        return True

    def _store(self, task: Any, weights: dict[str, Tensor], step: int) -> None:
        notes = {"validation": json.dumps(self.figures), "step": str(step)}
        with _holding(task, weights):
            if (model := stored_model(task)) is not None:
                saving.save(model, self.folder, notes)
            else:
                described = {"task": self.named["class_path"], "settings": self.named["init_args"]}
                solver = task.solver if solving_parts(task) else None
                saving.save_module(task, described, self.folder, notes, solver=solver)


def _stored_weights(folder: Path, task: nn.Module) -> dict[str, Tensor]:
    """Under the task's names. Empty if they were stored in another form, as adapters are."""
    own = _weights(task)
    needed = {weight for weight in task.parameters() if weight.requires_grad}
    with safetensors.safe_open(folder / saving.WEIGHTS, "pt") as file:
        for prefix in ("", "model."):
            names = [name for name in file.offset_keys() if prefix + name in own]
            if needed <= {own[prefix + name] for name in names}:
                return {prefix + name: file.get_tensor(name) for name in names}
    return {}


def _weights(module: nn.Module) -> dict[str, Tensor]:
    """Those that training can change, under each of their names."""
    parameters = module.named_parameters(remove_duplicate=False)
    trained = {name: weight for name, weight in parameters if weight.requires_grad}
    return trained | dict(module.named_buffers(remove_duplicate=False))


def _copy_weights(module: nn.Module) -> dict[str, Tensor]:
    return {name: w.detach().to("cpu", copy=True) for name, w in _weights(module).items()}


@contextmanager
def _holding(module: nn.Module, values: dict[str, Tensor]) -> Iterator[None]:
    """For a while, give the module these weights."""
    before = [(name, w, w.data) for name, w in _weights(module).items() if name in values]
    try:
        for name, weight, own in before:
            weight.data = values[name].to(own)
        yield
    finally:
        for _, weight, own in before:
            weight.data = own


def _rank(task: Any, figures: dict[str, float]) -> tuple[float, float]:
    """Lower is better. The loss settles a tie."""
    value = figures.get(task.metric, math.nan)
    return -value if task.higher_is_better else value, figures.get("loss", math.nan)
