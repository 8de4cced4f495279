"""`--optimizer` and `--lr_scheduler`, which take the place of a task's own."""

from functools import partial
from typing import Any

from lightning.pytorch.cli import LightningCLI, instantiate_class

from odeformer.runs.config import Config


def use_optimizers(task: Any, optimizer: Config | None, scheduler: Config | None) -> None:
    """They are built when the trainer asks, since adapters and sharding replace weights."""
    if optimizer or scheduler:
        task.configure_optimizers = partial(_configure, task, optimizer, scheduler)


def _configure(task: Any, optimizer: Config | None, scheduler: Config | None) -> Any:
    weights = [weight for weight in task.parameters() if weight.requires_grad]
    built = instantiate_class(weights, optimizer) if optimizer else task.build_optimizer()
    schedule = instantiate_class(built, scheduler) if scheduler else None
    return LightningCLI.configure_optimizers(task, built, schedule)
