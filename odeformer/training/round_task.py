"""Training with an update after every round."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.export.signature import OnExample
from odeformer.training.pool import Group, Pool, joined, length
from odeformer.training.task import Metrics, Task, parts_of
from odeformer.transformer.halting import checked_halt, until_halted
from odeformer.transformer.modes import without_dropout
from odeformer.transformer.scope import tensors_in


@dataclass
class _Turn:
    """The pool's examples in one round. `step` notes what each group `made`."""

    groups: list[Group]
    made: Sequence["_Round"] = ()


class _Round(NamedTuple):
    metrics: Metrics
    state: Any
    solved: Tensor | None
    halt: Tensor | None


def _last_round(
    advance: Callable[[Any, Any], _Round], batch: Any, most: int
) -> tuple[_Round, Tensor]:
    """With each example's count of rounds. One that has halted repeats its last in every other."""
    first = next(part for part in tensors_in(batch) if part.ndim)
    halted = torch.zeros(len(first), dtype=torch.bool, device=first.device)
    made: Any = None

    def next_round(state: Any, rows: Tensor) -> tuple[Any, Tensor | None]:
        nonlocal made
        made = advance(batch, state)
        if made.halt is None:
            return made.state, None
        halted[rows] = checked_halt(made.halt, len(first))[rows]
        made = made._replace(halt=halted)
        return made.state, halted[rows]

    rows = torch.arange(len(first), device=first.device)
    _, counts = until_halted(next_round, rows, most, whole=True)
    return made, counts


def weighted(parts: list[Metrics]) -> Metrics:
    """The means over parts of a batch, each of which has its `count`."""
    if len(parts) == 1:
        return parts[0]
    count = sum(part["count"] for part in parts)
    means = {name: sum(part[name] * part["count"] for part in parts) / count for name in parts[0]}
    return means | {"count": count}


class RoundTask(Task):
    """Trains a `Loop` round by round. The subclass defines `round`.

    Each update makes one round from a detached state, so memory does not grow with the rounds. An
    example stays in the batch until it is solved or has had `rounds`. Then one from the loader's
    latest batch takes its place; the rest of that batch is passed over.

    Args:
        rounds: The most rounds that an example gets in training.
        test_rounds: The most that it gets in validation and use.
    """

    budget: ClassVar[Mapping[str, int]] = {"max_steps": 3000}

    def __init__(self, *, rounds: int = 16, test_rounds: int = 64, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        checks.whole("test_rounds", test_rounds)
        self.rounds, self.test_rounds = rounds, test_rounds

    @property
    def rounds(self) -> int:
        return self._rounds

    @rounds.setter
    def rounds(self, rounds: int) -> None:
        checks.whole("rounds", rounds)
        self._rounds = rounds

    @cached_property
    def _pool(self) -> Pool:
        return Pool()

    def round(self, batch: Any, state: Any) -> Metrics:
        """One round: a dict of `loss`, the next `state`, and other means to log.

        `state` is None if all the examples are new, and otherwise zero in the rows of those that
        are. The dict may hold `solved`, a boolean for each example, whose mean is the `accuracy`.
        With `halt`, another such boolean, an example gets no more rounds outside training.
        """
        raise NotImplementedError(f"{type(self).__name__} must define round(self, batch, state).")

    def split(self, batch: Any) -> list[Any]:
        """The parts of a batch that make their rounds apart."""
        return [batch]

    def join(self, old: Any, new: Any) -> Any:
        """Examples that stay and new ones as one batch, or None to keep them apart."""
        return joined(old, new)

    def step(self, batch: Any) -> Metrics:
        if isinstance(batch, _Turn):
            batch.made = [self._round(group.examples, group.state) for group in batch.groups]
            pairs = zip(batch.groups, batch.made, strict=True)
            return weighted([{"count": len(one.rounds)} | made.metrics for one, made in pairs])
        if self.training:
            parts = self.split(batch)
            means = [{"count": length(part)} | self._round(part, None).metrics for part in parts]
            return weighted(means) | {"rounds": 1}
        made, counts = _last_round(self._round, batch, self.test_rounds)
        metrics = made.metrics | {"rounds": counts.float().mean()}
        if made.halt is not None:
            metrics["halted"] = made.halt.float().mean()
        if made.halt is not None and made.solved is not None:
            metrics["halted_wrong"] = (made.halt & ~made.solved).float().mean()
        return metrics

    def forward(self, inputs: Any, state: Any = None) -> Any:
        """One round without targets: the outputs, the next state, and which examples halt.

        Define it for `think` and for `odeformer export`. `inputs` is a batch's first part.
        """
        raise UsageError(
            f"To answer or be exported, {type(self).__name__} must define forward(self, inputs, "
            "state), which returns the outputs, the next state and a boolean for each example."
        )

    @torch.no_grad()
    def think(self, inputs: Any, rounds: int | None = None) -> tuple[Any, Tensor, Tensor]:
        """The outputs where each example halted, its count of rounds, and whether it did halt.

        Args:
            inputs: As `forward` takes them.
            rounds: The most that an example gets; by default `test_rounds`.
        """

        def answer(inputs: Any, state: Any) -> _Round:
            outputs, state, halt = self(inputs, state)
            return _Round({"outputs": outputs}, state, None, halt)

        with without_dropout(self.modules()):
            made, counts = _last_round(
                answer, inputs, self.test_rounds if rounds is None else rounds
            )
        halted = torch.zeros_like(counts, dtype=torch.bool) if made.halt is None else made.halt
        return made.metrics["outputs"], counts, halted

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        """What `think` gives."""
        return self.think(*self.inputs_of(batch))

    def inputs_of(self, batch: Any) -> tuple[Any, ...]:
        return tuple(parts_of(batch)[:1])

    def exportable(self, batch: Any) -> nn.Module:
        """One round."""
        (inputs,) = self.inputs_of(batch)
        with torch.no_grad():
            _, state, _ = self(inputs, None)
        return OnExample(
            self, {"inputs": inputs, "state": state}, ("outputs", "next_state", "halt")
        )

    def inference_settings(self) -> dict[str, Any]:
        return {"rounds": self.test_rounds}

    def set_inference(self, **settings: Any) -> None:
        self.test_rounds = settings.get("rounds", self.test_rounds)

    def _round(self, batch: Any, state: Any) -> _Round:
        result = self.round(batch, state)
        if not isinstance(result, Mapping) or not {"loss", "state"} <= result.keys():
            raise UsageError(
                f"{type(self).__name__}.round must return a dict with 'loss' and 'state'."
            )
        metrics = dict(result)
        state, solved = metrics.pop("state"), metrics.pop("solved", None)
        if solved is not None:
            metrics.setdefault("accuracy", solved.float().mean())
        return _Round(metrics, state, solved, metrics.pop("halt", None))

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        self._pool.admit(self.split(batch), self.join)
        loss = super().training_step(turn := _Turn(self._pool.groups), batch_idx)
        for group, made in zip(turn.groups, turn.made, strict=True):
            group.advance(made.state, made.solved, self.rounds)
        return loss

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        pools = [self._pool.stored()] * self.trainer.world_size
        if self.trainer.world_size > 1 and torch.distributed.is_initialized():
            torch.distributed.all_gather_object(pools, pools[0])
        checkpoint["pools"] = pools

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """A device that the earlier run lacked starts with new examples."""
        super().on_load_checkpoint(checkpoint)
        pools = checkpoint.get("pools", [])[self.global_rank :]
        stored = pools[0] if pools else {}
        self._pool = Pool(stored.get("size", 0), [Group(**one) for one in stored.get("groups", ())])
