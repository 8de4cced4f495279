"""A causal transformer, bound once, that takes a prompt and then one token at a time."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from odeformer.fields.cache import Ring, Slot
from odeformer.fields.call import Call
from odeformer.fields.field import BASES
from odeformer.fields.rotary import rotation_of
from odeformer.integrate.field import BoundField, Precision
from odeformer.integrate.unrolled import Run, Unrolled
from odeformer.models.transformer import ODETransformer


class Stepper:
    """A fixed grid evaluates the field at the same times for every token, each with its slot.

    It is made for the prompt `x`, which `call` describes and `keep` marks the real tokens of.
    """

    def __init__(
        self,
        transformer: ODETransformer,
        x: Tensor,
        keep: Tensor | None,
        call: Call,
        capacity: int,
        window: int | None,
    ) -> None:
        self.transformer, config = transformer, transformer.config
        self.compiler, self.precision = transformer._compiler, Precision(x.device)
        problem = BASES[config.basis](transformer.blocks, call, x, 0.0, None)
        self.dtype, self.sandwich = problem.dtype, config.sandwich
        with self.precision.restore():
            self.solve = Unrolled(problem, x, config.depth, transformer.solver)
            layers = [*transformer.before, *transformer.after]
            outer = [problem.bind_layer(layer, x, -1 - n) for n, layer in enumerate(layers)]
        self.fields = [*outer[: self.sandwich], *self.solve.fields, *outer[self.sandwich :]]
        self.ends = (
            x.new_zeros((), dtype=self.dtype),
            x.new_full((), config.depth, dtype=self.dtype),
        )
        self.ring = Ring(x, keep, capacity, window, static=self.compiler is not None)
        self.slots = [Slot(self.ring) for _ in self.fields]
        self.masked = keep is not None or self.ring.static

    def start(self, x: Tensor) -> Tensor:
        """The prompt's final states."""
        with self.precision.restore():
            return self._checked(self._pass(x, {}))

    def step(self, x: Tensor, positions: Tensor) -> Tensor:
        """Those of one more token (batch, 1, dim), at positions (batch or 1, 1)."""
        ring, config = self.ring, self.transformer.config
        ring.advance()
        mask = ring.real[:, : ring.used] if self.masked else None
        new = {
            "causal": False,  # the newest token sees all
            "real": None,
            "mask": mask,
            "visible": None if mask is None else mask[:, None, None],
            "rotation": config.rotary and rotation_of(config, positions[..., None], x.dtype),
        }
        with self.precision.restore():
            if self.compiler is None:
                return self._checked(self._pass(x, new))
            return self._checked(self.compiler(Stepper._pass, self, x, new))

    def reorder(self, rows: Tensor) -> None:
        """Follow a beam search, whose rows move only among those that share a context."""
        self.ring.real.copy_(self.ring.real[rows])
        for slot in self.slots:
            slot.reorder(rows)

    def _pass(self, x: Tensor, new: dict[str, Any]) -> Run:
        """`new` is what differs from the prompt's scope."""
        fields = [
            partial(_evaluate, f, s, new) for f, s in zip(self.fields, self.slots, strict=True)
        ]
        first, last = self.sandwich, len(fields) - self.sandwich
        x = x.to(self.dtype)
        for layer in fields[:first]:
            x = x + layer(self.ends[0], x)
        run = self.solve(fields[first:last], x)
        x = run.state.to(self.dtype)
        for layer in fields[last:]:
            x = x + layer(self.ends[1], x)
        return Run(self.transformer.final_norm(x), run.peaks, run.slope)

    def _checked(self, run: Run) -> Tensor:
        self.transformer.stats = self.solve.check(run)
        return run.state


def _evaluate(field: BoundField, slot: Slot, new: dict[str, Any], t: Tensor, x: Tensor) -> Tensor:
    scope, *rest = field.args
    scope = replace(scope, cache=slot, **new)
    return field.function(t, x.to(field.dtype), scope, *rest).to(x.dtype)
