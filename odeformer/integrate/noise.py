"""Drawing the same random numbers again, so that a field is a function."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

RandomState = list[Tensor]  # of the host's generator, and of the device's if it has one


def random_state(device: torch.device) -> RandomState:
    others = [] if device.type in ("cpu", "meta") else [device]
    return [torch.get_rng_state(), *[torch.get_device_module(d).get_rng_state(d) for d in others]]


def seeded_state(seed: int, device: torch.device) -> RandomState:
    devices = [torch.device("cpu"), device][: len(random_state(device))]
    return [torch.Generator(each).manual_seed(seed).get_state() for each in devices]


def drew_since(state: RandomState, device: torch.device) -> bool:
    return not all(map(torch.equal, state, random_state(device)))


@contextmanager
def drawing_from(state: RandomState, device: torch.device) -> Iterator[None]:
    """Afterwards the generators are as they were."""
    before = random_state(device)
    _set_random_state(state, device)
    try:
        yield
    finally:
        _set_random_state(before, device)


def _set_random_state(state: RandomState, device: torch.device) -> None:
    torch.set_rng_state(state[0])
    for other in state[1:]:
        torch.get_device_module(device).set_rng_state(other, device)


class Noise:
    """What a field draws at random. It holds for a whole solve.

    Args:
        draw_masks: Draws the masks of our own dropout, by name.
        releases: Whether `release` may drop them, which pays where a solve has many fields.

    Attributes:
        draws: Whether the field's own code draws too, at each evaluation.
        state: What that code draws from. By default, what its first evaluation drew from.
    """

    def __init__(
        self, device: torch.device, draw_masks: Callable[[], dict[str, Tensor]], releases: bool
    ) -> None:
        self.device, self.draw_masks = device, draw_masks
        self._before_masks = random_state(device) if releases else None
        self.masks = draw_masks()
        self.draws = False
        self.state: RandomState | None = None

    def release(self) -> None:
        """The field will not be evaluated for a while."""
        if self._before_masks is not None:
            self.masks.clear()

    @contextmanager
    def repeated(self) -> Iterator[None]:
        """Around each evaluation."""
        if not self.masks and self._before_masks is not None:
            with drawing_from(self._before_masks, self.device):
                self.masks.update(self.draw_masks())
        earlier = self.state
        if self.draws and earlier is None:  # the generators then move on, as for any layer
            self.state = random_state(self.device)
        with nullcontext() if earlier is None else drawing_from(earlier, self.device):
            yield
