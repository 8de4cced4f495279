"""What the data modules of `Reasoning` share."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from odeformer.data.base import Data, Examples
from odeformer.errors import UsageError
from odeformer.inputs.notation import NoRoom, Notation, stacked
from odeformer.inputs.puzzles import Example
from odeformer.inputs.spec import InputSpec

_EPOCH = 1000  # updates at least
_CELLS_AT_ONCE = 8192  # in an evaluation


class ProblemData(Data):
    """A batch is (inputs, targets): ids of one shape, with -1 as padding."""

    def own_notation(self) -> Notation:
        raise NotImplementedError

    @property
    def notation(self) -> Notation:
        return self.given.notation or self.own_notation()

    @property
    def spec(self) -> InputSpec:
        return replace(self.given, notation=self.notation)

    def check_spec(self, spec: InputSpec, trained: bool) -> None:
        if spec.notation is None:
            raise UsageError(
                f"{type(self).__name__} needs a model that Reasoning trained on symbols."
            )

    def describe(self) -> dict[str, Any]:
        for part in ("train", "val", "test")[: 2 + self.has_test]:  # to fail before training
            self.part(part)
        notation, grid = self.notation, self.notation.grid
        size = notation.shape and [
            n + s for n, s in zip(notation.shape, notation.spare, strict=True)
        ]
        sizes = {"vocab_size": len(notation.inputs), "num_classes": len(notation.outputs)}
        return sizes | {"grid": size or grid}

    def encoded(self, examples: Sequence[Example], held_out: bool = False) -> Examples:
        """A held-out example that the model has no room for is one that it gets wrong."""
        notation, pairs, lacking = self.notation, [], []
        for given, wanted, where, _ in examples:
            try:
                ids = notation.input_ids(given, f"The input in {where}")
                pairs.append((ids, notation.target_ids(given, wanted, f"The target in {where}")))
            except NoRoom as error:
                if not held_out:
                    raise
                lacking.append(error)
                pairs.append(notation.unwritable_ids(given, wanted))
        if lacking:
            self.report.note(
                f"{len(lacking):,} of {len(pairs):,} held-out example(s) count as wrong, since "
                f"training had none like them. {lacking[0]}"
            )
        return Examples(len(pairs), partial(_batch, pairs), [ids.size for ids, _ in pairs])

    def train_dataloader(self) -> DataLoader[Any]:
        """An update has room for few new examples, so a small set is offered many times over."""
        examples = self.part("train")
        count = len(examples) * -(-_EPOCH * self.batch_size // len(examples))
        return self.shuffled(Examples(count, partial(_repeated, examples)))

    def in_order(self, examples: Examples, batch_size: int | None = None) -> DataLoader[Any]:
        """In large batches, since they shrink as their inputs halt."""
        size = max(self.batch_size, _CELLS_AT_ONCE // max(examples.lengths or [_CELLS_AT_ONCE]))
        return super().in_order(examples, batch_size or size)


def _batch(pairs: list[tuple[np.ndarray, np.ndarray]], indices: list[int]) -> tuple[Tensor, Tensor]:
    inputs, targets = zip(*[pairs[n] for n in indices], strict=True)
    return torch.from_numpy(stacked(inputs)), torch.from_numpy(stacked(targets))


def _repeated(examples: Examples, indices: list[int]) -> Any:
    return examples.batch([n % len(examples) for n in indices])
