"""Training with an update after every round."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.training.pool import Pool, kept_rows
from odeformer.training.task import Metrics, Task
from odeformer.transformer.loop import checked_halt
from odeformer.transformer.modes import without_dropout
from odeformer.transformer.scope import tensors_in


@dataclass
class _Turn:
    """The pool's examples in one round. `step` moves the state on."""

    examples: Any
    state: Any
    solved: Tensor | None = None


class _Round(NamedTuple):
    metrics: Metrics
    state: Any
    solved: Tensor | None
    halt: Tensor | None


def _until_halted(
    advance: Callable[[Any, Any], _Round], batch: Any, most: int
) -> tuple[_Round, Tensor]:
    """The last round, and each example's count of them.

    One that has halted enters each further round as it entered its last, so it repeats that one.
    """
    checks.whole("rounds", most)
    first = next(part for part in tensors_in(batch) if part.ndim)
    state, counts = None, torch.zeros(len(first), dtype=torch.long, device=first.device)
    halted = counts > 0
    for _ in range(most):
        made = advance(batch, state)
        counts += ~halted
        if made.halt is not None:
            halted = halted | checked_halt(made.halt, len(halted))
            made = made._replace(halt=halted)
        if halted.all():
            break
        state = kept_rows(halted, state, made.state) if halted.any() else made.state
    return made, counts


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
    _padding: ClassVar[int | None] = None  # which lets batches of different shapes share a round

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

    def step(self, batch: Any) -> Metrics:
        if isinstance(batch, _Turn):
            made = self._round(batch.examples, batch.state)
            batch.state, batch.solved = made.state, made.solved
            return {"count": len(self._pool.rounds)} | made.metrics
        if self.training:
            return self._round(batch, None).metrics | {"rounds": 1}
        made, counts = _until_halted(self._round, batch, self.test_rounds)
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
            made, counts = _until_halted(
                answer, inputs, self.test_rounds if rounds is None else rounds
            )
        halted = torch.zeros_like(counts, dtype=torch.bool) if made.halt is None else made.halt
        return made.metrics["outputs"], counts, halted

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
        self._pool.admit(batch, self._padding)
        turn = _Turn(self._pool.examples, self._pool.state)
        loss = super().training_step(turn, batch_idx)
        self._pool.advance(turn.state, turn.solved, self.rounds)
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
        self._pool = Pool(**pools[0]) if pools else Pool()
