"""A field as a solve sees it: bound once, with all that it reads."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from odeformer import internals
from odeformer.errors import UsageError
from odeformer.integrate.noise import DropoutMasks, Noise
from odeformer.integrate.rows import Batch, RowTimes, Select, rows_of_each

_LEFT = (
    "Under per_sample, some samples had left the batch. A tensor with a row for each sample leaves "
    "with them only if it is in args=, or is a keyword of the transformer's call."
)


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
        dropout: The masks of our own dropout.
        noise: What makes a user's code draw the same random numbers in each evaluation.
        select: From `args`, those of some of the samples.
        batch: Serves the evaluations in which samples have times of their own.
        origin: Is added to each time, before `bounds` apply.
        time_dtype: That in which `function` takes t, if not the state's.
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
    dropout: DropoutMasks | None = None
    noise: Noise | None = None
    compiler: Compiler | None = None
    select: Select = rows_of_each
    batch: Batch | None = None
    origin: float = 0.0
    time_dtype: torch.dtype | None = None
    bounds: tuple[float, float] = (-math.inf, math.inf)
    count: Callable[[Any], None] | None = None
    _writes: bool | None = None  # whether `function` changes x in place; None until it has run

    def __call__(self, t: Any, x: Tensor, args: tuple[Any, ...] | None = None) -> Tensor:
        """`t` is a number, a 0-d tensor or `RowTimes`. Only `_for_rows` gives `args`."""
        if args is None:
            if self.count is not None:
                self.count(t)
            if isinstance(t, RowTimes):
                return self._for_rows(t, x)
            args = self.args
        t, given = self.time(t, x), x if x.dtype == self.dtype else x.to(self.dtype)
        if self.dropout is not None:
            self.dropout.restore()
        compiled = self.compiler is not None and not torch.compiler.is_compiling()
        function = self._compiled if compiled else self.function
        if self.built_in:
            value = function(t, given, *args)
        elif self.noise is None:
            value = self._guarded(function, t, given, args)
        else:
            value = self.noise.call(partial(self._guarded, function, t, given, args), compiled)
        return value if value.dtype == x.dtype else value.to(x.dtype)

    def _for_rows(self, t: RowTimes, x: Tensor) -> Tensor:
        batch, rows = self.batch, t.rows
        assert batch is not None
        if rows.all:
            return self(t.values, x, self.args)
        if t.padded is None:  # a smaller batch would give a sample other random numbers
            t.padded = not batch.leaves or not (self.noise is None or self.noise.draws is False)
        if t.padded:
            return rows.take(self(*batch.padded(t, x), self.args))
        if self.dropout is not None:
            self.dropout.restore()
        try:
            return self(t.values, x, batch.selected(self.select, self.args, rows))
        except (RuntimeError, UsageError) as error:
            error.add_note(_LEFT)
            raise

    def _guarded(self, function: Callable[..., Tensor], t: Tensor, x: Tensor, args: Any) -> Tensor:
        """A user's code may write into x, or into the tensor that it returned before."""
        if not internals.counts_changes(x):
            value = function(t, x.clone(), *args)
        else:
            given = x if self._writes is False else x.clone()
            before = internals.version(given)
            value = function(t, given, *args)
            self._writes = internals.version(given) != before or bool(self._writes)
            if self._writes and given is x:
                raise UsageError(
                    "f(t, x) changed x in place, which it had not done in its first evaluation. "
                    "Work on x.clone()."
                )
        if not isinstance(value, Tensor) or value.shape != x.shape:
            got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise UsageError(
                f"f(t, x) must return a tensor of the state's shape {tuple(x.shape)}, not {got}."
            )
        return value.clone()

    def time(self, t: float | Tensor | np.ndarray, like: Tensor) -> Tensor:
        (low, high), dtype = self.bounds, self.time_dtype or like.dtype
        # MPS has no float64, but takes a single number from the host.
        device = "cpu" if like.is_mps and dtype == torch.float64 else like.device
        if isinstance(t, np.ndarray):
            return torch.from_numpy(np.minimum(np.maximum(t, low), high)).to(device, dtype)
        if not isinstance(t, Tensor):
            return torch.full((), min(max(t + self.origin, low), high), dtype=dtype, device=device)
        if self.time_dtype is not None:
            t = t.to(device).to(dtype) + self.origin
        return t.clamp(low, high)

    def release(self) -> None:
        """It will not be evaluated for a while."""
        if self.dropout is not None:
            self.dropout.release()

    @property
    def may_draw(self) -> bool:
        """Whether two evaluations could draw different random numbers."""
        return not self.built_in and (self.noise is None or self.noise.draws is False)

    def _compiled(self, t: Tensor, x: Tensor, *args: Any) -> Tensor:
        """Every evaluation hands in the same kind of tensor, so one compiled graph serves them."""
        assert self.compiler is not None
        training = torch.is_grad_enabled() and any(each.requires_grad for each in self.inputs)
        if training and not x.requires_grad:
            x = x.detach().requires_grad_()
        return self.compiler(self.function, t, x.contiguous(), *args)


class Problem:
    """A field over a whole solve.

    Attributes:
        breaks: The times where one bound field gives way to the next.
        latest: The field stays as it is at this time.
        real: Broadcasts to the state; false for entries that norms and integrals ignore.
        origin: Where times are far from zero, the grid counts them from this one.
        batch: Where samples have times of their own, what its fields need for that.
        sharded: Whether `fully_shard` was applied to any module whose weights it reads.
    """

    breaks: tuple[float, ...] = ()
    latest: float = math.inf
    real: Tensor | None = None
    origin: float | None = None
    batch: Batch | None = None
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
