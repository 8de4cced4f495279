"""Training with an update after every round."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.training.pool import Pool
from odeformer.training.task import Figures, Task


@dataclass
class _Turn:
    """The pool's examples in one round. `step` moves the state on."""

    examples: Any
    state: Any
    solved: Tensor | None = None


class RoundTask(Task):
    """Trains a `Loop` round by round. The subclass defines `round`.

    Each update makes one round from a detached state, so memory does not grow with the rounds. An
    example stays in the batch until it is solved or has had `rounds`. Then one from the loader's
    latest batch takes its place; the rest of that batch is passed over.

    Args:
        rounds: The most rounds that an example gets in training.
        test_rounds: Those that it gets in validation and testing.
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

    def round(self, batch: Any, state: Any) -> Figures:
        """One round: a dict of `loss`, the next `state`, and other means to log.

        `state` is None if all the examples are new, and otherwise zero in the rows of those that
        are. The dict may hold `solved`, a boolean for each example, whose mean is the `accuracy`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define round(self, batch, state).")

    def step(self, batch: Any) -> Figures:
        if isinstance(batch, _Turn):
            figures, batch.state, batch.solved = self._round(batch.examples, batch.state)
            return {"count": len(self._pool.rounds)} | figures
        state, count = None, 1 if self.training else self.test_rounds
        for _ in range(count):
            figures, state, _ = self._round(batch, state)
        return figures | {"rounds": count}

    def _round(self, batch: Any, state: Any) -> tuple[Figures, Any, Tensor | None]:
        result = self.round(batch, state)
        if not isinstance(result, Mapping) or not {"loss", "state"} <= result.keys():
            raise UsageError(
                f"{type(self).__name__}.round must return a dict with 'loss' and 'state'."
            )
        figures = dict(result)
        state, solved = figures.pop("state"), figures.pop("solved", None)
        if solved is not None:
            figures.setdefault("accuracy", solved.float().mean())
        return figures, state, solved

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
