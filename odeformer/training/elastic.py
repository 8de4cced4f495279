"""Training at a step count that is drawn anew for each update."""

import random
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import lightning
import torch

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.transformer.solvers import ode_transformers, solving_with


def step_range(steps: Sequence[int]) -> tuple[int, int]:
    if not isinstance(steps, Sequence) or len(steps) != 2:
        raise UsageError(f"elastic_steps must be [fewest, most], such as [2,10], not {steps!r}.")
    for count in steps:
        checks.whole("Each of elastic_steps", count)
    if steps[0] > steps[1]:
        raise UsageError(
            f"elastic_steps={list(steps)} is reversed. Give the fewest first: {list(steps[::-1])}."
        )
    return steps[0], steps[1]


def check_elastic(task: Any, fewest: int) -> None:
    """Refuse now what some later draw would fail on."""
    if task.solver.adaptive:
        raise UsageError(
            f"elastic_steps needs a fixed method, and {task.solver.method} chooses its own steps. "
            "Train with a method such as euler or leapfrog, or drop elastic_steps."
        )
    try:
        with solving_with(task, steps=fewest):
            for transformer in ode_transformers(task):
                transformer.check_trainable(transformer.solver)
    except ValueError as error:
        raise UsageError(f"elastic_steps starts too low. {error}") from None


class ElasticSteps(lightning.Callback):
    """The draw depends only on the first device's seed and the update, so all devices agree."""

    def __init__(self, fewest: int, most: int) -> None:
        self.fewest, self.most = fewest, most
        self._drawn = ExitStack()
        self._seed: int | None = None

    def on_fit_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        check_elastic(pl_module, self.fewest)
        if self._seed is None:
            self._seed = trainer.strategy.broadcast(torch.initial_seed())

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self._seed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._seed = state_dict["seed"]

    def on_train_batch_start(self, trainer: lightning.Trainer, pl_module: Any, *_: Any) -> None:
        counts = range(self.fewest, self.most + 1)
        # Few steps are the hardest to get right and the cheapest, so each count gets equal compute.
        draws = random.Random(f"{self._seed} {trainer.global_step}")
        (steps,) = draws.choices(counts, [1 / count for count in counts])
        self._drawn.enter_context(solving_with(pl_module, steps=steps))

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._drawn.close()

    def on_exception(self, *_: Any, **__: Any) -> None:
        self._drawn.close()
