"""What was true of a field in the forward pass holds when a backward pass evaluates it again."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor

from odeformer import internals
from odeformer.integrate.field import BoundField

Table = dict[Any, Any]


class Replay:
    """Puts back the weights, parts, hooks and training flags that a field's module had.

    By the backward pass, `functional_call` has ended, and a hook or an adapter may be gone.
    Buffers are replaced by copies, so that running statistics take no second update.
    """

    def __init__(self, field: BoundField) -> None:
        modules = [] if field.module is None else field.module.modules()
        tables = [internals.tables(module) for module in modules]
        self._buffers = [buffers for buffers, *_ in tables if buffers]
        self._before = [(table, dict(table)) for _, *others in tables for table in others]
        self._needs = [(each, each.requires_grad) for each in field.inputs if each.is_leaf]
        self._kept: list[tuple[Table, Table, list[Any]]] = []
        self.sealed = False

    @property
    def stateful(self) -> bool:
        return bool(self._buffers)

    def seal(self) -> None:
        """After the forward pass. What that wrote itself, such as a count, is left alone."""
        self.sealed = True
        self._kept = [
            (table, dict(table), [k for k, v in table.items() if k not in old or old[k] is not v])
            if _changed(table, old)
            else (table, old, [])
            for table, old in self._before
        ]
        for table in self._buffers:
            copies = {k: v if v is None or v.requires_grad else v.clone() for k, v in table.items()}
            self._kept.append((table, copies, []))
        self._tables = [table for table, _, _ in self._kept]
        self._sizes = [len(then) for _, then, _ in self._kept]
        self._values = [value for _, then, _ in self._kept for value in then.values()]

    def _unchanged(self) -> bool:
        """The usual case, found without a loop in Python, since it is asked at each evaluation."""
        values = chain.from_iterable(map(dict.values, self._tables))
        return list(map(len, self._tables)) == self._sizes and all(map(is_, values, self._values))

    @contextmanager
    def restored(self) -> Iterator[None]:
        kept = [] if self._unchanged() else self._kept
        changed = [(entry, dict(entry[0])) for entry in kept if _changed(*entry[:2])]
        flipped = [(each, needs) for each, needs in self._needs if each.requires_grad != needs]
        for (table, then, written), _ in changed:
            _fill(table, then, written)
        for each, needs in flipped:
            each.requires_grad_(needs)
        try:
            yield
        finally:
            for (table, _, written), now in changed:
                _fill(table, now, written)
            for each, needs in flipped:
                each.requires_grad_(not needs)


def differs(size: Tensor, size_again: Tensor) -> Tensor:
    """For the sizes of what two evaluations gave. Some GPU kernels vary by rounding."""
    return (size_again - size).abs() > 1e-5 * size


def _changed(table: Table, other: Table) -> bool:
    return len(table) != len(other) or not all(map(is_, table.values(), other.values()))


def _fill(table: Table, entries: Table, spared: list[Any]) -> None:
    entries = entries | {key: table[key] for key in spared if key in table}
    table.clear()
    table.update(entries)
