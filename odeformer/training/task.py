"""The Lightning base of every task: optimiser, schedule, logging and solver handling."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any, ClassVar

import lightning
import torch
from torch import Tensor

from odeformer import checks, migrations
from odeformer.errors import UsageError
from odeformer.integrate.recording import recording
from odeformer.integrate.solver import Solver
from odeformer.training.averaging import WeightAverage
from odeformer.training.callbacks import GraphSteps, Preparation, RunLength
from odeformer.training.elastic import ElasticSteps, step_range
from odeformer.training.optimizing import OPTIMIZERS, SCHEDULES, rate
from odeformer.training.resume_state import LoaderStates
from odeformer.training.sharding import check_shardable, check_strategy
from odeformer.training.watch import GradientWatch
from odeformer.training.weighing import Weighing
from odeformer.transformer.scope import tensors_in
from odeformer.transformer.solvers import ode_transformers, solving_parts

Metrics = dict[str, Any]

_COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_ELASTIC_KINETIC = 0.1
_OPTIONAL_CALLBACKS = (ElasticSteps, GradientWatch, GraphSteps, WeightAverage)


class Task(lightning.LightningModule):
    """Trains whatever `ODETransformer`s a subclass holds. The subclass defines `step`.

    Args:
        lr: The peak learning rate.
        optimizer: adamw, or muon for the matrices of the transformers or loops with AdamW for the
            rest.
        schedule: How the rate falls to a hundredth: cosine, or linear (flat for the first half).
            Or constant.
        ema: The decay of a weight average, such as 0.999, which is then validated and stored.
        weight_decay: The weight decay, of all but vectors and scalars. So biases, gains and a
            norm's own weights get none, and its coefficients of time do.
        warmup: The updates over which the rate rises; if below 1, their share of all updates.
        clip: The largest norm of the gradient, or 0 for no clipping. A trainer's
            `gradient_clip_val` takes its place.
        solver: A `Solver`, or settings that change the transformers' own, as
            --model.solver.method, .steps, .rtol, .atol, .gradient and so on.
        elastic_steps: [fewest, most]: each update draws its number of steps from this range.
        kinetic: The weight of a penalty on the solves' kinetic energy: by default 0.1 with
            `elastic_steps`, and otherwise 0.
        watch: Whether to measure the gradient's error now and then, under `backsolve`.
        compile: true to compile the transformers' fields, or a mode of `torch.compile`, such as
            reduce-overhead. On a CPU that needs a C++ compiler.

    Attributes:
        metric: The metric of `step` that picks the best model.
        higher_is_better: Which way that metric improves.
        budget: How long `odeformer fit` trains if it is given no limit.
    """

    metric: str = "loss"
    higher_is_better: bool = False
    budget: ClassVar[Mapping[str, int]] = {"max_epochs": 20}
    _muon_resumes_empty = False

    def __init__(
        self,
        *,
        lr: float = 1e-3,
        optimizer: str = "adamw",
        schedule: str = "cosine",
        ema: float | None = None,
        weight_decay: float = 0.05,
        warmup: float = 0.05,
        clip: float = 1.0,
        solver: dict[str, Any] | Any = None,
        elastic_steps: Sequence[int] | None = None,
        kinetic: float | None = None,
        watch: bool = True,
        compile: bool | str = False,
    ) -> None:
        super().__init__()
        checks.positive("lr", lr)
        checks.one_of("optimizer", optimizer, OPTIMIZERS)
        checks.one_of("schedule", schedule, SCHEDULES)
        if ema is not None:
            checks.fraction("ema", ema)
        checks.non_negative("weight_decay", weight_decay)
        checks.non_negative("warmup", warmup)
        checks.non_negative("clip", clip)
        if kinetic is None:
            kinetic = 0.0 if elastic_steps is None else _ELASTIC_KINETIC
        checks.non_negative("kinetic", kinetic)
        if not isinstance(compile, bool):
            checks.one_of("compile", compile, _COMPILE_MODES)
        self.lr, self.weight_decay, self.warmup, self.clip = lr, weight_decay, warmup, clip
        self.elastic_steps = None if elastic_steps is None else step_range(elastic_steps)
        self.kinetic, self.watch = kinetic, watch
        self._compile_mode = "default" if compile is True else compile
        self._solver_changes = solver_settings(solver)
        self._optimizer_name, self._schedule_name, self._ema = optimizer, schedule, ema
        self._weighing, self._length = Weighing(), RunLength()
        self._loaders: defaultdict[int, Counter[str]] = defaultdict(Counter)
        self._loader, self._testing = 0, False

    def step(self, batch: Any) -> Tensor | Metrics:
        """The loss on a batch, or a dict of `loss` and other means to log.

        Its `count` is the number of tokens or examples that these are means over, by default the
        batch's length. It weighs the batch among others, in an update and in an evaluation.
        """
        raise NotImplementedError(f"{type(self).__name__} must define step(self, batch).")

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        """An evaluation's metrics, from the means of `step`'s. Override it to derive others."""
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
        trainer: Any = self._trainer
        if trainer is not None:  # Lightning would keep those of a task that it ran before
            trainer.callbacks = [
                each for each in trainer.callbacks if not isinstance(each, _OPTIONAL_CALLBACKS)
            ]
        self._length = RunLength()
        callbacks: list[lightning.Callback] = [Preparation(), self._length, LoaderStates()]
        if self._compile_mode:
            callbacks.append(GraphSteps())
        if self.elastic_steps is not None:
            callbacks.append(ElasticSteps(*self.elastic_steps))
        if self._ema:
            callbacks.append(WeightAverage(self._ema))
        if self.watch:
            callbacks.append(GradientWatch())
        return callbacks

    def _prepare(self, fitting: bool, undo: ExitStack) -> None:
        """Apply the settings to the modules, which a subclass has built by now."""
        if self._solver_changes:
            self.solver = self.solver.replace(**self._solver_changes)
        check_strategy(self.trainer.strategy)
        if fitting:
            check_shardable(self, self.trainer)
        if fitting and not self.training:  # as the task of a loaded model is
            self.train()
            undo.callback(self.eval)
        if self._compile_mode:
            self._compile_fields(undo)

    def _compile_fields(self, undo: ExitStack) -> None:
        if not ode_transformers(self):
            raise UsageError(
                f"compile is for the fields of ODETransformers, and {type(self).__name__} holds "
                "none. Leave it out, and give your own modules to torch.compile."
            )
        for transformer in ode_transformers(self):
            undo.callback(setattr, transformer, "compiler", transformer.compiler)
            transformer.compile(mode=self._compile_mode)

    def configure_optimizers(self) -> Any:
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        if not weights:
            raise UsageError(f"{type(self).__name__} has no weight that requires a gradient.")
        optimizer = OPTIMIZERS[self._optimizer_name](self, weights)

        def share_of_peak(update: int) -> float:
            total = self._length.updates(self.trainer)
            return rate(self._schedule_name, self.warmup, total, update)

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, share_of_peak)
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
            weights = [weight for weight in self.parameters() if weight.requires_grad]
            torch.nn.utils.clip_grad_norm_(weights, self.clip)

    def step_metrics(self, batch: Any) -> Metrics:
        """Those of `step`, with the evaluations; in training also what the penalty adds."""
        with recording(kinetic=self.training and self.kinetic > 0) as record:
            result = self.step(batch)
        metrics: Metrics = dict(result) if isinstance(result, Mapping) else {"loss": result}
        if not isinstance(metrics.get("loss"), Tensor):
            raise UsageError(
                f"{type(self).__name__}.step must return a loss tensor, or a dict with 'loss'."
            )
        if record.kinetic and not record.energies:
            raise UsageError(
                "The kinetic penalty saw no solve in step(). If the model is inside "
                "torch.compile, give the task compile=True instead."
            )
        if record.kinetic:
            metrics["kinetic"] = sum(record.energies)
        if "count" not in metrics:
            metrics["count"] = next((len(t) for t in tensors_in(batch) if t.ndim), 1)
        return {"nfe": float(record.nfe)} | metrics

    def objective(self, metrics: Metrics) -> Tensor:
        """What training minimises."""
        return metrics["loss"] + self.kinetic * metrics.get("kinetic", 0)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        metrics = self.step_metrics(batch)
        for name, value in metrics.items():
            if name != "count":
                self.log(f"train/{name}", value, prog_bar=True, batch_size=1)
        starts_update = batch_idx % self.trainer.accumulate_grad_batches == 0
        self._weighing.note(float(metrics["count"]), starts_update)
        return self.objective(metrics)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if self.automatic_optimization:
            loss = loss * self._weighing.factor(self)
        super().backward(loss, *args, **kwargs)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._loader = dataloader_idx
        self._add_batch(batch, self._testing)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        number = (dataloader_idx,) if dataloader_idx else ()  # a subclass need not take it
        self._testing = True
        try:
            self.validation_step(batch, batch_idx, *number)
        finally:
            self._testing = False

    def _add_batch(self, batch: Any, testing: bool) -> None:
        add_metrics(self._totals, self.step_metrics(batch))

    @property
    def _totals(self) -> Counter[str]:
        """The sums so far, for the loader that is being evaluated."""
        return self._loaders[self._loader]

    def on_validation_start(self) -> None:
        self._loaders.clear()  # of an evaluation that failed

    def on_test_start(self) -> None:
        self._loaders.clear()

    def on_validation_epoch_end(self) -> None:
        self._report("val")

    def on_test_epoch_end(self) -> None:
        self._report("test")

    def _report(self, part: str) -> None:
        """The first loader's metrics have the plain names, so they pick the best model."""
        loaders, self._loaders, self._loader = self._loaders, defaultdict(Counter), 0
        for index, totals in sorted(loaders.items()):
            if self.trainer.world_size > 1:
                gathered: Any = self.all_gather(dict(totals))
                sums = {name: values.sum(0) for name, values in gathered.items()}
                totals = Counter({name: s if s.ndim else s.item() for name, s in sums.items()})
            for name, value in self._summary(part, totals).items():
                logged = f"{part}/{name}" + (f"/dataloader_idx_{index}" if index else "")
                shown = name in ("loss", self.metric) and not index
                self.log(
                    logged, value, shown, sync_dist=True, reduce_fx="max", add_dataloader_idx=False
                )

    def _summary(self, part: str, totals: Counter[str]) -> dict[str, float]:
        return self.summarise(means_of(totals))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        migrations.checkpoint(checkpoint)
        for state in checkpoint.get("optimizer_states", ()):
            last = state["param_groups"][-1]
            self._muon_resumes_empty = last.get("muon", False) and not last["params"]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint |= migrations.stamp({})
        # A dataclass would make the checkpoint unloadable under `weights_only`.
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


def add_metrics(totals: Counter[str], metrics: Metrics) -> None:
    count = float(metrics["count"])
    totals.update({k: count if k == "count" else float(v) * count for k, v in metrics.items()})


def means_of(totals: Counter[str]) -> dict[str, float]:
    return {name: total / totals["count"] for name, total in totals.items() if name != "count"}
