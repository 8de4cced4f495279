"""Mapping a sequence, a grid or a graph of symbols to another, round by round."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from inspect import Parameter
from itertools import count
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor
from torchmetrics import CatMetric, Metric

from odeformer import internals
from odeformer.errors import UsageError
from odeformer.settings import keywords_of, values_of
from odeformer.tasks.common.checker import Check
from odeformer.tasks.common.task import ModelTask, task_keywords
from odeformer.tasks.problems.answers import Reader
from odeformer.tasks.problems.batches import Batch, checked_batch, listed, trimmed
from odeformer.tasks.problems.calibration import Calibration, Outcomes
from odeformer.tasks.problems.choices import following, open_choices
from odeformer.tasks.problems.data.base import ProblemData
from odeformer.tasks.problems.model import Reasoner
from odeformer.tasks.problems.notation.layouts import PADDING
from odeformer.tasks.problems.shapes import like_shaped, shapes_in
from odeformer.tasks.problems.trials import LayoutTrials
from odeformer.tasks.problems.ways import WAY_DEFAULTS, WAYS, way_of
from odeformer.training.pool import joined, resized
from odeformer.training.round_task import RoundTask, weighted
from odeformer.training.task import Metrics, parts_of
from odeformer.training.trials import AUTO, Trials

Auto = Literal["auto"]

_AUTO = {  # the keywords that are `auto` by default, with their types
    **dict.fromkeys(("layout", "reach", "answers", "block", "activation"), str),
    **dict.fromkeys(("dim", "depth"), int | Auto),
    "backwards": bool | Auto,
    "rotary": float | Auto | None,
    "convolution": int | list[int] | Auto | None,
    "lr": float | Auto,
}
_AUTO_KEYWORDS = [
    Parameter(name, Parameter.KEYWORD_ONLY, default=AUTO, annotation=kind)
    for name, kind in _AUTO.items()
]
_LOSS_ROUNDS = 8  # of training, whose loss stands in where no target can test an answer


class Reasoning(RoundTask, ModelTask):
    """Learns answers cell by cell. A batch is (inputs, targets): ids of one shape, -1 for padding.

    For graphs the edges come third. `check=function(problem, output)` verifies the answers of
    validation and tests in the targets' place.
    """

    model_class = Reasoner
    metric = "accuracy"
    higher_is_better = True
    forward, exportable = ModelTask.forward, ModelTask.exportable  # the model's call is a round
    defaults: ClassVar[Mapping[str, Any]] = {
        "heads": 4,
        "mlp_ratio": 2.0,
        "time_conditioning": False,
        "zero_init": True,
        "optimizer": "muon",
        "schedule": "linear",
        "weight_decay": 0.1,
    }

    @task_keywords(model_class, defaults)
    @keywords_of(*WAYS.values(), more=_AUTO_KEYWORDS)
    def __init__(
        self,
        vocab_size: int | None = None,
        num_classes: int | None = None,
        *,
        rounds: int = 16,
        **settings: Any,
    ) -> None:
        """`auto` is what the data's shape suggests; `odeformer fit` tries the other choices too.

        Args:
            rounds: The most rounds that an example gets in training.
        """
        check, choices = settings.pop("check", None), settings.pop("choices", None)
        settings |= {"vocab_size": vocab_size, "num_classes": num_classes}
        settings = {**self.defaults, **dict.fromkeys(_AUTO, AUTO), **settings}
        settings["zero_init"] &= not callable(settings["block"])
        settings |= open_choices(choices, settings, check is not None)[0]
        settings |= {name: v for name, v in following(settings).items() if settings[name] == AUTO}
        if settings["reach"] == "near" and settings.get("edge_kinds") is None:
            settings["edge_kinds"] = 4 if settings.get("grid") else 2
        ModelTask.__init__(self, **settings)
        self.rounds, self.check, self._limit_grows = rounds, check, self.test_rounds is None
        self.hparams.update(rounds=rounds)

    @classmethod
    def training_defaults(cls, model: Any, freezes: bool = False) -> dict[str, Any]:
        return super().training_defaults(model, freezes) | {"lr": following(model.settings)["lr"]}

    @classmethod
    def from_model(
        cls, model: Any, rounds: int = 16, *, check: Check | None = None, **settings: Any
    ) -> Self:
        """Settings of the way of answering, such as `jitter`, change the model's own."""
        of_way = {name: settings.pop(name) for name in WAY_DEFAULTS if name in settings}
        model.way = way_of(model.config.answers, values_of(model.way) | of_way)
        task = super().from_model(model, **settings)
        task.rounds, task.check, task._limit_grows = rounds, check, task.test_rounds is None
        return task

    @classmethod
    def trials(cls, data: Any, settings: dict[str, Any], checked: bool) -> Trials | None:
        if not isinstance(data, ProblemData) or "layout" not in settings:
            return None
        free_size = settings.get("grid") is True or bool(settings.get("graph"))
        candidates = open_choices(data.choices(), settings, checked)
        return LayoutTrials(candidates, data=data, free_size=free_size)

    @property
    def check(self) -> Check | None:
        return self._check

    @check.setter
    def check(self, check: Check | None) -> None:
        """Without one, nothing can say which of many answers are right, so the loss must pick."""
        if check is not None and not callable(check):
            raise UsageError(f"check must be a function(problem, output), not {check!r}.")
        self._check = check
        if not self.model.way.one_answer:
            self.metric, self.higher_is_better = ("accuracy", True) if check else ("loss", False)

    @property  # type: ignore[override]
    def test_rounds(self) -> int | None:
        return self.model.config.test_rounds

    @test_rounds.setter
    def test_rounds(self, rounds: int | None) -> None:
        self.set_inference(rounds=rounds)

    def inference_settings(self) -> dict[str, Any]:
        """The rounds are those of an input that is no larger than in training."""
        rounds = self.model.most_rounds(torch.tensor(1), None, self.check is not None)
        return {"rounds": int(rounds), "confidence": self.model.config.confidence}

    def set_inference(self, **settings: Any) -> None:
        self.model.config = replace(self.model.config, **super().stored_inference(**settings))

    def stored_inference(self, **settings: Any) -> dict[str, Any]:
        """A limit that grows with the input still does."""
        if self._limit_grows and "rounds" in settings:
            settings["base_rounds"] = settings.pop("rounds")
        return super().stored_inference(**settings)

    def setup(self, stage: str) -> None:
        data, config = self.trainer.datamodule, self.model.config  # type: ignore[attr-defined]
        if isinstance(data, ProblemData):
            data.is_checked = self.check is not None
            if self.model.notation is None:
                data.use_layout(config.layout, config.backwards)
            elif data.notation != self.model.notation:
                data.follow(self.model.spec)
        super().setup(stage)

    def on_fit_start(self) -> None:
        if self.teacher is not None:
            raise UsageError("Reasoning learns from its targets alone. Leave --teacher out.")
        super().on_fit_start()

    def think(self, inputs: Any, rounds: int | None = None) -> tuple[Any, Tensor, Tensor]:
        """`inputs` are ids, or (ids, edges) for graphs. A whole batch will do too."""
        ids, *others = (part for part in parts_of(inputs) if isinstance(part, Tensor))
        edges = others[-1] if self.model.config.graph and others else None
        logits, counts, confidence = self.model.think(ids, rounds, edges=edges)
        return logits, counts, confidence >= self.model.bar()

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        """What `think` gives, or a list of that for a list of batches."""
        results = list(map(self.think, batches := listed(batch)))
        return results if batches is batch else results[0]

    def split(self, batch: Any) -> list[Any]:
        parts = [trimmed(one, self.model, split=True) for one in listed(batch)]
        return [one.plain() for own in parts for one in own]

    def join(self, old: Any, new: Any) -> Any:
        batches = [trimmed(one, self.model, split=False)[0] for one in (old, new)]
        shapes = [shapes_in(self.model.real_cells(one.ids), one.edges) for one in batches]
        if len(like_shaped(shapes[0] + shapes[1])) > 1:
            return None
        return joined(batches[0].plain(), batches[1].plain(), PADDING)

    def round(self, batch: Any, state: Any) -> Metrics:
        ((ids, targets, edges, _),) = trimmed(batch, self.model, split=False)
        problems = self.model.embed(ids, edges)
        shape = problems.shape

        def flat(part: Tensor) -> Tensor:
            return resized(part, [len(ids), *shape], 0).flatten(1, len(shape))

        state = internals.map_tensors(flat, state)
        metrics = self.model.way.training_round(self.model, problems, targets.flatten(1), state)
        state = internals.map_tensors(lambda part: part.unflatten(1, shape), metrics["state"])
        return metrics | {"state": state}

    def objective(self, metrics: Metrics) -> Tensor:
        return super().objective(metrics) + metrics.get("penalty", 0)

    def step(self, batch: Any) -> Metrics:
        if self.training:
            return super().step(batch)
        results = [self._evaluated(checked_batch(one, self.model)) for one in self.split(batch)]
        outcomes = torch.cat([metrics.pop("preds") for metrics in results])
        return weighted(results) | {"preds": outcomes}

    def _evaluated(self, batch: Batch) -> Metrics:
        model, (ids, targets, edges, written) = self.model, batch
        if self.check is not None and written is None:
            raise UsageError("A check needs the problems' texts, as Puzzles and Graphs give them.")
        reader = written and Reader(model.notation, written.texts, self.check)
        passes = reader.passes if reader and self.check else None
        logits, rounds, confidence = model.think(ids, edges=edges, passes=passes)
        real, answers = model.real_cells(ids).flatten(1), model.answer_cells(logits, ids)
        metrics, right = model.layout.scores(logits.flatten(1, -2), targets.flatten(1), real)
        if passes:
            right = confidence == 1
        elif reader and written:
            right |= right.new_tensor(list(map(reader.is_among, count(), answers, written.targets)))
        metrics["accuracy"], metrics["rounds"] = right.float().mean(), rounds.float().mean()
        # An input that has halted takes no part in the batch's further evaluations.
        metrics["nfe"] = model.stats.nfe * float(metrics["rounds"] / rounds.max())
        suspicion = torch.zeros_like(confidence)
        if model.verifier is not None:
            suspicion = model.verifier(model.embed(ids, edges), answers.flatten(1))
        outcomes = Outcomes(confidence, right, real.sum(1), suspicion)
        if not model.way.one_answer:
            metrics["loss"] = self._training_loss(batch.plain())
        return metrics | {
            "count": len(ids),
            "preds": torch.stack([one.float() for one in outcomes], 1),
        }

    def _training_loss(self, batch: Any) -> Tensor:
        """With the same draws at every evaluation."""
        state, losses, device = None, [], self.model.head.weight.device
        with torch.random.fork_rng([device] * (device.type != "cpu"), device_type=device.type):
            torch.manual_seed(0)
            for _ in range(_LOSS_ROUNDS):
                metrics = self.round(batch, state)
                state = metrics["state"]
                losses.append(metrics["loss"])
        return torch.stack(losses).mean()

    def configure_metrics(self) -> dict[str, Metric]:
        return {"outcomes": CatMetric(nan_strategy=0.0)}

    def metric_inputs(self, batch: Any, result: Metrics) -> tuple[Any, ...]:
        return (result["preds"],)

    @property
    def _calibrates(self) -> bool:
        """A validation in `fit` does, if the confidence decides and the targets can test it."""
        fitting = self.trainer.state.fn == "fit"
        return fitting and self.model.way.one_answer and self.check is None

    def on_validation_start(self) -> None:
        super().on_validation_start()
        if self._calibrates:
            self.model.calibration = Calibration(trained_cells=self.model.calibration.trained_cells)

    def summarise(self, means: dict[str, Any]) -> dict[str, Any]:
        model = self.model
        outcomes = Outcomes(*torch.tensor(means.pop("outcomes")).view(-1, 4).T)
        confidence, bar = outcomes.confidence, model.bar(checked=self.check is not None)
        if self._calibrates:
            model.calibration, confidence = model.calibration.fitted(
                outcomes, bar, model.way.guesses
            )
        halted = (confidence >= bar) & (model.config.confidence < 1)
        means["halted"] = halted.float().mean()
        if model.way.one_answer or self.check:
            means["halted_wrong"] = (halted & (outcomes.right == 0)).float().mean()
        return means

    def on_train_start(self) -> None:
        if not (self._calibrates and self.trainer.enable_validation):  # an earlier test goes stale
            self.model.calibration = replace(self.model.calibration, tested_cells=0)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        real = [self.model.real_cells(one[0]).flatten(1) for one in listed(batch)]
        cells = max(int(own.sum(1).max()) for own in real)
        if cells > (self.model.calibration.trained_cells or 0):
            self.model.calibration = replace(self.model.calibration, trained_cells=cells)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["calibration"] = asdict(self.model.calibration)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.model.calibration = Calibration(**checkpoint.get("calibration", {}))
