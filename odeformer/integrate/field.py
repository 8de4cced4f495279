"""A field as a solve sees it: bound once, with all that it reads."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from odeformer import internals
from odeformer.errors import UsageError
from odeformer.integrate.noise import Noise


class Precision:
    """The autocast state at one moment, to be restored in a backward pass, which has none."""

    def __init__(self, device: torch.device) -> None:
        self.device = "cpu" if device.type == "meta" else device.type
        self.enabled = torch.is_autocast_enabled(self.device)
        self.dtype = torch.get_autocast_dtype(self.device)

    def restore(self) -> AbstractContextManager[Any]:
        if not self.enabled and not torch.is_autocast_enabled(self.device):
            return nullcontext()
        # With the cache, the gradients of all evaluations would be summed in low precision.
        return torch.autocast(self.device, self.dtype, self.enabled, cache_enabled=False)


class Compiler:
    """Calls a function through one `torch.compile`, which is set up on first use."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = options
        self._graph: Any = None

    def __call__(self, function: Callable[..., Any], *args: Any) -> Any:
        if self._graph is None:
            self._graph = internals.compile_reusable(_call, self.options)
        result = self._graph(function, *args)
        if self.options.get("mode") in ("reduce-overhead", "max-autotune"):
            return internals.map_tensors(Tensor.clone, result)  # a CUDA graph reuses its outputs
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiler, (self.options,)


def _call(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


@dataclass(kw_only=True)
class BoundField:
    """f(t, x) = `function(t, x, *args)`, smooth on the piece of the grid that it serves.

    Attributes:
        inputs: The tensors that it reads besides t and x, as far as they could need a gradient.
        module: What holds its weights, if anything does.
        dtype: That in which `function` takes x.
        built_in: Whether only our own code runs, which has no effects and always the same inputs.
        noise: What makes each evaluation draw the same random numbers.
        bounds: `function` sees no time outside them.
        count: Called with the time of each evaluation.
    """

    function: Callable[..., Tensor]
    args: tuple[Any, ...] = ()
    inputs: Sequence[Tensor]
    module: nn.Module | None
    dtype: torch.dtype
    precision: Precision
    built_in: bool = False
    noise: Noise | None = None
    compiler: Compiler | None = None
    bounds: tuple[float, float] = (-math.inf, math.inf)
    count: Callable[[Tensor], None] | None = None

    def __call__(self, t: float | Tensor, x: Tensor) -> Tensor:
        t, given = self.time(t, x), x if x.dtype == self.dtype else x.to(self.dtype)
        if self.count is not None:
            self.count(t)
        with nullcontext() if self.noise is None else self.noise.repeated():
            if self.compiler is None or torch.compiler.is_compiling():
                value = self.function(t, given, *self.args)
            else:
                value = self.compiler(self.function, t, self._uniform(given), *self.args)
        if not isinstance(value, Tensor) or value.shape != x.shape:
            got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise UsageError(
                f"f(t, x) must return a tensor of the state's shape {tuple(x.shape)}, not {got}."
            )
        return value if value.dtype == x.dtype else value.to(x.dtype)

    def time(self, t: float | Tensor, like: Tensor) -> Tensor:
        low, high = self.bounds
        if isinstance(t, Tensor):
            return t.clamp(low, high)
        return torch.full((), min(max(t, low), high), dtype=like.dtype, device=like.device)

    @property
    def may_draw(self) -> bool:
        """Whether two evaluations could draw different random numbers."""
        return not self.built_in and self.noise is None

    def _uniform(self, x: Tensor) -> Tensor:
        """Every evaluation hands in the same kind of tensor, so one compiled graph serves them."""
        training = torch.is_grad_enabled() and any(each.requires_grad for each in self.inputs)
        if training and not x.requires_grad:
            x = x.detach().requires_grad_()
        return x.contiguous()


class Problem:
    """A field over a whole solve.

    Attributes:
        breaks: The times where one bound field gives way to the next.
        latest: The field stays as it is at this time.
        real: Broadcasts to the state; false for entries that norms and integrals ignore.
        sharded: Whether `fully_shard` was applied to any module whose weights it reads.
    """

    breaks: tuple[float, ...] = ()
    latest: float = math.inf
    real: Tensor | None = None
    sharded = False

    def bind(self, t: float, x: Tensor) -> BoundField:
        """The field that holds around `t`, for states like `x`."""
        raise NotImplementedError

    def modules_at(self, t: float) -> list[nn.Module]:
        """The modules whose weights that field reads."""
        return []


class FieldModule(nn.Module):
    """A module f(t, x) that can tell a solve more about itself."""

    def problem(self, x: Tensor, params: Sequence[Tensor]) -> Problem:
        """`params` are further tensors that its code may read."""
        raise NotImplementedError
