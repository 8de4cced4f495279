"""Slowing rotary positions down, so that a model reaches past the length that it first knew.

The kinds and their keys are named as in Hugging Face transformers.
"""

import math
from collections.abc import Callable, Mapping
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from odeformer import checks
from odeformer.errors import UsageError

Scaled = tuple[Tensor, float]  # the frequencies, and a factor on queries and on keys


def _linear(frequencies: Tensor, base: float, factor: float) -> Scaled:
    return frequencies / factor, 1.0


def _llama3(
    frequencies: Tensor,
    base: float,
    factor: float,
    original_max_position_embeddings: int,
    low_freq_factor: float,
    high_freq_factor: float,
) -> Scaled:
    """A pair that turned often within the first context keeps its speed."""
    turns = frequencies * (original_max_position_embeddings / math.tau)
    kept = (turns - low_freq_factor) / max(high_freq_factor - low_freq_factor, 1e-9)
    return torch.lerp(frequencies / factor, frequencies, kept.clamp(0, 1)), 1.0


def _yarn(
    frequencies: Tensor,
    base: float,
    factor: float,
    original_max_position_embeddings: int,
    beta_fast: float = 32,
    beta_slow: float = 1,
    attention_factor: float | None = None,
) -> Scaled:
    """Peng et al. (2023): as llama3, but by the pair's number, and with sharper attention."""
    count = frequencies.shape[0]
    fast, slow = [
        count * math.log(original_max_position_embeddings / (turns * math.tau)) / math.log(base)
        for turns in (beta_fast, beta_slow)
    ]
    first, last = max(math.floor(fast), 0), min(math.ceil(slow), 2 * count - 1)
    pairs = torch.arange(count, device=frequencies.device, dtype=frequencies.dtype)
    slowed = ((pairs - first) / (last - first or 1e-3)).clamp(0, 1)
    gain = attention_factor or 1 + math.log(max(factor, 1)) / 10
    return torch.lerp(frequencies, frequencies / factor, slowed), gain


SCALINGS: dict[str, Callable[..., Scaled]] = {"linear": _linear, "llama3": _llama3, "yarn": _yarn}


def scaled(frequencies: Tensor, base: float, scaling: Mapping[str, Any] | None) -> Scaled:
    if scaling is None:
        return frequencies, 1.0
    numbers = {key: value for key, value in scaling.items() if key != "rope_type"}
    return SCALINGS[scaling["rope_type"]](frequencies, base, **numbers)


def check_scaling(name: str, scaling: Any) -> None:
    if not isinstance(scaling, Mapping):
        raise UsageError(f"{name} must be a dict such as {{'rope_type': 'linear', 'factor': 2}}.")
    numbers = dict(scaling)
    checks.one_of(f"rope_type in {name}", kind := numbers.pop("rope_type", None), SCALINGS)
    try:
        signature(SCALINGS[kind]).bind(None, None, **numbers)
    except TypeError as error:
        raise UsageError(f"{name} does not fit rope_type={kind}: {error}.") from None
    for key, value in numbers.items():
        checks.positive(f"{key} in {name}", value)
