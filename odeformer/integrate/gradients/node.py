"""What the modes share that keep no graph of the solve."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from odeformer import internals
from odeformer.errors import UsageError
from odeformer.integrate.field import BoundField
from odeformer.integrate.gradients.replay import Replay
from odeformer.integrate.methods.base import State
from odeformer.integrate.solution import SolveError

if TYPE_CHECKING:
    from odeformer.integrate.solver import Solver

Grads = Sequence[Tensor | None]
# From the kept tensors and the gradients in the end state, to those in the start and in `used`.
Backward = Callable[[Sequence[Tensor], Grads], Grads]


class Node:
    """A segment as one node of autograd's graph.

    It holds the field to its list of inputs, so that no gradient is lost in silence. For that,
    and because some kernels differ without it, every evaluation runs in grad mode.

    Attributes:
        inputs: The tensors that the field may read and that need a gradient.
        used: Those that it did read, once the node is linked.
    """

    def __init__(self, field: BoundField, start: State, solver: "Solver") -> None:
        self.field, self.start, self.replay = field, start, Replay(field)
        # `checkpoint` asks for no list of tensors, with a limit as without.
        self.finds_inputs = solver.gradient == "checkpoint"
        if self.finds_inputs:
            self.name, self.cure = f"checkpoints={solver.checkpoints}", "set checkpoints=None"
        else:
            self.name, self.cure = f"gradient={solver.gradient!r}", "use gradient='checkpoint'"
        self.inputs: list[Tensor] = []
        self.used: list[Tensor] = []
        self._read: set[int] = set()  # places in `inputs`
        self._inspected = False
        self._adopt(field.inputs)

    def slope(self, t: float | Tensor, x: Tensor) -> Tensor:
        """f(t, x) without a graph, in either pass."""
        with torch.enable_grad():
            if self.replay.sealed or (self.field.built_in and self._inspected):
                return self.slope_with_graph(t, leaf(x)).detach()
            x = _RefuseGradient.apply((self.name, self.cure), leaf(x), *self.start, *self.inputs)
            with _Reads(x, self._adopt) if self._searches else nullcontext():
                slope = self.field(t, x)
            self._inspect(slope, x)
        return slope.detach()

    def slope_with_graph(self, t: float | Tensor, x: Tensor) -> Tensor:
        with self.field.precision.restore():
            return self.field(t, x)

    def link(self, end: State, kept: Sequence[Tensor], backward: Backward) -> State:
        """The end, as a function of the start and of the inputs that were used."""
        self.replay.seal()
        self.field.release()
        self.used = [self.inputs[n] for n in sorted(self._read)]
        start, self.start = self.start, ()  # whose graph may lead back to the mode, and so here
        pull = partial(self._backward, backward)
        return _Linked.apply(pull, detached(end), kept, len(start), *start, *self.used)

    def _backward(self, backward: Backward, kept: Sequence[Tensor], grads: Grads) -> Grads:
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"{self.name} has no second derivative, so it cannot run with create_graph=True. "
                f"Use gradient='backprop', or {self.cure}."
            )
        with self.replay.restored(), _isolated(self.inputs):
            found = backward(kept, grads)
        self.field.release()
        return found

    @property
    def _searches(self) -> bool:
        return self.finds_inputs and not self.field.built_in

    def _adopt(self, tensors: Sequence[Tensor]) -> None:
        """Add them to the inputs, each once: a tensor listed twice would count double."""
        known = {id(x) for x in self.inputs}
        new = {id(x): x for x in tensors if x.requires_grad and id(x) not in known}
        self.inputs += new.values()

    def _inspect(self, slope: Tensor, x: Tensor) -> None:
        """Note which inputs the slope came from, and refuse any other tensor."""
        self._inspected = True
        reached, others = sources(slope, [*self.inputs, x])
        self._read |= reached - {len(self.inputs)}
        if others:
            raise UsageError(
                f"The field depends on a tensor of shape {tuple(others[0].shape)} that needs a "
                f"gradient but is not in params, so {self.name} would give it none. List it in "
                "params; for a transformer, make it a parameter of the block or a keyword of the "
                f"call; or {self.cure}."
            )


def sources(result: Tensor, known: Sequence[Tensor]) -> tuple[set[int], list[Tensor]]:
    """Walk up the graph, but not past a known tensor: the places of those met, and other leaves."""
    derived = {(x.grad_fn, x.output_nr): n for n, x in enumerate(known) if x.grad_fn}
    leaves = {id(x): n for n, x in enumerate(known) if x.grad_fn is None}
    reached, others, seen = set(), [], {None}
    edges: list[Any] = [(result.grad_fn or result.view_as(result).grad_fn, result.output_nr)]
    for edge in edges:  # which grow meanwhile
        if edge in derived:
            reached.add(derived[edge])
        elif (node := edge[0]) not in seen:
            seen.add(node)
            if earlier := node.next_functions:
                edges += earlier
            elif id(source := getattr(node, "variable", None)) in leaves:
                reached.add(leaves[id(source)])
            elif source is not None:
                others.append(source)
    return reached, others


def leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_()


def detached(state: State) -> State:
    return tuple(part.detach() for part in state)


def pull_back(outputs: Sequence[Tensor], grads: Grads, inputs: Sequence[Tensor]) -> Grads:
    """The gradients in `inputs`, from those in `outputs`. None stands for zero on both sides."""
    pairs = [
        (output, grad)
        for output, grad in zip(outputs, grads, strict=True)
        if output.requires_grad and grad is not None
    ]
    if not pairs:
        return [None for _ in inputs]
    outputs, seeds = zip(*pairs, strict=True)
    # The graph is kept because part of it may lie outside the field and be needed again.
    return torch.autograd.grad(outputs, inputs, seeds, allow_unused=True, retain_graph=True)


def accumulate(totals: list[Tensor | None], grads: Grads) -> None:
    for n, (total, grad) in enumerate(zip(totals, grads, strict=True)):
        if grad is not None:
            totals[n] = grad.clone() if total is None else total.add_(grad)


@contextmanager
def _isolated(inputs: Sequence[Tensor]) -> Iterator[None]:
    """For a backward pass inside another, which ends at these tensors.

    The outer pass runs their hooks, and carries a derived one's gradient on. Doing either here too
    would count twice.
    """
    with internals.hooks_muted(inputs), ExitStack() as stops:
        for x in inputs:
            if x.grad_fn is not None:
                stops.enter_context(x.grad_fn.register_prehook(partial(_without, x.output_nr)))
        yield


def _without(index: int, grads: Grads) -> Grads:
    return tuple(None if n == index else grad for n, grad in enumerate(grads))


class _Linked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, pull: Backward, end: State, kept: Sequence[Tensor], width: int, *inputs: Tensor
    ) -> State:
        """The first `width` inputs are the start."""
        ctx.pull, ctx.kept, ctx.inputs = pull, len(kept), len(inputs)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*kept, *inputs[width:])  # so autograd complains if a weight changes
        return end

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(grad is None for grad in grads):
            return (None,) * (4 + ctx.inputs)
        return None, None, None, None, *ctx.pull(ctx.saved_tensors[: ctx.kept], grads)


class _RefuseGradient(torch.autograd.Function):
    """The identity on a state, in the way of any gradient that comes from inside the field."""

    @staticmethod
    def forward(ctx: Any, words: tuple[str, str], x: Tensor, *sources: Tensor) -> Tensor:
        ctx.name, ctx.cure = words
        return x.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise SolveError(
            "The loss uses a tensor from inside the field, such as one that a hook collected. "
            f"{ctx.name} keeps no graph between the steps, so its gradient would be "
            f"wrong. Detach it, or {ctx.cure}."
        )


class _Reads(TorchFunctionMode):
    """Finds the tensors from outside that a user's code reads."""

    def __init__(self, state: Tensor, found: Callable[[list[Tensor]], None]) -> None:
        super().__init__()
        self.state, self.found, self.count = state, found, internals.nodes_made()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling():
            for value in internals.leaves((args, kwargs)):
                if self._from_outside(value):
                    self.found([value])
        return func(*args, **(kwargs or {}))

    def _from_outside(self, value: object) -> bool:
        if not isinstance(value, Tensor) or not value.requires_grad or value is self.state:
            return False
        return not internals.made_since(value, self.count)
