"""One evaluation of a block, eager or compiled.

The time is a tensor and the loop over steps stays outside, so one graph serves every method,
step count and gradient mode.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from odeformer.fields.scope import Scope

Evaluate = Callable[[nn.Module, dict[str, Tensor] | None, Tensor, Tensor, Scope], Tensor]
_GRAPHS = 64  # all blocks share one function, so torch's limit of 8 would soon be reached


def evaluate(
    block: nn.Module, weights: dict[str, Tensor] | None, t: Tensor, x: Tensor, scope: Scope
) -> Tensor:
    """With the block's own weights, unless others are given."""
    if weights is None:
        return block(t, x, scope)
    return torch.func.functional_call(block, weights, (t, x, scope))


def compiled(options: Mapping[str, Any]) -> Evaluate:
    """`options` are those of `torch.compile`."""
    graph = torch.compile(evaluate, **options)

    def run(
        block: nn.Module, weights: dict[str, Tensor] | None, t: Tensor, x: Tensor, scope: Scope
    ) -> Tensor:
        with (
            torch._dynamo.config.patch(recompile_limit=_GRAPHS),
            # A graph that reuses its saved tensors' memory could not be kept for a second pass.
            torch._functorch.config.patch(donated_buffer=False),
        ):
            # One layout, or the backward pass could meet another graph than the forward pass.
            value = graph(block, weights, t, x.contiguous(), scope)
        if metadata := getattr(getattr(value.grad_fn, "_forward_cls", None), "metadata", None):
            metadata.bw_donated_idxs = []  # torch would take its None for reused memory
        return value

    return run
