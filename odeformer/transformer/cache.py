"""What generation keeps of earlier tokens."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class Ring:
    """Where the tokens lie in every slot: the n-th at n modulo `capacity`.

    Keys are stored with their positions, so attention does not depend on their order, and a
    sliding window is a ring of its size.

    Attributes:
        places: Of the newest tokens, as many as it holds.
        used: How many places attention reads. If `static`, all of them, so that no shape changes.
        real: (batch, capacity), true at the places of real tokens.
        filling: Whether the first tokens are passing, all at once.
        rows: Those of the batch whose newest token is passing, if not all.
    """

    def __init__(
        self, x: Tensor, keep: Tensor | None, capacity: int, window: int | None, static: bool
    ) -> None:
        batch, tokens, _ = x.shape
        self.capacity, self.window, self.static, self.filling = capacity, window, static, True
        self.tokens, held = tokens, min(tokens, capacity)
        self.used = capacity if static else held
        self.places = torch.arange(tokens - held, tokens, device=x.device) % capacity
        self.real = x.new_zeros((batch, capacity), dtype=torch.bool)
        self.real[:, self.places] = True if keep is None else keep[:, -held:]
        self.rows: Tensor | None = None

    @property
    def has_room(self) -> bool:
        return self.tokens < self.capacity or self.capacity == self.window

    def advance(self) -> None:
        """Before one more token passes."""
        self.places = self.places.new_full((1,), self.tokens % self.capacity)
        self.real.index_fill_(1, self.places, True)
        self.tokens, self.filling = self.tokens + 1, False
        self.used = max(self.used, min(self.tokens, self.capacity))

    def new_store(self, like: Tensor) -> Tensor:
        make = like.new_zeros if self.static else like.new_empty  # a mask does not hide NaN
        return make((*like.shape[:2], self.capacity, like.shape[3]))

    def write(self, store: Tensor, newest: Tensor) -> Tensor:
        """Put the newest token in its place, over any earlier round of it, and give all in use."""
        used = store if self.static else store.narrow(2, 0, self.used)
        if self.rows is None:
            store.index_copy_(2, self.places, newest)
            return used
        store[self.rows, :, self.places] = newest[:, :, 0]
        return used[self.rows]


class Slot:
    """What one evaluation of the field keeps. Its tensors are allocated by the first pass.

    The parts of a block come in the same order in every pass, and are known by their turn.
    """

    def __init__(self, ring: Ring) -> None:
        self.ring, self.turn = ring, 0
        self.stores: dict[int, list[Tensor]] = {}  # keys, values: (batch, heads, capacity, width)
        self.inputs: dict[int, Tensor] = {}  # of each convolution: (batch, size, dim)
        self.constants: dict[int, Any] = {}

    def keys(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Store the new tokens' keys and values, and give all that they attend to."""
        ring, turn = self.ring, self._next_turn()
        if ring.filling:
            if turn not in self.stores:
                self.stores[turn] = [ring.new_store(k), ring.new_store(v)]
            for store, part in zip(self.stores[turn], (k, v), strict=True):
                store.index_copy_(2, ring.places, part[:, :, -ring.capacity :])
            return k, v
        keys, values = self.stores[turn]
        return ring.write(keys, k), ring.write(values, v)

    def recent(self, x: Tensor, size: int) -> Tensor:
        """x (batch, tokens, dim), behind the earlier tokens that a convolution reads."""
        ring, turn = self.ring, self._next_turn()
        if ring.filling:
            size = min(size, ring.window or size)
            self.inputs[turn] = F.pad(x, (0, 0, size, 0))[:, -size:].clone()
            return x
        rows = slice(None) if ring.rows is None else ring.rows
        self.inputs[turn][rows, -1:] = x
        return self.inputs[turn][rows]

    def once(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`, which in this evaluation is the same for every token."""
        turn = self._next_turn()
        if turn not in self.constants:
            self.constants[turn] = function(*args)
        return self.constants[turn]

    def advance(self) -> None:
        """Before one more token passes."""
        for turn, inputs in self.inputs.items():
            self.inputs[turn] = inputs.roll(-1, 1)

    def reorder(self, rows: Tensor) -> None:
        used = [store[:, :, : self.ring.used] for pair in self.stores.values() for store in pair]
        for part in *used, *self.inputs.values():
            part.copy_(part.index_select(0, rows))

    def _next_turn(self) -> int:
        self.turn += 1
        return self.turn
