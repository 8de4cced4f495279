"""The settings that shape a block."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from odeformer import checks

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "relu": F.relu,
}
NORMS = ("layer", "rms", "none")


@dataclass(frozen=True, kw_only=True)
class BlockConfig:
    dim: int
    heads: int
    depth: int
    time_conditioning: bool
    cross_attention: bool
    mlp_ratio: float
    activation: str
    norm: str
    norm_eps: float
    first_layer: bool = False  # of a model with a weight set per layer

    def __post_init__(self) -> None:
        for name in ("dim", "heads", "depth"):
            checks.whole(name, getattr(self, name))
        if self.dim % self.heads:
            raise ValueError(
                f"dim={self.dim} is not divisible by heads={self.heads}. Change one of them."
            )
        checks.positive("mlp_ratio", self.mlp_ratio)
        checks.positive("norm_eps", self.norm_eps)
        checks.one_of("activation", self.activation, ACTIVATIONS)
        checks.one_of("norm", self.norm, NORMS)
