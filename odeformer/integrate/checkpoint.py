"""Keeping only the states, and recomputing each evaluation in the backward pass."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from odeformer.integrate.field import Function
from odeformer.integrate.solution import SolveError


def checkpointed(f: Function) -> Function:
    if torch.compiler.is_compiling():
        return lambda t, x: checkpoint(f, t, x, use_reentrant=False)

    changes: list[Tensor] = []

    def verify() -> None:
        changed = torch.stack(changes).any()
        changes.clear()
        if changed:
            raise SolveError(
                "The field did not repeat its own result, so gradient='checkpoint' would be "
                "wrong. Keep it free of state that changes between the forward and the backward "
                "pass, or use gradient='backprop'."
            )

    def evaluate(t: Tensor, x: Tensor) -> Tensor:
        first: Tensor | None = None

        def repeatable(t: Tensor, x: Tensor) -> Tensor:
            nonlocal first
            value = f(t, x)
            size = torch.linalg.vector_norm(value.detach())
            if first is None:
                first = size
                return value
            changes.append((size - first).abs() > 1e-5 * first)  # some GPU kernels vary by rounding
            if torch._C._current_graph_task_id() < 0:  # someone looks at a saved tensor
                verify()
            elif len(changes) == 1:  # at the end of the backward pass, so that no step waits
                torch.autograd.Variable._execution_engine.queue_callback(verify)
            return value

        return checkpoint(repeatable, t, x, use_reentrant=False, early_stop=False)

    return evaluate
