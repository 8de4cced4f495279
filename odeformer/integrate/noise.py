"""Drawing the same random numbers again, so that a field is a function."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from odeformer import internals
from odeformer.integrate.solution import SolveError

RandomState = list[Tensor]  # of the host's generator, and of the device's if it has one

_DISTURBED = (
    "The field drew other random numbers than in its first evaluation, perhaps because another "
    "thread draws too. Fused attention and torch's checkpoint can only use the global "
    "generator: give that thread a torch.Generator, or use the transformer's dropout=."
)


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


def _new_seed() -> int:
    return torch.randint(2**62, (1,), device="cpu").tolist()[0]


class DropoutMasks:
    """Those of our own dropout, which hold for a whole solve.

    Args:
        like: Has their shape and device.
        sites: Their names.
        releases: Whether `release` may drop them, which pays where a solve has many fields.
    """

    def __init__(
        self, like: Tensor, dtype: torch.dtype, rate: float, sites: Sequence[str], releases: bool
    ) -> None:
        self.shape, self.device, self.dtype = like.shape, like.device, dtype
        self.rate, self.sites = rate, sites
        releases = releases and bool(sites) and not internals.traced() and not like.is_meta
        self.seed = _new_seed() if releases else None
        self.masks = {} if releases else {site: F.dropout(self._ones(), rate) for site in sites}

    def release(self) -> None:
        if self.seed is not None:
            self.masks.clear()

    def restore(self) -> None:
        if self.seed is not None and not self.masks:
            generator, keep = torch.Generator(self.device).manual_seed(self.seed), 1 - self.rate
            for site in self.sites:
                self.masks[site] = self._ones().bernoulli_(keep, generator=generator).div_(keep)

    def _ones(self) -> Tensor:
        return torch.ones(self.shape, dtype=self.dtype, device=self.device)


class Noise:
    """Makes a user's code draw the same random numbers in each evaluation of a solve.

    It draws from a generator of the solve's own, which no other thread can disturb. That slows
    each operator, so it goes on only if the first evaluation drew.

    Attributes:
        draws: Whether that one did, once it has run.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.draws: bool | None = None
        self._seed: int | None = None
        # For code that needs the global generator: its state before an evaluation, and after.
        self._before: RandomState | None = None
        self._after: RandomState | None = None

    def call(self, evaluate: Callable[[], Tensor], compiled: bool) -> Tensor:
        if self.draws is False:
            return evaluate()
        own = _OwnGenerator(self._seed)
        intercepts = not compiled and not internals.traced()
        if self.draws is None:
            before = random_state(self.device)
            with own if intercepts else nullcontext():
                value = evaluate()
            if own.bypassed or (not intercepts and drew_since(before, self.device)):
                self._before = before
                self._after = random_state(self.device) if own.bypassed else None
            else:
                self._seed = own.seed
            self.draws = self._before is not None or self._seed is not None
            return value
        with nullcontext() if self._before is None else drawing_from(self._before, self.device):
            with own if intercepts else nullcontext():
                value = evaluate()
            if self._after is not None and drew_since(self._after, self.device):
                raise SolveError(_DISTURBED)
        return value


class _OwnGenerator(internals.Interceptor):
    """Hands a freshly seeded generator to each operator of this thread that draws.

    Attributes:
        seed: If None, the first such operator draws it from the global generator.
        bypassed: Whether one of them had to use the global generator.
    """

    def __init__(self, seed: int | None) -> None:
        super().__init__()
        self.seed, self.bypassed = seed, False
        self._generators: dict[torch.device, torch.Generator] = {}
        self._outside = internals.recomputation_marks()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not internals.draws(func, args, kwargs):
            return func(*args, **kwargs)
        seeded = internals.with_generator(func)
        # torch's checkpoint would draw again in the backward pass, from the global generator.
        if seeded is None or internals.recomputation_marks() != self._outside:
            self.bypassed = True
            return func(*args, **kwargs)
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        device = kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
        if self.seed is None:
            self.seed = _new_seed()
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self.seed)
        return seeded(*args, **kwargs | {"generator": self._generators[device]})
