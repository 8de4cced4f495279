"""Solving again and again from the last state."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from odeformer import checks, internals
from odeformer.errors import UsageError
from odeformer.integrate.sharding import holds_sharded
from odeformer.transformer.scope import tensors_in

# These keywords of ours and of torch's layers have an axis for the batch from so many axes on.
_BATCHED_FROM = {
    "attention_mask": 2,
    "context": 3,
    "context_mask": 2,
    "positions": 2,
    "attention_bias": 4,
    "src_key_padding_mask": 2,
}


class Loop(nn.Module):
    """A round is X ← norm(module(X + inputs)), from X = 0. The loop adds no weights of its own.

    Args:
        module: Any that keeps the shape (batch, tokens, dim), such as an `ODETransformer`.
        norm: By default a layer norm without weights.
    """

    def __init__(self, module: nn.Module, norm: nn.Module | None = None) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise UsageError(f"Loop needs an nn.Module, not a {type(module).__name__}.")
        self.module, self.norm = module, PlainNorm() if norm is None else norm

    def forward(self, inputs: Tensor, state: Tensor | None = None, **keywords: Any) -> Tensor:
        """The state after one more round. The keywords go to the module."""
        return one_round(self.module, self.norm, inputs, state, keywords)

    def run(
        self,
        inputs: Tensor,
        rounds: int,
        halt: Callable[..., Tensor] | None = None,
        *,
        state: Tensor | None = None,
        with_rows: bool = False,
        per_sample: Collection[str] = (),
        shared: Collection[str] = (),
        **keywords: Any,
    ) -> tuple[Tensor, Tensor]:
        """Each sample's last state, and the count of its rounds.

        Args:
            inputs: (batch, tokens, dim).
            rounds: The most that a sample gets.
            halt: Given the states of the samples that still run, a boolean for each. One that
                halts keeps its state and leaves the batch.
            state: To go on from.
            with_rows: Whether `halt` also gets those samples' places in `inputs`.
            per_sample: Keywords of your own whose tensors have a row for each sample.
            shared: Those whose tensors serve all samples.
            **keywords: For the module. If one that neither list names could be of either kind,
                the batch stays whole: the result is the same, but halting saves no time.
        """
        if halt is not None:
            check_halting(self)
        asked = halt if halt is None or with_rows else lambda state, rows: halt(state)
        return run_rounds(self, inputs, rounds, asked, keywords, state, per_sample, shared)


def check_halting(module: nn.Module) -> None:
    if holds_sharded(module):
        raise UsageError(
            "With sharded weights, a device whose samples have all halted would leave the others "
            "waiting. Run a fixed number of rounds, or load the weights into an unsharded model."
        )


class PlainNorm(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:])


def one_round(
    module: Callable[..., Tensor],
    norm: nn.Module,
    inputs: Tensor,
    state: Tensor | None,
    keywords: Mapping[str, Any],
) -> Tensor:
    _check_inputs(inputs)
    if state is not None and getattr(state, "shape", None) != inputs.shape:
        raise UsageError(
            f"state must have the inputs' shape, {tuple(inputs.shape)}, not {_described(state)}. "
            "Give masks by keyword."
        )
    result = module(inputs if state is None else state + inputs, **keywords)
    if getattr(result, "shape", None) != inputs.shape:
        raise UsageError(
            f"A loop's module must keep the shape {tuple(inputs.shape)}, but "
            f"{type(module).__name__} gave {_described(result)}."
        )
    return norm(result)


def run_rounds(
    advance: Callable[..., Tensor],
    inputs: Tensor,
    most: int,
    halt: Callable[[Tensor, Tensor], Tensor] | None,
    keywords: Mapping[str, Any],
    state: Tensor | None = None,
    per_sample: Collection[str] = (),
    shared: Collection[str] = (),
) -> tuple[Tensor, Tensor]:
    """`Loop.run` for any `advance(inputs, state, **keywords)`, with `halt(state, rows)`."""
    checks.whole("rounds", most)
    _check_inputs(inputs)
    rows = torch.arange(len(inputs), device=inputs.device)
    counts = torch.full_like(rows, most)
    batched = _batched_keywords(keywords, len(inputs), per_sample, shared)
    halted: list[tuple[Tensor, Tensor]] = []
    for count in range(1, most + 1):
        state = advance(inputs, state, **keywords)
        running = state[rows] if batched is None else state
        if halt is None:
            continue
        stops = checked_halt(halt(running, rows), len(rows)).to(rows.device)
        if not stops.any():
            continue
        counts[rows[stops]] = count
        if stops.all():
            break
        halted.append((rows[stops], running[stops]))
        stays = ~stops
        rows, running = rows[stays], running[stays]
        if batched is not None:
            inputs, state = inputs[stays], running
            keywords = {**keywords, **{name: _rows_of(keywords[name], stays) for name in batched}}
    if halted:
        places, states = (torch.cat(parts) for parts in zip(*halted, (rows, running), strict=True))
        running = states[places.argsort()]
    return running, counts


def _batched_keywords(
    keywords: Mapping[str, Any], batch: int, per_sample: Collection[str], shared: Collection[str]
) -> list[str] | None:
    """Those with a row for each sample, or None if that cannot be told of one."""
    for name in per_sample:
        checks.one_of("keyword in per_sample", name, keywords)
    batched, unclear = [], False
    for name, value in keywords.items():
        as_long = [tensor.shape[:1] == (batch,) for tensor in tensors_in(value)]
        if name in per_sample:
            if not all(as_long):
                raise UsageError(f"{name} is in per_sample, so it needs {batch} rows, as inputs.")
            batched.append(name)
        elif name in shared or not any(as_long):
            continue
        elif name not in _BATCHED_FROM or not isinstance(value, Tensor):
            unclear = True
        elif value.ndim >= _BATCHED_FROM[name]:
            batched.append(name)
    return None if unclear else batched


def _rows_of(value: Any, stays: Tensor) -> Any:
    return internals.map_tensors(lambda tensor: tensor[stays.to(tensor.device)], value)


def _check_inputs(inputs: Tensor) -> None:
    if not isinstance(inputs, Tensor) or inputs.ndim != 3 or not inputs.is_floating_point():
        raise UsageError(
            f"inputs must be floats of shape (batch, tokens, dim), not {_described(inputs)}. "
            "Embed token ids first."
        )


def checked_halt(stops: Any, count: int) -> Tensor:
    if not isinstance(stops, Tensor) or stops.dtype != torch.bool or stops.shape != (count,):
        raise UsageError(
            f"halt must give a boolean tensor with one entry for each of the {count} samples that "
            f"it is shown, not {_described(stops)}. Those that halted earlier are not shown; "
            "with_rows=True tells it which are."
        )
    return stops


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"
