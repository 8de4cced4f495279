"""The examples that are in the batch, each with its state and the rounds that it has had."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from odeformer.errors import UsageError
from odeformer.transformer.scope import tensors_in


@dataclass
class Pool:
    """Between updates it holds only the examples that stay.

    Attributes:
        size: The most examples that a batch has offered.
        examples: A tensor, or tuples, lists and dicts of them, with a row for each example.
    """

    size: int = 0
    examples: Any = None
    state: Any = None
    rounds: Any = None

    def admit(self, batch: Any, padding: int | None) -> None:
        """Fill the free places with some of the batch, each at a state of zero."""
        offered = _length(batch)
        self.size = max(self.size, offered)
        device = tensors_in(batch)[0].device
        staying = 0 if self.examples is None else len(self.rounds)
        # At random, or a loader that does not shuffle would never show the ends of its batches.
        rows = torch.randperm(offered)[: self.size - staying].to(device)
        new = _each(lambda part: part[rows], batch)
        if not staying:
            self.examples, self.state, self.rounds = new, None, torch.zeros_like(rows)
            return
        self.examples = _each(lambda new, old: _joined(old, new, padding), new, self.examples)
        self.state, self.rounds = (
            _each(lambda old: resized(old.to(device), [staying + len(rows)], 0), part)
            for part in (self.state, self.rounds)
        )

    def advance(self, state: Any, solved: Tensor | None, most_rounds: int) -> None:
        """Note a round's result, and let go of the examples that are done."""
        stays = self.rounds + 1 < most_rounds
        if solved is not None:
            if solved.shape != stays.shape or solved.dtype != torch.bool:
                raise UsageError(
                    f"'solved' must be a boolean for each of the {len(stays)} examples, not "
                    f"{solved.dtype} of shape {tuple(solved.shape)}."
                )
            stays &= ~solved
        if any(part.shape[:1] != stays.shape for part in tensors_in(state)):
            raise UsageError(f"'state' must have a row for each of the {len(stays)} examples.")
        self.examples, self.state, self.rounds = _each(
            lambda part: part.detach()[stays], (self.examples, state, self.rounds + 1)
        )

    def stored(self) -> dict[str, Any]:
        """Plain values, which load under `weights_only`."""
        held = {"examples": self.examples, "state": self.state, "rounds": self.rounds}
        return {} if self.examples is None else {"size": self.size, **_plain(held)}


def resized(tensor: Tensor, sizes: Any, fill: int) -> Tensor:
    """Cut or padded at the end of its first axes."""
    extra = [size - own for size, own in zip(sizes, tensor.shape, strict=False)]
    extra += [0] * (tensor.ndim - len(extra))
    ends = [n for more in reversed(extra) for n in (0, more)]
    return F.pad(tensor, ends, value=fill) if any(extra) else tensor


def _joined(old: Tensor, new: Tensor, padding: int | None) -> Tensor:
    if old.shape[1:] != new.shape[1:]:
        if padding is None or old.ndim != new.ndim:
            raise UsageError(
                f"Examples of different batches meet in a round, and these have the shapes "
                f"{tuple(old.shape[1:])} and {tuple(new.shape[1:])}. Pad all batches alike."
            )
        sizes = list(map(max, old.shape[1:], new.shape[1:]))
        old, new = (resized(part, [len(part), *sizes], padding) for part in (old, new))
    return torch.cat([old.to(new), new])


def _length(batch: Any) -> int:
    lengths = {part.shape[:1] for part in tensors_in(batch)}
    if len(lengths) != 1 or lengths == {()}:
        raise UsageError("To train in rounds, each tensor of a batch needs a row for each example.")
    return lengths.pop()[0]


def _each(function: Callable[..., Tensor], first: Any, *others: Any) -> Any:
    """The function of each tensor and its counterparts, in the form of `first`."""
    if isinstance(first, Tensor):
        return function(first, *others)
    if isinstance(first, Mapping):
        return {k: _each(function, v, *[other[k] for other in others]) for k, v in first.items()}
    if not isinstance(first, list | tuple):
        raise UsageError(
            "To train in rounds, a batch and a state are tensors, or tuples, lists and dicts of "
            f"them. This holds a {type(first).__name__}."
        )
    parts = [_each(function, *alike) for alike in zip(first, *others, strict=True)]
    return type(first)(*parts) if hasattr(first, "_fields") else type(first)(parts)


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.cpu()
    if isinstance(value, Mapping):
        return {name: _plain(part) for name, part in value.items()}
    return value if value is None else tuple(map(_plain, value))
