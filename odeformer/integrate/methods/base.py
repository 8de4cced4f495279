"""What a method is."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from odeformer.integrate.grid import Step
from odeformer.integrate.norms import mean_square

Field = Callable[[Any, Tensor], Tensor]  # f(t, x)
State = tuple[Tensor, ...]  # whatever a method carries from step to step, with the newest x first


# Not `eq`: torch 2.11's compiler hashes an object before it has its fields.
@dataclass(frozen=True, kw_only=True, eq=False)
class Method:
    """A rule for stepping. A subclass writes `step`, and `unstep` if it can undo that exactly.

    Attributes:
        settings: Those of `Solver` that it takes. All but `steps` and `per_sample` are its fields.
        adaptive: Whether it chooses its own steps.
        backends: What can run it. `auto` takes the first.
        backend: The one that was asked for.
        stable_step: The longest step on which dx/dt = -x does not grow.
        real: Broadcasts to x, and is false for the entries that norms and integrals ignore.
    """

    settings: ClassVar[tuple[str, ...]] = ("steps",)
    adaptive: ClassVar[bool] = False
    backends: tuple[str, ...] = ("native",)
    backend: str = "auto"
    stable_step: float = 0.0
    real: Tensor | None = None

    def start(self, x: Tensor) -> State:
        return (x,)

    def step(self, f: Field, step: Step, state: State) -> State:
        raise NotImplementedError

    def unstep(self, f: Field, step: Step, state: State) -> State:
        """The state that `step` started from, bit for bit."""
        raise NotImplementedError

    def finish(self, state: State) -> Tensor:
        """The x that the state stands for."""
        return state[0]

    @property
    def stages(self) -> int:
        """Evaluations of the field in a fixed step, as counted in a trial on one number."""
        times = []

        def f(t: float | Tensor, x: Tensor) -> Tensor:
            times.append(t)
            return x

        self.step(f, Step(0.0, 1.0), self.start(torch.zeros(1)))
        return len(times)

    @property
    def reversible(self) -> bool:
        return type(self).unstep is not Method.unstep

    @property
    def interpolates(self) -> bool:
        """Whether `step` serves a step's `inside`, as closely as a step to that time would."""
        return False

    def on_a_fixed_grid(self) -> "Method":
        """For an adaptive method, one that takes its accepted steps again."""
        raise NotImplementedError

    def restarts(self, step: Step) -> bool:
        """Whether that step keeps only the x of its state, so that `unstep` can go no further."""
        return False

    def limit(self, dtype: torch.dtype) -> float:
        """The magnitude that x must stay below."""
        return math.inf

    def scaled_to(self, x: Tensor) -> "Method":
        """With a default tolerance that suits a start of that size."""
        return self

    def refined(
        self, start: Tensor, end: Tensor, peak: Tensor, steps: int, may_repeat: bool
    ) -> "Method | None":
        """A method to solve again with, if this one has lost digits. `peak` is the largest |x|."""
        return None

    def energy_weights(self, step: Step) -> Sequence[float]:
        """Each evaluation's weight in the integral of the kinetic energy, for a step of size 1."""
        return [1 / self.stages] * self.stages

    def step_with_energy(self, f: Field, step: Step, state: State) -> tuple[State, Tensor]:
        """Also the integral of the field's mean square over the step."""
        powers = []

        def measured(t: float | Tensor, x: Tensor) -> Tensor:
            slope = f(t, x)
            powers.append(mean_square(slope, self.real))
            return slope

        state = self.step(measured, step, state)
        pairs = zip(self.energy_weights(step), powers, strict=False)  # one may only interpolate
        return state, abs(step.size) * torch.stack([w * power for w, power in pairs]).sum()

    @property
    def base(self) -> "Method":
        """Itself, unless it is a `WithEnergy`."""
        return self

    def without_energy(self, state: State) -> State:
        return state


@dataclass(frozen=True, kw_only=True, eq=False)
class WithEnergy(Method):
    """Another method, with the kinetic energy so far as the last part of its state."""

    inner: Method

    def start(self, x: Tensor) -> State:
        return *self.inner.start(x), x.new_zeros(())

    def step(self, f: Field, step: Step, state: State) -> State:
        after, energy = self.inner.step_with_energy(f, step, state[:-1])
        carried = len(state) - 1
        return *after[:carried], state[-1] + energy, *after[carried:]

    def unstep(self, f: Field, step: Step, state: State) -> State:
        return *self.inner.unstep(f, step, state[:-1]), state[-1]  # no gradient reads its value

    def finish(self, state: State) -> Tensor:
        return self.inner.finish(state[:-1])

    @property
    def base(self) -> Method:
        return self.inner

    def without_energy(self, state: State) -> State:
        return state[:-1]
