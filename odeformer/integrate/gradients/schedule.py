"""Which states to keep, so that a walk is retraced backwards with the fewest steps taken again.

It is the binomial schedule of Griewank (1992), and of Griewank and Walther (2000).
"""

from collections.abc import Callable
from math import comb
from typing import Generic, TypeVar

State = TypeVar("State")


def leap(count: int, slots: int) -> int:
    """How far the next kept state lies from the first of `count`, which holds one of `slots`."""
    repeats = 1  # s slots serve comb(s + r, s) states if no step is taken more than r times
    while comb(slots + repeats, slots) < count:
        repeats += 1
    most_before = comb(slots + repeats - 1, slots)
    fewest_after = comb(slots + repeats - 2, slots - 1)
    return min(most_before, count - fewest_after)


class Checkpoints(Generic[State]):
    """At most `slots` of a walk's states, of which the first always stays.

    `steps` is the length of the walk.
    """

    def __init__(self, first: State, slots: int, steps: int) -> None:
        self.kept, self.slots, self.steps = [(0, first)], slots, steps
        self._wanted = self._next(steps)

    def wants(self, n: int) -> bool:
        """Whether the first walk should `keep` the state before step n."""
        return n == self._wanted and n < self.steps

    def keep(self, n: int, state: State) -> None:
        self.kept.append((n, state))
        self._wanted = self._next(self.steps)

    def recall(self, n: int, advance: Callable[[int, State], State]) -> State:
        """The state before step n. It and all later ones are let go."""
        while self.kept[-1][0] > n:
            self.kept.pop()
        at, state = self.kept.pop() if self.kept[-1][0] == n > 0 else self.kept[-1]
        while at < n:
            at, first = self._next(n), at
            for step in range(first, at):
                state = advance(step, state)
            if at < n:
                self.kept.append((at, state))
        return state

    def _next(self, goal: int) -> int:
        at, free = self.kept[-1][0], self.slots - len(self.kept)
        return at + leap(goal - at + 1, free + 1) if free and at < goal else goal
