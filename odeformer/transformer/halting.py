"""Repeating a round until each sample of a batch has halted."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from odeformer import checks, internals
from odeformer.errors import UsageError

# From a state and the places of the samples that still run: the next state, and which of them halt.
Round = Callable[[Any, Tensor], tuple[Any, Tensor | None]]


def until_halted(
    advance: Round, rows: Tensor, most: int, state: Any = None, *, whole: bool
) -> tuple[Any, Tensor]:
    """Each sample's state after its last round, and its count of rounds.

    A state is a tensor, or tuples, lists and dicts of them, with a row for each sample. One that
    halts leaves it. If the batch must stay `whole`, it repeats its last round instead.
    """
    checks.whole("rounds", most)
    counts = torch.full_like(rows, most)
    places: list[Tensor] = []  # of the samples that have halted
    results = []
    for count in range(1, most + 1):
        new, stops = advance(state, rows)
        running = rows_of(new, rows) if whole and places else new
        if stops is not None and stops.any():
            counts[rows[stops]] = count
            if stops.all():
                break
            places.append(rows[stops])
            results.append(rows_of(running, stops))
            rows, running = rows[~stops], rows_of(running, ~stops)
        state = _with_rows(state, new, rows) if whole and places else running
    if not places:
        return running, counts
    order = torch.cat([*places, rows]).argsort()
    return _each(lambda *parts: torch.cat(parts)[order], *results, running), counts


def rows_of(tree: Any, rows: Tensor) -> Any:
    return internals.map_tensors(lambda tensor: tensor[rows.to(tensor.device)], tree)


def checked_halt(stops: Any, count: int) -> Tensor:
    if not isinstance(stops, Tensor) or stops.dtype != torch.bool or stops.shape != (count,):
        raise UsageError(
            f"halt must give a boolean tensor with one entry for each of the {count} samples that "
            f"it is shown, not {described(stops)}. Those that halted earlier are not shown; "
            "with_rows=True tells it which are."
        )
    return stops


def described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"


def _with_rows(old: Any, new: Any, rows: Tensor) -> Any:
    """The old state with those rows of the new one. None stands for zeros."""
    old = internals.map_tensors(torch.zeros_like, new) if old is None else old
    return _each(lambda old, new: old.to(new).index_copy(0, rows, new[rows]), old, new)


def _each(function: Callable[..., Tensor], first: Any, *others: Any) -> Any:
    """The function of each tensor of `first` and its counterparts."""
    counterparts = zip(*map(_tensors, others), strict=True)
    return internals.map_tensors(lambda part: function(part, *next(counterparts)), first)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in internals.leaves(tree) if isinstance(leaf, Tensor)]
