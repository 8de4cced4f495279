"""What generation keeps of earlier tokens."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Ring:
    """Where the tokens lie in every slot: the n-th at n modulo `capacity`.

    Keys are stored with their positions, so attention does not depend on their order, and a
    sliding window is a ring of its size.

    Attributes:
        places: Of the newest tokens, as many as it holds.
        used: How many places attention reads. If `static`, all of them, so that no shape changes.
        real: (batch, capacity), true at the places of real tokens.
        filling: Whether the first tokens are passing, all at once.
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

    @property
    def has_room(self) -> bool:
        return self.tokens < self.capacity or self.capacity == self.window

    def advance(self) -> None:
        """Before one more token passes."""
        self.places = self.places.new_full((1,), self.tokens % self.capacity)
        self.real.index_fill_(1, self.places, True)
        self.tokens, self.filling = self.tokens + 1, False
        self.used = max(self.used, min(self.tokens, self.capacity))


class Slot:
    """What one evaluation of the field keeps. Its tensors are allocated by the first pass.

    Attributes:
        shared: Whether a user's wrapper ran the block twice, which one slot cannot serve.
    """

    def __init__(self, ring: Ring) -> None:
        self.ring, self.shared = ring, False
        self.stores: list[Tensor] = []  # keys and values, (batch, heads, capacity, width)
        self.inputs: dict[nn.Module, Tensor] = {}  # of each convolution, (batch, size - 1, dim)
        self.constants: dict[nn.Module, Any] = {}

    def keys(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Store the new tokens' keys and values, and give all that they attend to."""
        ring = self.ring
        if not ring.filling:
            keys, values = self.stores
            keys.index_copy_(2, ring.places, k)
            values.index_copy_(2, ring.places, v)
            if ring.static:
                return keys, values
            return keys.narrow(2, 0, ring.used), values.narrow(2, 0, ring.used)
        self.shared |= bool(self.stores)
        for part in k, v:
            make = part.new_zeros if ring.static else part.new_empty  # a mask does not hide NaN
            store = make((*part.shape[:2], ring.capacity, part.shape[3]))
            self.stores.append(store.index_copy_(2, ring.places, part[:, :, -ring.capacity :]))
        return k, v

    def recent(self, reader: nn.Module, x: Tensor, size: int) -> Tensor:
        """x (batch, tokens, dim), behind the earlier tokens that a convolution reads."""
        if self.ring.filling:
            earlier = min(size, self.ring.window or size) - 1
            self.inputs[reader] = F.pad(x, (0, 0, earlier, 0))[:, x.shape[1] :].clone()
            return x
        x = torch.cat([self.inputs[reader], x], 1)
        self.inputs[reader].copy_(x[:, 1:])
        return x

    def once(self, owner: nn.Module, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`, which in this evaluation is the same for every token."""
        if self.ring.filling:
            self.constants[owner] = function(*args)
        return self.constants[owner]

    def reorder(self, rows: Tensor) -> None:
        used = [store[:, :, : self.ring.used] for store in self.stores]
        for part in *used, *self.inputs.values():
            part.copy_(part[rows])
