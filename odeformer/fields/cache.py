"""What generation keeps of earlier tokens."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass
class Cache:
    """Keys and values of earlier tokens, with a slot for each use in a solve.

    A fixed grid evaluates the field in the same order for every token, so the n-th call of
    `extend` in one pass continues the n-th call of the pass before.

    Attributes:
        window: The most tokens that a token sees, itself included.
        length: The earlier tokens that it holds.
    """

    window: int | None = None
    length: int = 0
    slots: list[tuple[Tensor, ...]] = field(default_factory=list)
    contexts: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # by weight set
    constants: dict[tuple[object, int], Any] = field(default_factory=dict)
    cursor: int = 0

    def extend(self, *parts: Tensor, window: int | None = None) -> tuple[Tensor, ...]:
        """The parts, each (batch, heads, tokens, width), behind those of the earlier tokens."""
        if self.cursor == len(self.slots):
            self.slots.append(())
        else:
            earlier = self.slots[self.cursor]
            parts = tuple(torch.cat(pair, 2) for pair in zip(earlier, parts, strict=True))
        tokens = parts[0].shape[2]
        most = min(window or tokens + 1, self.window or tokens + 1) - 1
        self.slots[self.cursor] = tuple(part[:, :, max(0, tokens - most) :] for part in parts)
        self.cursor += 1
        return parts

    def once(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`, which at this point of a solve is the same for every token."""
        key = function, self.cursor
        if key not in self.constants:
            self.constants[key] = function(*args)
        return self.constants[key]

    def advance(self, tokens: int) -> None:
        """After a pass over this many new tokens."""
        self.cursor, self.length = 0, self.length + tokens
        if self.window is not None:
            self.length = min(self.length, self.window - 1)

    def clear(self) -> None:
        self.slots, self.length = [], 0

    def reorder(self, rows: Tensor) -> None:
        """Follow a beam search, whose rows move only among those that share a context."""
        self.slots = [tuple(part[rows] for part in slot) for slot in self.slots]
