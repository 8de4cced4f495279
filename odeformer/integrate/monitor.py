"""Counting a solve's evaluations, and turning its failures into errors that name the cure."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeformer import internals
from odeformer.integrate.norms import largest, sample_peaks
from odeformer.integrate.rows import RowTimes
from odeformer.integrate.solution import SolveError, Stats


class Monitor:
    """Watches one solve. Its numbers stay on the device until a pass ends, and are read once.

    Args:
        method: Its name, for messages.
        max_nfe: The most evaluations in a pass, where the grid does not say how many it takes.
        limit: The magnitude that the state must stay below.
    """

    def __init__(
        self, method: str, x0: Tensor, t0: Any, max_nfe: int | None, limit: float = math.inf
    ) -> None:
        self.method, self.max_nfe, self.limit = method, max_nfe, limit
        self.stats = Stats()
        self.backward = False
        self.origin = 0.0  # from which the solve counts time
        self.counts: np.ndarray | None = None  # under `per_sample`, each one's evaluations
        self.peak = torch.zeros((), dtype=x0.dtype, device=x0.device)
        # The last time at which all was well, if the samples share their times.
        self._reached = self.peak + t0 if isinstance(t0, int | float) else None
        # Evaluations for the backward pass, or their rows; and those that came before it.
        self._backward = self._repeats = 0
        self._failures: dict[str, Tensor] = {}  # of the running backward pass, by message
        self._backward_pass: int | None = None

    def count(self, t: Any) -> None:
        """One more evaluation."""
        stats, counts = self.stats, self.counts
        if self.backward:
            self._backward += 1 if counts is None else len(t.values)
            stats.nfe_backward = self._backward if counts is None else self._backward / len(counts)
        elif counts is None:
            stats.nfe += 1
        else:
            counts[t.rows.numbers] += 1
            if self.max_nfe and counts.max() > self.max_nfe:
                raise self._over_the_limit(t, (counts > self.max_nfe).nonzero()[0].tolist())
        if self.max_nfe and max(stats.nfe, stats.nfe_backward) > self.max_nfe:
            raise self._over_the_limit(t, [])

    def _over_the_limit(self, t: Any, rows: list[int]) -> SolveError:
        if isinstance(t, RowTimes):
            t = t.values[t.rows.numbers.searchsorted(rows[0]) if rows else 0]
        reached = self._shown(float(t.detach() if isinstance(t, Tensor) else t))
        direction = "backward" if self.backward else "forward"
        other = " Or use gradient='checkpoint'." if self.backward else ""
        return SolveError(
            f"The {direction} pass of {self.method} reached the limit of max_nfe={self.max_nfe} "
            f"evaluations at t={reached}. Loosen rtol and atol, set min_step or raise max_nfe."
            + other,
            rows,
        )

    def record(self, t: Any, x: Tensor) -> None:
        self.peak = self.peak.maximum(largest(x))
        if self._reached is not None:
            self._reached = torch.where(self.peak < self.limit, t, self._reached)

    def check(self, end: Tensor | None = None, energy: Tensor | None = None) -> None:
        """Raise if any state so far was out of bounds. The `end` state tells in which rows."""
        if energy is not None:
            self.peak = self.peak + energy.detach() * 0  # it must be finite, whatever its size
        if torch.compiler.is_compiling():
            message = "The solve's state is non-finite or out of range."
            internals.assert_in_graph(self.peak < self.limit, message)
            return
        if self.peak.is_meta or (peak := internals.largest_value(self.peak)) < self.limit:
            return
        where, rows = f"({self.method})", []
        if self._reached is not None:
            where = f"after t={self._shown(internals.largest_value(self._reached))} {where}"
        if end is not None and end.ndim and not internals.transforming():
            rows = (~(sample_peaks(end, None) < self.limit)).nonzero()[:, 0].tolist()
        if not math.isfinite(peak):
            raise SolveError(
                f"The state became non-finite (NaN or infinite) {where}. Check the input and the "
                "weights; in training, lower the learning rate; or take shorter steps.",
                rows,
            )
        raise SolveError(
            f"The state left the range of ±{self.limit:g} {where}, where its steps can no longer "
            "be undone exactly. Scale the state down, take more steps, raise resolution (the range "
            "grows with it) or use float64.",
            rows,
        )

    def underflow(self, t: float, rows: Sequence[int] = ()) -> SolveError:
        direction = " in the backward pass" if self.backward else ""
        return SolveError(
            "The state is turning non-finite, or the field is too stiff: no step is short enough "
            f"at t={self._shown(t)}{direction} ({self.method}). Check the input and the weights, "
            "loosen rtol and atol, or end earlier.",
            rows,
        )

    def _shown(self, t: float) -> str:
        return f"{self.origin + t:.12g}" if self.origin else f"{t:.6g}"

    def finished(self) -> Stats:
        """After the forward pass."""
        if self.counts is not None:
            self.stats.nfe = float(self.counts.mean()) if len(self.counts) else 0.0
            self.stats.nfe_per_sample = torch.from_numpy(self.counts).to(self.peak.device)
        return self.stats

    def start_backward(self, outputs: Sequence[Tensor]) -> None:
        """From here on evaluations belong to a backward pass, each counted anew."""
        self.backward, self._repeats = True, self._backward
        if outputs := [output for output in outputs if output.grad_fn is not None]:
            torch.autograd.graph.register_multi_grad_hook(outputs, self._count_anew, mode="any")

    def _count_anew(self, _: object) -> None:
        self._backward = self._repeats

    def fail_if(self, failed: Tensor, message: str) -> None:
        """Raise `SolveError` when the running backward pass ends, if `failed` is true."""
        if self._backward_pass != internals.backward_pass_id():
            self._backward_pass, self._failures = internals.backward_pass_id(), {}
            internals.after_backward_pass(self._raise_failures)
        self._failures[message] = failed | self._failures.get(message, False)

    def _raise_failures(self) -> None:
        for message, failed in self._failures.items():
            if not failed.is_meta and failed:
                raise SolveError(message)
