"""Keeping only the states, and recomputing each evaluation in the backward pass."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from odeformer.integrate.field import Function
from odeformer.integrate.solution import SolveError


def checkpointed(f: Function) -> Function:
    if torch.compiler.is_compiling():
        return lambda t, x: checkpoint(f, t, x, use_reentrant=False)

    def evaluate(t: Tensor, x: Tensor) -> Tensor:
        first: Tensor | None = None

        def repeatable(t: Tensor, x: Tensor) -> Tensor:
            nonlocal first
            value = f(t, x)
            size = torch.linalg.vector_norm(value.detach())
            if first is None:
                first = size
            elif (size - first).abs() > 1e-5 * first:  # some GPU kernels differ by rounding
                raise SolveError(
                    f"The field did not repeat its own result at t={float(t):.6g}, so "
                    "gradient='checkpoint' would be wrong. Keep it free of state that changes "
                    "between the forward and the backward pass, or use gradient='backprop'."
                )
            return value

        return checkpoint(repeatable, t, x, use_reentrant=False, early_stop=False)

    return evaluate
