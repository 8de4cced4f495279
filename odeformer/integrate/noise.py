"""Drawing the same random numbers again, so that a field is a function."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

RandomState = list[Tensor]  # of the host's generator, and of the device's if it has one


def random_state(device: torch.device) -> RandomState:
    others = [] if device.type in ("cpu", "meta") else [device]
    return [torch.get_rng_state(), *[torch.get_device_module(d).get_rng_state(d) for d in others]]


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
        like: Has the shape and the device of our own dropout's masks.
        sites: The names of those masks.
        releases: Whether `release` may drop them, which pays where a solve has many fields.

    Attributes:
        draws: Whether the field's own code may draw too, at each evaluation.
        state: What that code drew from in its first evaluation.
    """

    def __init__(
        self, like: Tensor, dtype: torch.dtype, rate: float, sites: Sequence[str], releases: bool
    ) -> None:
        self.shape, self.device, self.dtype = like.shape, like.device, dtype
        self.rate, self.sites, self.has_masks = rate, sites, bool(sites)
        releases = releases and self.has_masks and not torch.compiler.is_compiling()
        self._before_masks = random_state(self.device) if releases else None
        self.masks = self.draw_masks()
        self.draws = False
        self.state: RandomState | None = None

    def draw_masks(self) -> dict[str, Tensor]:
        ones = partial(torch.ones, self.shape, dtype=self.dtype, device=self.device)
        return {site: F.dropout(ones(), self.rate) for site in self.sites}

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
