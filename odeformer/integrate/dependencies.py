"""The tensors behind a field, for the gradient modes that keep no graph of the solve."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from odeformer.errors import UsageError
from odeformer.integrate.field import Function


class Dependencies:
    """Holds a field to its list of tensors, so that none loses its gradient in silence."""

    def __init__(self, params: Sequence[Tensor], mode: str) -> None:
        self.params = list(params)
        self.mode = mode
        self._used: set[int] = set()
        self._leaves = {id(p): n for n, p in enumerate(params) if p.grad_fn is None}
        self._derived = {(p.grad_fn, p.output_nr): n for n, p in enumerate(params) if p.grad_fn}

    def evaluate(self, f: Function, t: Tensor, x: Tensor) -> Tensor:
        """`f(t, x)` without a graph, after a look at the graph that it would have.

        Grad mode is on, as in the backward pass, because some kernels differ without it.
        """
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            value = f(t, x)
            edges: list[Any] = [(value.view_as(value).grad_fn, 0)]
        seen = set()
        while edges:
            edge = edges.pop()
            node = edge[0]
            if edge in self._derived:
                self._used.add(self._derived[edge])
            elif node is not None and node not in seen:
                seen.add(node)
                edges.extend(node.next_functions)
                if not node.next_functions and hasattr(node, "variable") and node.variable is not x:
                    self._use(node.variable)
        return value.detach()

    def _use(self, leaf: Tensor) -> None:
        if id(leaf) not in self._leaves:
            raise UsageError(
                f"The field depends on a tensor of shape {tuple(leaf.shape)} that needs a "
                f"gradient but is not in params, so gradient={self.mode!r} would give it none. "
                "List it in params, or detach it."
            )
        self._used.add(self._leaves[id(leaf)])

    def only_used(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """As under backprop, a tensor that the field never used gets None rather than zeros."""
        return [grad if n in self._used else None for n, grad in enumerate(grads)]

    @contextmanager
    def backward_pass(self) -> Iterator[None]:
        """Stop gradients at each listed tensor.

        If one derives from another, the outer pass carries its gradient on; doing so here too
        would count it twice.
        """
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"gradient={self.mode!r} has no second derivative, so it cannot run with "
                "create_graph=True. Use gradient='backprop' or 'checkpoint'."
            )
        with ExitStack() as hooks:
            for node, output in self._derived:
                hooks.enter_context(node.register_prehook(partial(_without, output)))
            yield

    def pull_back(
        self, outputs: Sequence[Tensor], cotangents: Sequence[Tensor], x: Tensor
    ) -> tuple[Tensor | None, ...]:
        """The vector-Jacobian product in `x` and then in each listed tensor."""
        if not outputs[0].requires_grad:
            return (None,) * (1 + len(self.params))
        # The graph is kept because part of it may lie outside the field and be needed again.
        return torch.autograd.grad(
            outputs, [x, *self.params], cotangents, allow_unused=True, retain_graph=True
        )


def _without(index: int, grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(None if n == index else grad for n, grad in enumerate(grads))
