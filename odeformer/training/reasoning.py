"""Mapping a sequence or grid of symbols to another, round by round."""

from dataclasses import replace
from typing import Any, Literal, Self

import torch
from torch import Tensor

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.inputs.notation import PADDING, UNWRITABLE
from odeformer.models.base import Model
from odeformer.models.reasoner import Reasoner
from odeformer.training.model_task import ModelTask, at_least_float32, task_keywords
from odeformer.training.pool import resized
from odeformer.training.round_task import RoundTask
from odeformer.training.task import Figures

_HALTING = 0.03  # the weight of the loss that teaches the confidence


class Reasoning(RoundTask, ModelTask):
    """Learns answers cell by cell. A batch is (inputs, targets): ids of one shape, -1 for padding.

    An example counts as solved when every cell is right and the model is more sure than not.
    """

    model_class = Reasoner
    metric = "accuracy"
    higher_is_better = True
    _padding = PADDING

    @task_keywords(model_class)
    def __init__(
        self,
        vocab_size: int | None = None,
        num_classes: int | None = None,
        *,
        rounds: int = 16,
        linger: float = 0.5,
        dim: int = 64,
        heads: int = 4,
        depth: int = 4,
        mlp_ratio: float = 2.0,
        rotary: float | Literal["auto"] | None = "auto",
        convolution: int | list[int] | Literal["auto"] | None = "auto",
        lr: float = 5e-3,
        optimizer: str = "muon",
        schedule: str = "linear",
        weight_decay: float = 0.1,
        **settings: Any,
    ) -> None:
        """By default, rotary and convolution are chosen to suit a sequence, a grid or boxes.

        Args:
            rounds: The most rounds that an example gets in training.
            linger: The chance that a solved one stays for another, to learn to hold its answer.
        """
        # Boxes tell the heads where to look, and a user's own block has its own means.
        places = settings.get("box") is None and not callable(settings.get("block"))
        if rotary == "auto":
            rotary = (10.0 if settings.get("grid") else 100.0) if places else None
        if convolution == "auto":
            convolution = 3 if places else None
        settings |= {"vocab_size": vocab_size, "num_classes": num_classes}
        settings |= {"dim": dim, "heads": heads, "depth": depth, "mlp_ratio": mlp_ratio}
        settings |= {"rotary": rotary, "convolution": convolution, "weight_decay": weight_decay}
        ModelTask.__init__(self, lr=lr, optimizer=optimizer, schedule=schedule, **settings)
        checks.fraction("linger", linger)
        self.rounds, self.linger = rounds, linger
        self.hparams.update(rounds=rounds, linger=linger)

    @classmethod
    def from_model(
        cls, model: Model, rounds: int = 16, linger: float = 0.5, **settings: Any
    ) -> Self:
        task = super().from_model(model, **settings)
        task.rounds, task.linger = rounds, linger
        return task

    @property
    def test_rounds(self) -> int:
        return self.model.config.test_rounds

    @test_rounds.setter
    def test_rounds(self, rounds: int) -> None:
        self.model.config = replace(self.model.config, test_rounds=rounds)

    def on_fit_start(self) -> None:
        if self.teacher is not None:
            raise UsageError("Reasoning learns from its targets alone. Leave --teacher out.")
        super().on_fit_start()

    def round(self, batch: Any, state: Any) -> Figures:
        ids, targets = self._checked(batch)
        state = None if state is None else resized(state, ids.shape, 0)
        logits, state, log_sure = self.model.round(ids, state)
        figures, right = _scored(logits, targets)
        log_unsure = torch.log(-torch.expm1(log_sure.clamp(max=-1e-6)))
        figures["halting"] = -torch.where(right, log_sure, log_unsure).mean()
        solved = right & (log_sure.exp() > 0.5)
        if self.linger:
            solved &= torch.rand_like(log_sure) >= self.linger
        return figures | {"state": state, "solved": solved}

    def objective(self, figures: Figures) -> Tensor:
        return super().objective(figures) + _HALTING * figures.get("halting", 0)

    def step(self, batch: Any) -> Figures:
        if self.training:
            return super().step(batch)
        ids, targets = self._checked(batch)
        logits, rounds, confidence = self.model.think(ids)
        figures, right = _scored(logits, targets)
        bar = self.model.config.confidence
        halted = (confidence >= bar) & (bar < 1)
        return figures | {
            "rounds": rounds.float().mean(),
            "halted": halted.float().mean(),
            "halted_wrong": (halted & ~right).float().mean(),
            "_busy": rounds.float().mean() / rounds.max(),
        }

    def figures(self, batch: Any) -> Figures:
        """An input that has halted takes no part in the batch's further evaluations."""
        figures = super().figures(batch)
        figures["nfe"] *= float(figures.pop("_busy", 1))
        return figures

    def _checked(self, batch: Any) -> tuple[Tensor, Tensor]:
        """Without the padding that only examples which have left needed."""
        pair = isinstance(batch, list | tuple) and [isinstance(t, Tensor) for t in batch]
        if pair != [True, True] or batch[0].shape != batch[1].shape or batch[1].is_floating_point():
            raise UsageError(
                "A batch must be (inputs, targets): whole numbers of one shape, with -1 as padding."
            )
        ids, targets = batch
        count = self.model.config.num_classes
        if (highest := int(targets.max())) >= count:
            raise UsageError(f"With num_classes={count}, a target cannot be {highest}.")
        sizes = self._real_sizes(ids)
        ids, targets = resized(ids, sizes, PADDING), resized(targets, sizes, PADDING)
        return ids, targets.long().masked_fill(ids < 0, PADDING)

    def _real_sizes(self, ids: Tensor) -> list[int]:
        """Of the smallest batch that holds every real cell."""
        if not isinstance(self.model.config.grid, bool) or ids.ndim < 2 or not ids.numel():
            return list(ids.shape)
        real = ids >= 0
        ends = [
            (real.movedim(axis, -1) * torch.arange(1, size + 1, device=ids.device)).max()
            for axis, size in enumerate(ids.shape[1:], 1)
        ]
        sizes = [int(end) for end in ends]
        return [len(ids), *sizes] if all(sizes) else list(ids.shape)


def _scored(logits: Tensor, targets: Tensor) -> tuple[Figures, Tensor]:
    """Means in which each example counts the same, and which examples are wholly right."""
    logits, targets = at_least_float32(logits).flatten(1, -2), targets.flatten(1)
    real = (targets >= 0) | (targets == UNWRITABLE)
    cells = real.sum(1).clamp(min=1)
    losses = -logits.log_softmax(-1).gather(2, targets.clamp(min=0)[..., None])[..., 0]
    wrong = (real & (logits.argmax(-1) != targets)).sum(1)
    return {
        "loss": (torch.where(targets >= 0, losses, 0).sum(1) / cells).mean(),
        "accuracy": (wrong == 0).float().mean(),
        "cell_accuracy": 1 - (wrong / cells).mean(),
    }, wrong == 0
