"""A causal transformer, bound once, that takes a prompt and then one token at a time."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from odeformer.integrate.field import BoundField, Precision
from odeformer.integrate.monitor import Monitor
from odeformer.integrate.norms import largest
from odeformer.integrate.plan import Plan
from odeformer.integrate.recording import active_recording
from odeformer.integrate.solution import Stats
from odeformer.integrate.solver import Solver, method_of
from odeformer.transformer.cache import Ring, Slot
from odeformer.transformer.call import Call
from odeformer.transformer.field import BASES
from odeformer.transformer.model import ODETransformer
from odeformer.transformer.rotary import rotation_of

Changes = dict[str, Any]  # in which a token's inputs differ from the prompt's


class Stepper:
    """A fixed grid evaluates the field at the same times for every token, each with its slot.

    It is made for the prompt `x`, which `call` describes and `keep` marks the real tokens of.
    It has the methods of `Parts`. They take the prompt at first, and one token after an `advance`.
    """

    def __init__(
        self,
        transformer: ODETransformer,
        solver: Solver,
        x: Tensor,
        keep: Tensor | None,
        call: Call,
        capacity: int,
        window: int | None,
    ) -> None:
        self.transformer, self.solver, config = transformer, solver, transformer.config
        self.method = replace(method_of(solver), backend="auto")
        self.compiler, self.precision = transformer.compiler, Precision(x.device)
        self.ring = Ring(x, keep, capacity, window, static=self.compiler is not None)
        self.masked = keep is not None or self.ring.static
        self.changes: Changes = {}

        problem = BASES[config.basis](transformer.blocks, call, x, 0.0, None)
        self.dtype, self.wide = problem.dtype, torch.promote_types(x.dtype, torch.float32)
        x, layers, self.steps = x.to(self.wide), [*transformer.before, *transformer.after], []
        with self.precision.restore():
            self.layers = [problem.bind_layer(layer, x, -1 - n) for n, layer in enumerate(layers)]
            for piece in Plan(problem, x, (0.0, config.depth), solver).grid:
                field = replace(problem.bind(piece.middle, x), bounds=piece.bounds)
                self.steps += [(field, step) for step in piece.steps]
        self.layer_slots = [Slot(self.ring) for _ in self.layers]
        self.solve_slots = [Slot(self.ring) for _ in range(len(self.steps) * self.method.stages)]

    def advance(self, positions: Tensor) -> None:
        """Before one more token passes, at positions (batch or 1, 1)."""
        ring, config = self.ring, self.transformer.config
        ring.advance()
        for slot in *self.layer_slots, *self.solve_slots:
            slot.advance()
        mask = ring.real[:, : ring.used] if self.masked else None
        self.changes = {
            "is_causal": False,  # the newest token sees all
            "real": None,
            "mask": mask,
            "attn_mask": None if mask is None else mask[:, None, None],
            "rotation": config.rotary and rotation_of(config, positions[..., None], self.dtype),
        }

    @property
    def takes_rows(self) -> bool:
        return not self.ring.filling

    def before(self, x: Tensor) -> Tensor:
        return self._layers(range(self.transformer.config.sandwich), 0, x.to(self.dtype))

    def solve(self, x: Tensor, rows: Tensor | None = None) -> Tensor:
        """`rows` are those of the batch that x holds, if not all."""
        self.ring.rows = rows
        changes = self.changes if rows is None else _of_rows(self.changes, rows)
        x, peaks = self._run(Stepper._solve, x.to(self.wide), changes)
        self.ring.rows = None
        limit = self.method.limit(self.wide)
        if not float(peaks.max()) < limit:  # raise as a solve does
            monitor = Monitor(self.solver.method, x, 0.0, None, limit)
            for (_, step), peak in zip(self.steps, peaks, strict=True):
                monitor.record(step.end, peak)
            monitor.check()
        self.transformer.stats = Stats(len(self.solve_slots))
        if (record := active_recording()) is not None:
            record.stats.append(self.transformer.stats)
        return x.to(self.dtype)

    def after(self, x: Tensor) -> Tensor:
        config = self.transformer.config
        x = self._layers(range(config.sandwich, len(self.layers)), config.depth, x)
        return self.transformer.final_norm(x)

    def reorder(self, rows: Tensor) -> None:
        """Follow a beam search, whose rows move only among those that share a context."""
        self.ring.real.copy_(self.ring.real[rows])
        for slot in *self.layer_slots, *self.solve_slots:
            slot.reorder(rows)

    def _run(self, function: Callable[..., Any], *args: Any) -> Any:
        with self.precision.restore():
            if self.compiler is None or self.ring.filling:
                return function(self, *args)
            return self.compiler(function, self, *args)

    def _solve(self, x: Tensor, changes: Changes) -> tuple[Tensor, Tensor]:
        """Also the largest magnitude after each step. One compiled graph can hold all this."""
        slots, state, peaks = iter(self.solve_slots), self.method.start(x), []
        for field, step in self.steps:
            state = self.method.step(partial(_evaluate, field, slots, changes), step, state)
            peaks.append(largest(state[0]))
        return self.method.finish(state), torch.stack(peaks)

    def _layers(self, places: range, t: float, x: Tensor) -> Tensor:
        for n in places:
            with self.precision.restore():
                x = x + _evaluate(self.layers[n], iter([self.layer_slots[n]]), self.changes, t, x)
        return x


def _evaluate(
    field: BoundField, slots: Iterator[Slot], changes: Changes, t: float | Tensor, x: Tensor
) -> Tensor:
    slot, (scope, *rest) = next(slots), field.args
    slot.turn = 0
    scope = replace(scope, call=replace(scope.call, **changes), cache=slot)
    return field.function(field.time(t, x), x.to(field.dtype), scope, *rest).to(x.dtype)


def _of_rows(changes: Changes, rows: Tensor) -> Changes:
    mask, rotation = changes["mask"], changes["rotation"]
    if mask is not None:
        changes = changes | {"mask": mask[rows], "attn_mask": changes["attn_mask"][rows]}
    if rotation is not None and len(rotation[0]) > 1:  # or one serves all
        changes = changes | {"rotation": (rotation[0][rows], rotation[1][rows])}
    return changes
