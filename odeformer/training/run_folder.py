"""Keeping a run folder up to date while it trains."""

import json
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lightning
import torch
import yaml
from lightning.pytorch.callbacks import Checkpoint
from torch import Tensor, nn

from odeformer.diagnostics.plots import save_figure, training_figure
from odeformer.errors import UsageError
from odeformer.files import write_text
from odeformer.models import saving
from odeformer.models.base import Model, solving_parts
from odeformer.training.metrics_file import METRICS, MetricsFile

RUN_CONFIG, CHECKPOINT, PLOT = "config.yaml", "checkpoint.ckpt", "training.png"
_CHECKPOINT_SECONDS = 60  # and after each validation
_CHECKPOINT_SHARE = 0.02  # of the time, which makes a large model's rarer
_PLOT_SECONDS = 60  # and at the end


def holds_run(folder: Path) -> bool:
    names = (RUN_CONFIG, CHECKPOINT, METRICS, saving.CONFIG, saving.WEIGHTS)
    return any((folder / name).exists() for name in names)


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


class RunFolder(Checkpoint):
    """Writes the config, the checkpoint, the plot, and the model that does best on validation."""

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self.folder, self.config = folder, config
        self.metrics = MetricsFile(folder)
        self.best: dict[str, float] = json.loads(saving.read_notes(folder).get("validation", "{}"))
        self._scored: dict[str, Tensor] = {}
        self._plotted = time.monotonic()
        self._due = self._plotted + _CHECKPOINT_SECONDS

    def on_train_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self.metrics.updates = lambda: trainer.global_step
        if offset := trainer.global_step * trainer.world_size + trainer.global_rank:
            # Or a resumed run would draw its first batches again, and all devices the same masks.
            torch.manual_seed(torch.initial_seed() + offset * 1_000_003 & (2**63 - 1))
        if trainer.is_global_zero:
            for leftover in self.folder.glob(".partial-*"):  # of a kill
                leftover.unlink()
            text = yaml.safe_dump(self.config, sort_keys=False, allow_unicode=True)
            write_text(self.folder / RUN_CONFIG, text)

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step % 20 or trainer.should_stop or trainer.is_last_batch:
            return
        if trainer.strategy.broadcast(time.monotonic() > self._due):
            self._checkpoint(trainer)

    def on_validation_batch_start(
        self, trainer: lightning.Trainer, pl_module: Any, *_: Any, **__: Any
    ) -> None:
        """A callback may lend the task other weights, such as an average, for validation alone."""
        if not self._scored and trainer.is_global_zero:
            self._scored = _copy_weights(pl_module)

    def on_validation_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        scored, self._scored = self._scored, {}
        if trainer.sanity_checking:
            return
        logged = trainer.callback_metrics.items()
        figures = {name[4:]: float(value) for name, value in logged if name.startswith("val/")}
        better = not self.best or _rank(pl_module, figures) < _rank(pl_module, self.best)
        if better and not math.isnan(figures.get("loss", 0)):
            self.best = figures
            with _holding(pl_module, scored):
                self._model(trainer, pl_module)
        self._checkpoint(trainer)
        if time.monotonic() > self._plotted + _PLOT_SECONDS:
            self._plot(trainer)

    def on_train_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        if not self.best:  # there is no validation data
            self._model(trainer, pl_module)
        self._checkpoint(trainer)
        self._plot(trainer)

    def _model(self, trainer: lightning.Trainer, task: Any) -> None:
        if not trainer.is_global_zero:
            return
        notes = {"validation": json.dumps(self.best), "step": str(trainer.global_step)}
        if (model := stored_model(task)) is not None:
            saving.save(model, self.folder, notes)
        else:
            named = self.config["model"]
            described = {"task": named["class_path"], "settings": named["init_args"]}
            solver = task.solver if solving_parts(task) else None
            saving.save_module(task, described, solver, self.folder, notes)

    def _checkpoint(self, trainer: lightning.Trainer) -> None:
        start, scratch = time.monotonic(), self.folder / f".partial-{CHECKPOINT}"
        trainer.save_checkpoint(scratch, weights_only=False)  # which here means with the optimiser
        if trainer.is_global_zero:
            self.metrics.write()
            scratch.replace(self.folder / CHECKPOINT)
        self._due = start + max(_CHECKPOINT_SECONDS, (time.monotonic() - start) / _CHECKPOINT_SHARE)

    def _plot(self, trainer: lightning.Trainer) -> None:
        if trainer.is_global_zero:
            save_figure(training_figure(self.metrics.rows), self.folder / PLOT)
        self._plotted = time.monotonic()


def _weights(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _copy_weights(module: nn.Module) -> dict[str, Tensor]:
    return {name: w.detach().to("cpu", copy=True) for name, w in _weights(module).items()}


@contextmanager
def _holding(module: nn.Module, values: dict[str, Tensor]) -> Iterator[None]:
    """For a while, give the module these weights."""
    before = [(name, w, w.data) for name, w in _weights(module).items() if name in values]
    try:
        for name, weight, _ in before:
            weight.data = values[name].to(weight.device)
        yield
    finally:
        for _, weight, own in before:
            weight.data = own


def _rank(task: Any, figures: dict[str, float]) -> tuple[float, float]:
    """Lower is better. The loss settles a tie."""
    value = figures.get(task.metric, math.nan)
    return -value if task.higher_is_better else value, figures.get("loss", math.nan)
