"""Steps whose time and size differ from sample to sample. Times stay on the host, in float64."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeformer.errors import UsageError
from odeformer.integrate.grid import Step

Take = Callable[[Tensor], Tensor]
Select = Callable[[tuple[Any, ...], Take], tuple[Any, ...]]  # from a field's args, some rows' args


def rows_of_each(args: tuple[Any, ...], take: Take) -> tuple[Any, ...]:
    return tuple(map(take, args))


class Rows:
    """Some rows of a batch, in their order."""

    def __init__(self, numbers: np.ndarray, batch: Tensor) -> None:
        self.numbers, self.all = numbers, len(numbers) == len(batch)
        self.index = torch.from_numpy(numbers).to(batch.device)

    def take(self, whole: Tensor) -> Tensor:
        return whole if self.all else whole.index_select(0, self.index)

    def put(self, whole: Tensor, part: Tensor) -> Tensor:
        return part if self.all else whole.index_copy(0, self.index, part)


@dataclass(eq=False)
class RowTimes:
    """The t of an evaluation whose x holds only `rows`. A gradient mode hands it on unread."""

    values: np.ndarray
    rows: Rows
    padded: bool | None = None  # whether the field saw the whole batch, as a repeat must too

    def __eq__(self, other: Any) -> bool:
        return np.array_equal(self.values, other.values)


def column(values: np.ndarray, like: Tensor) -> Tensor:
    """A number for each row, which broadcasts to `like`."""
    return torch.from_numpy(values.reshape(-1, *[1] * (like.ndim - 1))).to(like.device, like.dtype)


class Batch:
    """Evaluates a field for some of the rows.

    Args:
        start: With `t0`, what stands in for the other rows where the field needs all of them.
        leaves: Whether the field can do without them.
    """

    def __init__(self, start: Tensor, t0: np.ndarray, leaves: bool) -> None:
        self.start, self.t0, self.leaves = start.detach().clone(), t0, leaves
        self._selected: tuple[Any, ...] = ()

    def padded(self, t: RowTimes, x: Tensor) -> tuple[np.ndarray, Tensor]:
        times = self.t0.copy()
        times[t.rows.numbers] = t.values
        return times, t.rows.put(self.start, x)

    def check(self, select: Select, args: tuple[Any, ...]) -> None:
        def checked(tensor: Tensor) -> Tensor:
            if tensor.shape[:1] not in ((), (1,), self.start.shape[:1]):
                raise UsageError(
                    "Under per_sample, each tensor of the call needs a row for each of the "
                    f"{len(self.start)} samples, but one has shape {tuple(tensor.shape)}. If it "
                    "serves all samples, give it a first dimension of 1."
                )
            return tensor

        if self.leaves:
            select(args, checked)

    def selected(self, select: Select, args: tuple[Any, ...], rows: Rows) -> tuple[Any, ...]:
        """Kept while the rows stay, unless they have a graph, which each evaluation makes anew."""
        key = rows, args, torch.is_grad_enabled()
        if self._selected and all(map(is_, key, self._selected[0])):
            return self._selected[1]
        graphs = []

        def take(tensor: Tensor) -> Tensor:
            if tensor.shape[:1] in ((), (1,)):
                return tensor
            part = tensor.index_select(0, rows.index.to(tensor.device))
            graphs.append(part.requires_grad)
            return part

        selected = select(args, take)
        self._selected = () if any(graphs) else (key, selected)
        return selected


@dataclass(frozen=True)
class Found:
    """The wanted times that a step covers.

    Attributes:
        numbers: Their places in `Wanted`.
        samples: For each, the place among the step's rows of the one that wants it.
        shares: For each, how much of the step lies before it.
    """

    numbers: np.ndarray
    samples: np.ndarray
    shares: np.ndarray

    def where(self, chosen: np.ndarray) -> "Found | None":
        parts = self.numbers, self.samples, self.shares
        return Found(*[part[chosen] for part in parts]) if chosen.any() else None


class Wanted:
    """The times whose states are wanted, by row and then in the order of that row's solve.

    Args:
        times: (batch, n), with NaN as padding.
        signs: Each row's direction in time.
        close: For each row, how near a step's end a time counts as that end.

    Attributes:
        slots: Each one's place in the path, if that is flattened to (n × batch, ...).
    """

    def __init__(self, times: np.ndarray, signs: np.ndarray, close: np.ndarray) -> None:
        self.signs, self.close = signs, close
        rows, columns = np.nonzero(~np.isnan(times))
        keys = self._keys(rows, times[rows, columns])
        order = np.argsort(keys, kind="stable")
        self.keys, self.rows, self.times = keys[order], rows[order], times[rows, columns][order]
        self.slots = columns[order] * len(times) + self.rows

    def _keys(self, rows: np.ndarray, t: np.ndarray) -> np.ndarray:
        return rows + 1j * (self.signs[rows] * t)  # NumPy sorts complex numbers as pairs

    def _after(self, rows: np.ndarray, t: np.ndarray) -> np.ndarray:
        return self.keys.searchsorted(self._keys(rows, t) + 1j * self.close[rows], "right")

    def within(self, rows: np.ndarray, t: np.ndarray, end: np.ndarray) -> Found | None:
        """Those after `t` and up to `end`."""
        if not len(self.keys):
            return None
        first = self._after(rows, t)
        counts = self._after(rows, end) - first
        if not counts.any():
            return None
        samples = np.arange(len(rows)).repeat(counts)
        numbers = np.arange(len(samples)) + (first + counts - counts.cumsum())[samples]
        return Found(numbers, samples, (self.times[numbers] - t[samples]) / (end - t)[samples])

    def next_stop(self, rows: np.ndarray, t: np.ndarray, end: np.ndarray) -> np.ndarray:
        """Each row's first one after `t`, or else its `end`."""
        first, stops = self._after(rows, t), end.copy()
        some = first < self.keys.searchsorted(self._keys(rows, end))
        stops[some] = self.times[first[some]]
        return stops


@dataclass(frozen=True)
class RowStep(Step):
    """A step of some rows, each from its own `t` to its own `end`.

    Attributes:
        inside: The wanted times that the method interpolates.
        reached: Those at its end.
    """

    t: Any
    end: Any
    inside: Any = None
    _: KW_ONLY
    rows: np.ndarray
    reached: Found | None = None
