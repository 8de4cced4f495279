"""Keeping the model that does best on validation data."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import lightning
from lightning.pytorch.callbacks import Checkpoint
from torch import Tensor, nn

from odeformer.errors import UsageError
from odeformer.runs.folder import Folder
from odeformer.tasks.common.model import Model
from odeformer.transformer import saving


def stored_model(task: Any) -> Model | None:
    """The task's model, if that is one of ours, as built, and all that the task trains."""
    model = getattr(task, "model", None)
    if not isinstance(model, Model) or len(model.state_dict()) != len(task.state_dict()):
        return None
    if len(set(task.solvers.values())) > 1:  # which its description could not hold
        return None
    try:
        saving.stored_weights(model)
    except UsageError:
        return None
    return model


class BestModel(Checkpoint):
    """Stores the model whenever it does better on validation data than the one that is there.

    Args:
        named: The `model` of the run's config.
        resumed: Whether the folder's model, if it has one, is this run's.
    """

    def __init__(self, folder: Folder, named: dict[str, Any], resumed: bool) -> None:
        self.path, self.named = folder.path, named
        stored = resumed and folder.has(saving.WEIGHTS)
        self.metrics = folder.best() if stored else {}
        self._chosen = saving.read_choice(self.path) if stored else {}
        self._scored: dict[str, Tensor] = {}

    def on_validation_batch_start(
        self, trainer: lightning.Trainer, pl_module: Any, *_: Any, **__: Any
    ) -> None:
        """A callback may lend the task other weights, such as an average, for validation alone."""
        if not self._scored and trainer.is_global_zero:
            self._scored = _copy_weights(pl_module)

    def on_validation_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        scored, self._scored = self._scored, {}
        logged = trainer.callback_metrics.items()
        metrics = {name[4:]: float(value) for name, value in logged if name.startswith("val/")}
        if trainer.sanity_checking or math.isnan(metrics.get("loss", 0)):
            return
        if metrics and pl_module.metric not in metrics:
            raise UsageError(
                f"The task's metric, {pl_module.metric}, is none of its metrics, so no best model "
                f"can be chosen. Set it to one of: {', '.join(metrics)}."
            )
        if not self.metrics or _rank(pl_module, metrics) < _rank(pl_module, self.metrics):
            self.metrics = metrics
            if trainer.is_global_zero:
                self._store(pl_module, scored, trainer.global_step)

    def on_train_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        if not self.metrics and trainer.is_global_zero:  # there is no validation data
            self._store(pl_module, {}, trainer.global_step)

    def _store(self, task: Any, weights: dict[str, Tensor], step: int) -> None:
        notes = {"validation": json.dumps(self.metrics), "step": str(step)}
        with _holding(task, weights):
            if (model := stored_model(task)) is not None:
                saving.save(model, self.path, notes, self._chosen)
            else:
                described = {"task": self.named["class_path"], "settings": self.named["init_args"]}
                described["solvers"] = {name: asdict(own) for name, own in task.solvers.items()}
                described["solver"] = next(iter(described["solvers"].values()), None)
                described["extra_state"] = task.extra_state()
                saving.save_module(task, described, self.path, notes, self._chosen)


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


def _rank(task: Any, metrics: dict[str, float]) -> tuple[float, ...]:
    """Lower is better, and NaN is the worst. The loss settles a tie."""
    value, loss = (metrics.get(name, math.nan) for name in (task.metric, "loss"))
    ranks = -value if task.higher_is_better else value, loss
    return tuple(math.inf if math.isnan(rank) else rank for rank in ranks)
