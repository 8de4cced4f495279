"""Counting a solve's evaluations, and turning its failures into errors that name the cure."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from odeformer import internals
from odeformer.integrate.norms import largest
from odeformer.integrate.solution import SolveError, Stats


class Monitor:
    """Watches one solve. Its numbers stay on the device until a pass ends, and are read once.

    Args:
        method: Its name, for messages.
        max_nfe: The most evaluations in a pass, where the grid does not say how many it takes.
        limit: The magnitude that the state must stay below.
    """

    def __init__(
        self, method: str, x0: Tensor, t0: float, max_nfe: int | None, limit: float = math.inf
    ) -> None:
        self.method, self.max_nfe, self.limit = method, max_nfe, limit
        self.stats = Stats()
        self.backward = False
        self.origin = 0.0  # from which the solve counts time
        self.peak = torch.zeros((), dtype=x0.dtype, device=x0.device)
        self._reached = self.peak + t0  # the last time at which all was well
        self._failures: dict[str, Tensor] = {}  # of the running backward pass, by message
        self._backward_pass: int | None = None

    def count(self, t: Tensor) -> None:
        """One more evaluation."""
        if self.backward:
            self.stats.nfe_backward += 1
        else:
            self.stats.nfe += 1
        if self.max_nfe and max(self.stats.nfe, self.stats.nfe_backward) > self.max_nfe:
            direction = "backward" if self.backward else "forward"
            reached = self._shown(float(t.detach()) - self.origin)
            raise SolveError(
                f"The {direction} pass of {self.method} reached the limit of max_nfe="
                f"{self.max_nfe} evaluations at t={reached}. Loosen rtol and atol, "
                "or raise max_nfe." + " Or use gradient='checkpoint'." * self.backward
            )

    def record(self, t: float, x: Tensor) -> None:
        self.peak = self.peak.maximum(largest(x))
        self._reached = torch.where(self.peak < self.limit, t, self._reached)

    def check(self) -> None:
        """Raise if any state so far was out of bounds."""
        if torch.compiler.is_compiling():
            message = "The solve's state is non-finite or out of range."
            internals.assert_in_graph(self.peak < self.limit, message)
            return
        if self.peak.is_meta or (peak := internals.largest_value(self.peak)) < self.limit:
            return
        where = f"t={self._shown(internals.largest_value(self._reached))} ({self.method})"
        if not math.isfinite(peak):
            raise SolveError(
                f"The state became non-finite (NaN or infinite) after {where}. Check the input and "
                "the weights; in training, lower the learning rate; or take shorter steps."
            )
        raise SolveError(
            f"The state left {self.method}'s range of ±{self.limit:g} after {where}, where its "
            "steps can no longer be undone exactly. Scale the state down, take more steps, raise "
            "resolution (the range grows with it) or use float64."
        )

    def underflow(self, t: float) -> SolveError:
        direction = " in the backward pass" if self.backward else ""
        return SolveError(
            "The state is turning non-finite, or the field is too stiff: the step size shrank to "
            f"nothing at t={self._shown(t)}{direction} ({self.method}). Check the input and the "
            "weights, loosen rtol and atol, or end earlier."
        )

    def _shown(self, t: float) -> str:
        return f"{self.origin + t:.12g}" if self.origin else f"{t:.6g}"

    def start_backward(self, outputs: Sequence[Tensor]) -> None:
        """From here on evaluations belong to a backward pass, each counted from zero."""
        self.backward = True
        if outputs := [output for output in outputs if output.grad_fn is not None]:
            torch.autograd.graph.register_multi_grad_hook(outputs, self._count_anew, mode="any")

    def _count_anew(self, _: object) -> None:
        self.stats.nfe_backward = 0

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
