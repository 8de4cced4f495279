"""Weights that torch's `fully_shard` has spread over the devices.

torch gathers a module's weights around each call. Here all the evaluations on one weight set count
as one call, so the set is gathered once forwards and at most once backwards.
"""

from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor, nn

from odeformer import internals
from odeformer.errors import UsageError


class Gathering:
    """The one hook round a weight set: what it takes stays whole until it is left."""

    def __init__(self) -> None:
        self._entered: list[nn.Module] = []
        self._results: list[Tensor] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        while self._entered:
            internals.leave_sharded_call(self._entered.pop(), self._results)

    def take(self, modules: Sequence[nn.Module], start: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """What the work starts from. Once its gradient is known, the weights' are averaged."""
        for module in modules:
            if internals.is_sharded(module) and not internals.in_sharded_call(module):
                start = internals.enter_sharded_call(module, start)
                self._entered.append(module)
        return start

    def note(self, *results: Tensor | None) -> None:
        """What the work gives. The first gradient to reach one gathers the weights again."""
        if self._entered:
            self._results += [result for result in results if result is not None]


def gathered_view(module: nn.Module) -> nn.Module:
    """The module, to be called any number of times while its weights are whole."""
    if not internals.is_sharded(module):
        return module
    if not internals.is_gathered(module):
        raise UsageError(
            "This block's weights are sharded, and only a solve on a fixed grid gathers them. To "
            "generate or to call the field yourself, first call unshard() on every sharded module."
        )
    view = object.__new__(internals.own_class(module))
    vars(view).update(vars(module) | internals.hooks_without_sharding(module))
    return view


def holds_sharded(module: nn.Module) -> bool:
    return any([internals.is_sharded(part) for part in module.modules()])  # noqa: C419


def check_parts(module: nn.Module | None) -> None:
    """The module itself may be sharded: its `forward` can solve one of its methods."""
    if module is not None and any([holds_sharded(part) for part in module.children()]):  # noqa: C419
        raise UsageError(
            "A part of the field is sharded by itself, so each evaluation gathers it, which only "
            "gradient='backprop' on a fixed grid can bear. Apply fully_shard to whole blocks."
        )


def is_shard(value: object) -> bool:
    """Whether it is a `DTensor`, whose module takes a second to import."""
    return isinstance(value, Tensor) and hasattr(type(value), "full_tensor")
