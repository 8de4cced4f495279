"""The examples that are in the batch, each with its state and the rounds that it has had."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from odeformer.errors import UsageError
from odeformer.internals import map_tensors
from odeformer.transformer.scope import tensors_in


@dataclass
class Group:
    """Examples that make their round together.

    Attributes:
        examples: A tensor, or tuples, lists and dicts of them, with a row for each example.
    """

    examples: Any
    state: Any
    rounds: Tensor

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


@dataclass
class Pool:
    """Between updates it holds only the examples that stay.

    Attributes:
        size: The most examples that a batch has offered.
    """

    size: int = 0
    groups: list[Group] = field(default_factory=list)

    def admit(self, batches: list[Any], join: Callable[[Any, Any], Any]) -> None:
        """Fill the free places with some of the batches' examples, each at a state of zero.

        They go into the first group for which `join(its examples, them)` is not None.
        """
        offered, device = list(map(length, batches)), tensors_in(batches)[0].device
        self.size = max(self.size, sum(offered))
        held = [vars(group).values() for group in self.groups if len(group.rounds)]
        self.groups = [Group(*map_tensors(lambda part: part.to(device), [*own])) for own in held]
        # At random, or a loader that does not shuffle would never show the ends of its batches.
        free = self.size - sum(len(group.rounds) for group in self.groups)
        chosen = torch.randperm(sum(offered))[:free].to(device)
        for batch, count in zip(batches, offered, strict=True):
            rows, chosen = chosen[chosen < count], chosen[chosen >= count] - count
            if len(rows):
                self._place(_each(itemgetter(rows), batch), torch.zeros_like(rows), join)

    def _place(self, new: Any, rounds: Tensor, join: Callable[[Any, Any], Any]) -> None:
        for group in self.groups:
            if (examples := join(group.examples, new)) is not None:
                group.examples, group.rounds = examples, torch.cat([group.rounds, rounds])
                grown = partial(resized, sizes=[len(group.rounds)], fill=0)
                group.state = map_tensors(grown, group.state)
                return
        self.groups.append(Group(new, None, rounds))

    def stored(self) -> dict[str, Any]:
        """Plain values, which load under `weights_only`."""
        return {"size": self.size, "groups": [_plain(vars(group)) for group in self.groups]}


def resized(tensor: Tensor, sizes: Any, fill: int) -> Tensor:
    """Cut or padded at the end of its first axes."""
    extra = [size - own for size, own in zip(sizes, tensor.shape, strict=False)]
    extra += [0] * (tensor.ndim - len(extra))
    ends = [n for more in reversed(extra) for n in (0, more)]
    return F.pad(tensor, ends, value=fill) if any(extra) else tensor


def joined(old: Any, new: Any, padding: int | None = None) -> Any:
    """Two batches as one, in the form of the new. With `padding`, their sizes may differ."""
    return _each(lambda new, old: _joined(old, new, padding), new, old)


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


def length(batch: Any) -> int:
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
