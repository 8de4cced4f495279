"""Solving again and again from the last state."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.integrate.sharding import holds_sharded
from odeformer.transformer.halting import checked_halt, described, rows_of, until_halted
from odeformer.transformer.scope import tensors_in

# These keywords of ours and of torch's layers have an axis for the batch from so many axes on.
_BATCHED_FROM = {
    "attention_mask": 2,
    "condition": 2,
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
            f"state must have the inputs' shape, {tuple(inputs.shape)}, not {described(state)}. "
            "Give masks by keyword."
        )
    result = module(inputs if state is None else state + inputs, **keywords)
    if getattr(result, "shape", None) != inputs.shape:
        raise UsageError(
            f"A loop's module must keep the shape {tuple(inputs.shape)}, but "
            f"{type(module).__name__} gave {described(result)}."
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
    _check_inputs(inputs)
    batched = _batched_keywords(keywords, len(inputs), per_sample, shared)
    own = {name: keywords[name] for name in batched or ()}
    running = inputs, own

    def next_round(state: Tensor | None, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        nonlocal running
        if batched is not None and len(rows) < len(running[0]):
            running = rows_of((inputs, own), rows)
        new = advance(running[0], state, **{**keywords, **running[1]})
        if halt is None:
            return new, None
        stops = halt(new[rows] if batched is None else new, rows)
        return new, checked_halt(stops, len(rows)).to(rows.device)

    rows = torch.arange(len(inputs), device=inputs.device)
    return until_halted(next_round, rows, most, state, whole=batched is None)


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


def _check_inputs(inputs: Tensor) -> None:
    if not isinstance(inputs, Tensor) or inputs.ndim != 3 or not inputs.is_floating_point():
        raise UsageError(
            f"inputs must be floats of shape (batch, tokens, dim), not {described(inputs)}. "
            "Embed token ids first."
        )
