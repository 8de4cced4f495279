"""The Lightning base of every task: optimiser, schedule, logging and solver handling."""

import inspect
import io
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from numbers import Real
from typing import Any, ClassVar, Self

import lightning
import torch
from lightning.fabric.utilities.cloud_io import _load as pl_load
from torch import Tensor, nn
from torchmetrics import Metric

from odeformer import checks, migrations
from odeformer.errors import UsageError
from odeformer.export.signature import OnExample
from odeformer.integrate.recording import Recording, recording
from odeformer.integrate.solver import Solver
from odeformer.training.averaging import WeightAverage
from odeformer.training.callbacks import GraphSteps, Preparation, RunLength
from odeformer.training.elastic import ElasticSteps, step_range
from odeformer.training.evaluation import Evaluation
from odeformer.training.optimizing import OPTIMIZERS, SCHEDULES, rate
from odeformer.training.resume_state import LoaderStates
from odeformer.training.sharding import check_shardable, check_strategy
from odeformer.training.trials import Trials
from odeformer.training.watch import GradientWatch
from odeformer.training.weighing import Weighing
from odeformer.transformer.scope import tensors_in
from odeformer.transformer.solvers import ode_transformers, set_solvers, solvers_of

Metrics = dict[str, Any]

_COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_ELASTIC_KINETIC = 0.1
_FOR_METRICS = ("preds", "target")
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
        metric: The name of the metric that picks the best model.
        higher_is_better: Which way that metric improves.
        budget: How long `odeformer fit` trains if it is given no limit.
        details: What the latest evaluation gave besides numbers, such as a confusion matrix.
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
        self._evaluations: dict[int, Evaluation] = {}  # by loader
        self._record: Recording | None = None  # of the solves whose backward pass comes next
        self.details: dict[str, Any] = {}

    def step(self, batch: Any) -> Tensor | Metrics:
        """The loss on a batch, or a dict of `loss` and other means to log.

        Its `count` is the number of tokens or examples that these are means over, by default the
        batch's length. It weighs the batch among others, in an update and in an evaluation.
        Its `preds` and `target` are no means: they go to those of `configure_metrics`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define step(self, batch).")

    def configure_metrics(self) -> dict[str, Metric]:
        """New metrics of torchmetrics, by name, for what is no mean over batches, such as AUROC."""
        return {}

    def metric_inputs(self, batch: Any, result: Metrics) -> tuple[Any, ...] | None:
        """What those metrics are updated with, given the `result` of `step` in an evaluation."""
        if not set(_FOR_METRICS) <= result.keys():
            raise UsageError(
                f"{type(self).__name__} has configure_metrics, so its step must return a dict "
                "with 'preds' and 'target' beside 'loss'."
            )
        return result["preds"].detach(), result["target"]

    def summarise(self, means: dict[str, Any]) -> dict[str, Any]:
        """An evaluation's results, from its means and metrics. Override it to derive others."""
        return means

    def compare(self, metrics: Metrics) -> None:
        """Print how an evaluation compares with a baseline. `fit`, `validate` and `test` ask."""

    def show(self, display: Any) -> None:
        """Show the `details`, by `display.table(names, rows)` and `display.plot(figure, name)`."""

    def inputs_of(self, batch: Any) -> tuple[Any, ...]:
        """The arguments of `forward`: by default as many of the batch's first parts as it needs."""
        if type(self).forward is Task.forward:
            raise UsageError(f"To predict or be exported, {type(self).__name__} needs a forward.")
        parameters = inspect.signature(self.forward).parameters.values()
        needed = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
        return tuple(parts_of(batch)[: max(1, len(needed))])

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        return self(*self.inputs_of(batch))

    def exportable(self, batch: Any) -> nn.Module:
        """What `odeformer export` writes, given a validation batch: by default `forward`."""
        inputs, names = self.inputs_of(batch), list(inspect.signature(self.forward).parameters)
        if len(names) < len(inputs):
            names = [f"inputs_{n}" for n in range(len(inputs))]
        return OnExample(self, dict(zip(names, inputs, strict=False)))

    def inference_settings(self) -> dict[str, Any]:
        """Those of `rounds`, `settle` and `confidence` that it takes in use, with their values."""
        return {}

    def set_inference(self, **settings: Any) -> None:
        """Change some of `inference_settings`."""

    def stored_inference(self, **settings: Any) -> dict[str, Any]:
        """Some of `inference_settings`, as the stored model's settings, for `sweep --store`."""
        return {"test_rounds" if name == "rounds" else name: v for name, v in settings.items()}

    def extra_state(self) -> dict[str, Any]:
        """Plain values that it has learned besides its weights. Checkpoints and runs keep them."""
        return {}

    def load_extra_state(self, state: dict[str, Any]) -> None:
        """What `extra_state` gave."""

    @classmethod
    def trials(cls, data: Any, settings: dict[str, Any], checked: bool) -> Trials | None:
        """What `fit` is to try before it trains with those settings, and with a checker or none."""
        return None

    @property
    def solver(self) -> Solver:
        """The solver of the task's first transformer. Setting it changes them all."""
        return next(iter(self.solvers.values()), None) or Solver(**self._solver_changes)

    @solver.setter
    def solver(self, solver: Solver) -> None:
        self.solvers = dict.fromkeys(solvers_of(self), solver)
        self._solver_changes = {} if self.solvers else solver_settings(solver)

    @property
    def solvers(self) -> dict[str, Solver]:
        """That of each transformer, by its name among the task's modules."""
        return {name: own.replace(**self._solver_changes) for name, own in solvers_of(self).items()}

    @solvers.setter
    def solvers(self, solvers: Mapping[str, Solver]) -> None:
        set_solvers(self, self.solvers | dict(solvers))
        self._solver_changes = {}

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
            set_solvers(self, self.solvers)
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

    def build_optimizer(self) -> torch.optim.Optimizer:
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        if not weights:
            raise UsageError(f"{type(self).__name__} has no weight that requires a gradient.")
        return OPTIMIZERS[self._optimizer_name](self, weights)

    def configure_optimizers(self) -> Any:
        optimizer = self.build_optimizer()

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
        self._record = record if self.training else None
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
        for name, value in _means(metrics).items():
            if name != "count":
                self.log(f"train/{name}", value, prog_bar=True, batch_size=1)
        starts_update = batch_idx % self.trainer.accumulate_grad_batches == 0
        self._weighing.note(float(metrics["count"]), starts_update)
        return self.objective(metrics)

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if self.automatic_optimization:
            loss = loss * self._weighing.factor(self)
        super().backward(loss, *args, **kwargs)
        if self._record is not None and self._record.nfe_backward:
            self.log("train/nfe_backward", float(self._record.nfe_backward), batch_size=1)
        self._record = None

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        if dataloader_idx not in self._evaluations:
            metrics = {name: m.to(self.device) for name, m in self.configure_metrics().items()}
            self._evaluations[dataloader_idx] = Evaluation(metrics)
        evaluation, result = self._evaluations[dataloader_idx], self.step_metrics(batch)
        evaluation.add_means(_means(result))
        if evaluation.metrics and (inputs := self.metric_inputs(batch, result)) is not None:
            for metric in evaluation.metrics.values():
                metric.update(*inputs)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        number = (dataloader_idx,) if dataloader_idx else ()  # a subclass need not take it
        self.validation_step(batch, batch_idx, *number)

    def on_validation_start(self) -> None:
        self._evaluations.clear()  # of one that failed

    def on_test_start(self) -> None:
        self._evaluations.clear()

    def on_validation_epoch_end(self) -> None:
        self._report("val")

    def on_test_epoch_end(self) -> None:
        self._report("test")

    def _report(self, part: str) -> None:
        """The first loader's metrics have the plain names, so they pick the best model."""
        evaluations, self._evaluations = self._evaluations, {}
        for index, evaluation in sorted(evaluations.items()):
            results = self.summarise(evaluation.results(self))
            numbers: Metrics = {k: v for k, v in results.items() if isinstance(v, Real | Tensor)}
            if not index:
                self.details = {k: v for k, v in results.items() if k not in numbers}
            for name, value in numbers.items():
                logged = f"{part}/{name}" + (f"/dataloader_idx_{index}" if index else "")
                shown = name in ("loss", self.metric) and not index
                self.log(
                    logged, value, shown, sync_dist=True, reduce_fx="max", add_dataloader_idx=False
                )

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **settings: Any) -> Self:
        """As Lightning's, with each transformer's solver, and for any earlier format too."""
        stored = pl_load(
            checkpoint_path, settings.get("map_location"), settings.get("weights_only")
        )
        torch.save(migrations.checkpoint(stored), migrated := io.BytesIO())
        migrated.seek(0)
        task = super().load_from_checkpoint(migrated, *args, **settings)
        if "solver" not in settings:
            task.solvers = {name: Solver(**own) for name, own in stored.get("solvers", {}).items()}
        return task

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        migrations.checkpoint(checkpoint)
        if checkpoint.get("extra_state"):
            self.load_extra_state(checkpoint["extra_state"])
        for state in checkpoint.get("optimizer_states", ()):
            last = state["param_groups"][-1]
            self._muon_resumes_empty = last.get("muon", False) and not last["params"]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint |= migrations.stamp({"solvers": {k: asdict(v) for k, v in self.solvers.items()}})
        checkpoint["extra_state"] = self.extra_state()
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


def parts_of(batch: Any) -> list[Any]:
    if isinstance(batch, Mapping):
        return list(batch.values())
    return list(batch) if isinstance(batch, list | tuple) else [batch]


def _means(result: Metrics) -> Metrics:
    return {name: value for name, value in result.items() if name not in _FOR_METRICS}
