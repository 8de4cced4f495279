"""The Lightning base of every task: optimiser, schedule, logging and solver handling."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, ClassVar

import lightning
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.integrate.recording import recording
from odeformer.integrate.solver import Solver
from odeformer.models.base import ode_transformers, solving_parts
from odeformer.training.callbacks import FinalValidation, StrategyCheck
from odeformer.training.elastic import ElasticSteps, step_range
from odeformer.training.watch import GradientWatch

Figures = dict[str, Any]


class Task(lightning.LightningModule):
    """Trains whatever `ODETransformer`s a subclass holds. The subclass defines `step`.

    Args:
        lr: AdamW's peak learning rate. It falls along a cosine to a hundredth of that.
        weight_decay: AdamW's weight decay. Biases, norms and gains get none.
        warmup: The updates over which the rate rises; if below 1, their share of all updates.
        clip: The largest norm of the gradient, or 0 for no clipping.
        solver: A `Solver`, or settings that change the transformers' own, as
            --model.solver.method, .steps, .rtol, .atol, .gradient and so on.
        elastic_steps: [fewest, most]: each update draws its number of steps from this range.
        kinetic: The weight of a penalty on the solves' kinetic energy.
        watch: Whether to measure the gradient's error now and then, under `adjoint`.
        compile: Whether to compile the transformers' fields. On a CPU that needs a C++ compiler.

    Attributes:
        metric: The figure of `step` that picks the best model.
        higher_is_better: Which way that figure improves.
        budget: How long `odeformer fit` trains if it is given no limit.
    """

    metric: ClassVar[str] = "loss"
    higher_is_better: ClassVar[bool] = False
    budget: ClassVar[Mapping[str, int]] = {"max_epochs": 20}

    def __init__(
        self,
        *,
        lr: float = 1e-3,
        weight_decay: float = 0.05,
        warmup: float = 0.05,
        clip: float = 1.0,
        solver: dict[str, Any] | Any = None,
        elastic_steps: Sequence[int] | None = None,
        kinetic: float = 0.0,
        watch: bool = True,
        compile: bool = False,
    ) -> None:
        super().__init__()
        checks.positive("lr", lr)
        checks.non_negative("weight_decay", weight_decay)
        checks.non_negative("warmup", warmup)
        checks.non_negative("clip", clip)
        checks.non_negative("kinetic", kinetic)
        self.lr, self.weight_decay, self.warmup, self.clip = lr, weight_decay, warmup, clip
        self.elastic_steps = None if elastic_steps is None else step_range(elastic_steps)
        self.kinetic, self.watch = kinetic, watch
        self.compiles = compile
        self._solver_changes = solver_settings(solver)
        self._totals: Counter[str] = Counter()

    def step(self, batch: Any) -> Tensor | Figures:
        """The loss on a batch, or a dict of `loss` and other means to log.

        Its `count` weighs the batch in an evaluation; by default that is the batch's length.
        """
        raise NotImplementedError(f"{type(self).__name__} must define step(self, batch).")

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        """An evaluation's figures, from the means of `step`'s. Override it to derive others."""
        return means

    @property
    def solver(self) -> Solver:
        """The solver of the task's transformers. Setting it changes them all."""
        parts = solving_parts(self)
        return (parts[0].solver if parts else Solver()).replace(**self._solver_changes)

    @solver.setter
    def solver(self, solver: Solver) -> None:
        parts = solving_parts(self)
        for part in parts:
            part.solver = solver
        self._solver_changes = {} if parts else solver_settings(solver)

    def configure_callbacks(self) -> list[lightning.Callback]:
        if self._solver_changes:  # only now has a subclass built its transformers
            self.solver = self.solver
        for transformer in ode_transformers(self) if self.compiles else ():
            transformer.compile()
        callbacks: list[lightning.Callback] = [StrategyCheck(), FinalValidation()]
        if self.elastic_steps is not None:
            callbacks.append(ElasticSteps(*self.elastic_steps))
        return [*callbacks, GradientWatch()] if self.watch else callbacks

    def configure_optimizers(self) -> Any:
        params = [p for p in self.parameters() if p.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in params if p.ndim >= 2]},
            {"params": [p for p in params if p.ndim < 2], "weight_decay": 0.0},
        ]
        # Lightning cannot clip for a fused optimiser, which would undo loss scaling by itself.
        fused = not self.trainer.gradient_clip_val and self.trainer.precision != "16-mixed"
        optimizer = torch.optim.AdamW(
            groups, self.lr, (0.9, 0.99), weight_decay=self.weight_decay, fused=fused
        )
        total = self.trainer.estimated_stepping_batches
        if not 0 <= total < math.inf:  # no end is known, so the rate stays at its peak
            total, warmup = math.inf, self.warmup if self.warmup >= 1 else 2000 * self.warmup
        else:
            warmup = min(self.warmup, total) if self.warmup >= 1 else self.warmup * total
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, partial(_rate, warmup, total))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def configure_gradient_clipping(
        self,
        optimizer: Any,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: Any = None,
    ) -> None:
        if gradient_clip_val is not None:
            self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)
        elif self.clip:
            torch.nn.utils.clip_grad_norm_(self.parameters(), self.clip)

    def figures(self, batch: Any) -> Figures:
        """Those of `step`, with the evaluations; in training also what the penalty adds."""
        with recording(kinetic=self.training and self.kinetic > 0) as record:
            result = self.step(batch)
        figures: Figures = dict(result) if isinstance(result, Mapping) else {"loss": result}
        if not isinstance(figures.get("loss"), Tensor):
            raise UsageError(
                f"{type(self).__name__}.step must return a loss tensor, or a dict with 'loss'."
            )
        if record.kinetic and not record.energies:
            raise UsageError(
                "The kinetic penalty saw no solve in step(). If the model is inside "
                "torch.compile, give the task compile=True instead."
            )
        if record.kinetic:
            figures["kinetic"] = sum(record.energies)
        if "count" not in figures:
            tensors = [t for t in tree_leaves(batch) if isinstance(t, Tensor) and t.ndim]
            figures["count"] = len(tensors[0]) if tensors else 1
        return figures | {"nfe": float(record.nfe)}

    def objective(self, figures: Figures) -> Tensor:
        """What training minimises."""
        return figures["loss"] + self.kinetic * figures.get("kinetic", 0)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        figures = self.figures(batch)
        for name, value in figures.items():
            if name != "count":
                self.log(f"train/{name}", value, prog_bar=True, batch_size=1)
        return self.objective(figures)

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        add_figures(self._totals, self.figures(batch))

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def on_validation_start(self) -> None:
        self._totals.clear()  # of an evaluation that failed

    def on_test_start(self) -> None:
        self._totals.clear()

    def on_validation_epoch_end(self) -> None:
        self._report("val")

    def on_test_epoch_end(self) -> None:
        self._report("test")

    def _report(self, part: str) -> None:
        totals, self._totals = self._totals, Counter()
        if self.trainer.world_size > 1:
            gathered: Any = self.all_gather(dict(totals))
            totals = Counter({name: values.sum().item() for name, values in gathered.items()})
        for name, value in self._summary(part, totals).items() if totals else ():
            shown = name in ("loss", self.metric)
            self.log(f"{part}/{name}", value, prog_bar=shown, sync_dist=True, reduce_fx="max")

    def _summary(self, part: str, totals: Counter[str]) -> dict[str, float]:
        return self.summarise(means_of(totals))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """A dataclass would make the checkpoint unloadable under `weights_only`."""
        stored = checkpoint.get("hyper_parameters", {})
        stored |= {k: asdict(value) for k, value in stored.items() if isinstance(value, Solver)}


def solver_settings(solver: Any) -> dict[str, Any]:
    if isinstance(solver, Solver):
        return asdict(solver)
    if solver is not None and not isinstance(solver, Mapping):
        raise UsageError(
            f"solver must be a Solver or a dict of its settings, not {solver!r}. "
            "On the command line, give them one by one: --model.solver.method rk4"
        )
    return dict(solver or {})


def add_figures(totals: Counter[str], figures: Figures) -> None:
    count = float(figures["count"])
    totals.update({k: count if k == "count" else float(v) * count for k, v in figures.items()})


def means_of(totals: Counter[str]) -> dict[str, float]:
    return {name: total / totals["count"] for name, total in totals.items() if name != "count"}


def _rate(warmup: float, total: float, update: int) -> float:
    if update + 1 < warmup:
        return (update + 1) / warmup
    progress = min(1.0, max(0.0, update - warmup) / max(1.0, total - warmup))
    return 0.01 + 0.99 * (1 + math.cos(math.pi * progress)) / 2
