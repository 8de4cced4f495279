"""Mapping a sequence, a grid or a graph of symbols to another, round by round."""

from dataclasses import replace
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.tasks.common.checker import Check
from odeformer.tasks.common.model import Model
from odeformer.tasks.common.task import ModelTask, at_least_float32, task_keywords
from odeformer.tasks.problems import candidates
from odeformer.tasks.problems.answers import Reader
from odeformer.tasks.problems.choices import following, open_choices
from odeformer.tasks.problems.config import ReasonerConfig
from odeformer.tasks.problems.data.base import ProblemData, Written
from odeformer.tasks.problems.deciding import STAGES, shown_further
from odeformer.tasks.problems.model import Reasoner
from odeformer.tasks.problems.notation.symbols import PADDING
from odeformer.tasks.problems.search import movement
from odeformer.tasks.problems.trials import LayoutTrials
from odeformer.tasks.problems.verdicts import USUAL_ROUNDS
from odeformer.training.pool import resized
from odeformer.training.round_task import RoundTask
from odeformer.training.task import Metrics
from odeformer.training.trials import Trials

Auto = Literal["auto"]

_LINGER, _HOLD, _JITTER = 0.5, 1.0, 0.5
_HALTING = 0.03  # the weight of the loss that teaches the confidence
_SET_BY_TRAINING = ("caution", "caution_when_larger", "trained_cells")
_STILL = 0.1  # a state that moves by less than this and its noise gains nothing from more rounds
_CAUTIONS = [1, 1.5, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256, 512, 1024]
# A search learns one confidence for open and finished answers, which is too low on the finished.
_CAUTIONS_OF_SEARCH = [0.125, 0.25, 0.5, *_CAUTIONS]
_SURE_AND_WRONG = 0.01  # the share of validation inputs that the chosen caution allows
_MORE_DOUBT = 64  # that a larger input may leave, as a multiple of nine in ten validation inputs'


class _Batch(NamedTuple):
    ids: Tensor
    targets: Tensor
    edges: Tensor | None
    written: Written | None


class Reasoning(RoundTask, ModelTask):
    """Learns answers cell by cell. A batch is (inputs, targets): ids of one shape, -1 for padding.

    For graphs the edges come third. `check=function(problem, output)` judges validation and tests
    in the targets' place.
    """

    model_class = Reasoner
    metric = "accuracy"
    higher_is_better = True
    padding = PADDING
    _calibrating = False

    @task_keywords(model_class)
    def __init__(
        self,
        vocab_size: int | None = None,
        num_classes: int | None = None,
        *,
        layout: str = "auto",
        backwards: bool | Auto = "auto",
        reach: str = "auto",
        answers: str = "auto",
        rounds: int = 16,
        linger: float = _LINGER,
        hold: float = _HOLD,
        jitter: float = _JITTER,
        block: str = "auto",
        dim: int | Auto = "auto",
        heads: int = 4,
        depth: int | Auto = "auto",
        mlp_ratio: float = 2.0,
        activation: str = "auto",
        rotary: float | Auto | None = "auto",
        convolution: int | list[int] | Auto | None = "auto",
        time_conditioning: bool = False,
        zero_init: bool = True,
        lr: float | Auto = "auto",
        optimizer: str = "muon",
        schedule: str = "linear",
        weight_decay: float = 0.1,
        **settings: Any,
    ) -> None:
        """`auto` is what the data's shape suggests; `odeformer fit` tries the other choices too.

        Args:
            rounds: The most rounds that an example gets in training.
            linger: The chance that a solved or stuck one stays for another, to learn to rest.
            hold: The weight of a loss on how far a solved state moves, so that it comes to rest.
            jitter: The most noise that training adds to a state before a round.
        """
        check, choices = settings.pop("check", None), settings.pop("choices", None)
        settings |= {"vocab_size": vocab_size, "num_classes": num_classes, "block": block}
        settings |= {"layout": layout, "backwards": backwards, "reach": reach, "answers": answers}
        settings |= {"dim": dim, "heads": heads, "depth": depth, "mlp_ratio": mlp_ratio}
        settings |= {"rotary": rotary, "convolution": convolution, "weight_decay": weight_decay}
        settings |= {"time_conditioning": time_conditioning, "zero_init": zero_init}
        settings |= {"activation": activation, "lr": lr}
        settings["zero_init"] &= not callable(block)
        settings |= open_choices(choices, settings, check is not None)[0]
        settings |= following(settings)
        ModelTask.__init__(self, optimizer=optimizer, schedule=schedule, **settings)
        self._configure(rounds, linger, hold, jitter, check)
        self.hparams.update(rounds=rounds, linger=linger, hold=hold, jitter=jitter)

    @classmethod
    def from_model(
        cls,
        model: Model,
        rounds: int = 16,
        linger: float = _LINGER,
        *,
        hold: float = _HOLD,
        jitter: float = _JITTER,
        check: Check | None = None,
        **settings: Any,
    ) -> Self:
        task = super().from_model(model, **settings)
        task._configure(rounds, linger, hold, jitter, check)
        return task

    @classmethod
    def trials(cls, data: Any, settings: dict[str, Any], checked: bool) -> Trials | None:
        if not isinstance(data, ProblemData) or "layout" not in settings:
            return None
        free_size = settings.get("grid") is True or bool(settings.get("graph"))
        candidates = open_choices(data.choices(), settings, checked)
        return LayoutTrials(candidates, data=data, free_size=free_size)

    def inference_settings(self) -> dict[str, Any]:
        rounds = self.test_rounds or USUAL_ROUNDS
        return {"rounds": rounds, "confidence": self.model.config.confidence}

    def set_inference(self, **settings: Any) -> None:
        self._change(**super().stored_inference(**settings))

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        """What `think` gives. The batch is as in a test."""
        ids, _, edges, _ = self._parts(batch)
        logits, counts, confidence = self.model.think(ids, edges=edges)
        return logits, counts, confidence >= self.model.bar()

    def exportable(self, batch: Any) -> Any:
        return self.model

    def _configure(
        self, rounds: int, linger: float, hold: float, jitter: float, check: Check | None
    ) -> None:
        checks.fraction("linger", linger)
        checks.non_negative("hold", hold)
        checks.non_negative("jitter", jitter)
        changed = (linger, hold, jitter) != (_LINGER, _HOLD, _JITTER)
        if changed and self.model.config.answers == "searched":
            raise UsageError(
                "linger, hold and jitter act on a state that answers=searched does not keep. "
                "Leave them out."
            )
        self.rounds, self.linger, self.hold, self.jitter = rounds, linger, hold, jitter
        self.check = check

    @property
    def check(self) -> Check | None:
        return self._check

    @check.setter
    def check(self, check: Check | None) -> None:
        """Without one, nothing can say which of many answers are right, so the loss must pick."""
        if check is not None and not callable(check):
            raise UsageError(f"check must be a function(problem, output), not {check!r}.")
        self._check = check
        if self._many:
            self.metric, self.higher_is_better = ("accuracy", True) if check else ("loss", False)

    @property  # type: ignore[override]
    def test_rounds(self) -> int | None:
        return self.model.config.test_rounds

    @test_rounds.setter
    def test_rounds(self, rounds: int | None) -> None:
        self._change(test_rounds=rounds)

    @property
    def _many(self) -> bool:
        return self.model.config.answers == "many"

    @property
    def _cautions(self) -> list[float]:
        return _CAUTIONS_OF_SEARCH if self.model.config.answers == "searched" else _CAUTIONS

    def _change(self, **settings: Any) -> None:
        self.model.config = replace(self.model.config, **settings)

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

    def forward(self, *inputs: Any, **named: Any) -> Any:
        return self.model(*inputs, **named)

    def think(self, inputs: Any, rounds: int | None = None) -> tuple[Any, Tensor, Tensor]:
        logits, counts, confidence = self.model.think(inputs, rounds)
        return logits, counts, confidence >= self.model.bar()

    def round(self, batch: Any, state: Any) -> Metrics:
        ids, targets, edges, _ = self._parts(batch)
        model, real = self.model, self.model.real_cells(ids)
        before, shown = self._resumed(state, real)
        if model.config.answers == "searched":
            return self._searching_round(ids, targets, edges, real, before)
        fixed = shown_further(shown, targets, model.config.num_classes) if self._many else None
        noise, noise_size = self._noise(before)
        logits, after, log_sure = model.round(ids, before + noise, edges, fixed)
        metrics, right = self._scored(logits, targets, real)
        if fixed is None:
            was_right = self._wrong_cells(model.head(before), targets, real) == 0
            most_moved = (movement(before, after.detach()) * real).flatten(1).amax(1)
            stuck = (most_moved < noise_size + _STILL) & (model.config.settle is not None)
            rests, solved = right & was_right, stuck | (right & (log_sure.exp() > 0.5))
        else:
            right = ((fixed < 0) | (fixed == targets)).all(1)
            rests, solved = (
                (cells >= 0).sum(1) == (targets >= 0).sum(1) for cells in (shown, fixed)
            )
        metrics["halting"] = _misjudged(log_sure, right)
        moved = ((after - before).square().mean(-1) * real).flatten(1).sum(1)
        metrics["moved"] = (rests * moved / real.flatten(1).sum(1).clamp(min=1)).mean()
        if self.linger:
            solved = solved & (torch.rand_like(log_sure) >= self.linger)
        state = after if fixed is None else (after, fixed.view_as(real) + 1)
        return metrics | {"state": state, "solved": solved}

    def _searching_round(
        self, ids: Tensor, targets: Tensor, edges: Tensor | None, real: Tensor, before: Tensor
    ) -> Metrics:
        """After a wrong guess no symbol is right, so only the confidence learns from that round."""
        logits, _, log_sure = self.model.round(ids, before, edges)
        out = before.flatten(1, -2) > 0
        possible = candidates.holds(out, targets)
        metrics, _ = self._scored(logits, targets.masked_fill(~possible[:, None], PADDING), real)
        after = candidates.practised(logits.detach().flatten(1, -2), out, targets)
        noticed = ~possible & (log_sure.exp() < candidates.DOOMED)
        return {
            "loss": metrics["loss"],
            "halting": 2 * _misjudged(log_sure, possible),
            "state": after.view_as(before).to(before.dtype),
            "solved": noticed | candidates.decided(out, targets >= 0),
        }

    def _resumed(self, state: Any, real: Tensor) -> tuple[Tensor, Tensor]:
        """The state at the batch's size, and the cells that are shown. A new example has zeros."""
        if state is None:
            state = self.model.head.weight.new_zeros(*real.shape, self.model.state_width)
        state, shown = (state, real * 0) if isinstance(state, Tensor) else state
        return resized(state, real.shape, 0), resized(shown, real.shape, 0).flatten(1) - 1

    def _noise(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """With its size. It leaves only signals that renew themselves, which carry any distance."""
        if not (self.training and self.jitter):
            return torch.zeros_like(state), state.new_zeros(len(state))
        size = self.jitter * torch.rand(len(state), device=state.device)
        return size.view(-1, *[1] * (state.ndim - 1)) * torch.randn_like(state), size

    def objective(self, metrics: Metrics) -> Tensor:
        more = _HALTING * metrics.get("halting", 0) + self.hold * metrics.get("moved", 0)
        return super().objective(metrics) + more

    def step(self, batch: Any) -> Metrics:
        if self.training:
            return super().step(batch)
        ids, targets, edges, written = self._parts(batch)
        if self.check is not None and written is None:
            raise UsageError("A check needs the problems' texts, as Puzzles and Graphs give them.")
        model, config = self.model, self.model.config
        reader = written and Reader(model.notation, written.texts, self.check)
        passes = reader.passes if reader and self.check else None
        logits, rounds, confidence = model.think(ids, edges=edges, passes=passes)
        metrics, right = self._scored(logits, targets, model.real_cells(ids))
        if passes:
            right = confidence == 1
        elif reader and written:
            cells = enumerate(model.answer_cells(logits, ids))
            right = right.new_tensor(
                [reader.output(n, own) in written.targets[n] for n, own in cells]
            )
        metrics["accuracy"], metrics["rounds"] = right.float().mean(), rounds.float().mean()
        metrics["_busy"] = rounds.float().mean() / rounds.max()
        for caution in self._cautions if self._calibrating else [config.caution]:
            stricter = confidence ** (caution / config.caution)
            halted = (stricter >= config.confidence) & (config.confidence < 1)
            suffix = f" {caution}" * self._calibrating
            metrics["halted" + suffix] = halted.float().mean()
            if passes or not self._many:
                metrics["halted_wrong" + suffix] = (halted & ~right).float().mean()
        return metrics

    def step_metrics(self, batch: Any) -> Metrics:
        """An input that has halted takes no part in the batch's further evaluations."""
        metrics = super().step_metrics(batch)
        metrics["nfe"] *= float(metrics.pop("_busy", 1))
        if self._many and not self.training:
            metrics["loss"] = self._loss_while_shown(batch)
        return metrics

    def _loss_while_shown(self, batch: Any) -> Tensor:
        """Training's loss, with the same cells shown at every evaluation."""
        state, losses, device = None, [], self.model.head.weight.device
        with torch.random.fork_rng([device] * (device.type != "cpu"), device_type=device.type):
            torch.manual_seed(0)
            for _ in range(STAGES):
                metrics = self.round(batch, state)
                state = metrics["state"]
                losses.append(metrics["loss"])
        return torch.stack(losses).mean()

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        cells = int(self.model.real_cells(batch[0]).flatten(1).sum(1).max())
        if self.model.config.settle and cells > (self.model.config.trained_cells or 0):
            self._change(trained_cells=cells)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        stored = checkpoint.get("hyper_parameters", {})
        self._change(**{name: stored[name] for name in _SET_BY_TRAINING if name in stored})

    def on_validation_start(self) -> None:
        """The confidence is learned on training examples, so new ones set how far to trust it."""
        super().on_validation_start()
        judged = self.model.config.settle and not self._many and self.check is None
        self._calibrating = bool(judged) and self.trainer.state.fn == "fit"
        if self._calibrating:
            larger = ReasonerConfig.caution_when_larger
            self._change(caution=float(self._cautions[0]), caution_when_larger=larger)

    def on_validation_end(self) -> None:
        self._calibrating = False

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        if not self._calibrating:
            return means
        cautions = self._cautions
        halted, wrong = (
            {c: means.pop(f"{n} {c}") for c in cautions} for n in ("halted", "halted_wrong")
        )
        caution = next((c for c in cautions if wrong[c] <= _SURE_AND_WRONG), cautions[-1])

        def strictest(share: float) -> float:
            """That leaves so many of those that halt under `caution`."""
            return max(
                [caution, *(c for c in cautions if halted[c] >= share * halted[caution] > 0)]
            )

        if self.model.config.answers == "searched":  # a search would find any gap below the bar
            caution = strictest(0.97)
        larger = max(ReasonerConfig.caution_when_larger, strictest(0.9) / caution / _MORE_DOUBT)
        self._change(caution=float(caution), caution_when_larger=larger)
        return means | {"halted": halted[caution], "halted_wrong": wrong[caution]}

    def _parts(self, batch: Any) -> _Batch:
        """Without the padding that only examples which have left needed. Targets are flat."""
        parts, config = list(batch) if isinstance(batch, list | tuple) else [], self.model.config
        written = parts.pop() if parts and isinstance(parts[-1], Written) else None
        usable = [isinstance(part, Tensor) for part in parts] == [True] * (2 + config.graph)
        real = self.model.real_cells(parts[0]) if usable else None
        if real is None or parts[1].shape != real.shape or parts[1].is_floating_point():
            raise UsageError(
                f"A batch must be (inputs, targets{', edges' * config.graph}): whole numbers, with "
                "a target for each cell and -1 as padding."
            )
        if (highest := int(parts[1].max())) >= config.num_classes:
            raise UsageError(
                f"With num_classes={config.num_classes}, a target cannot be {highest}."
            )
        sizes = _real_sizes(real) if isinstance(config.grid, bool) else real.shape
        targets = resized(parts[1].long().masked_fill(~real, PADDING), sizes, PADDING).flatten(1)
        edges = parts[2] if config.graph else None
        return _Batch(resized(parts[0], sizes, PADDING), targets, edges, written)

    def _scored(self, logits: Tensor, targets: Tensor, real: Tensor) -> tuple[Metrics, Tensor]:
        """Means in which each example counts the same, and which examples are wholly right."""
        wrong, cells = self._wrong_cells(logits, targets, real), (targets != PADDING).sum(1)
        logits, cells = at_least_float32(logits).flatten(1, -2), cells.clamp(min=1)
        return {
            "loss": (self.model.layout.losses(logits, targets, real.flatten(1)) / cells).mean(),
            "accuracy": (wrong == 0).float().mean(),
            "cell_accuracy": 1 - (wrong / cells).mean(),
        }, wrong == 0

    @torch.no_grad()
    def _wrong_cells(self, logits: Tensor, targets: Tensor, real: Tensor) -> Tensor:
        answer = self.model.layout.answer(logits.flatten(1, -2), real.flatten(1))
        return ((targets != PADDING) & (answer != targets)).sum(1)


def _misjudged(log_sure: Tensor, right: Tensor) -> Tensor:
    """The loss that teaches the confidence."""
    log_unsure = torch.log(-torch.expm1(log_sure.clamp(max=-1e-6)))
    return -torch.where(right, log_sure, log_unsure).mean()


def _real_sizes(real: Tensor) -> list[int]:
    """Of the smallest batch that holds every real cell."""
    if not real.any():
        return list(real.shape)
    return [len(real), *(real.nonzero()[:, 1:].amax(0) + 1).tolist()]
