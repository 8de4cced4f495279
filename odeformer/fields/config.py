"""The one description of a transformer. Keywords, flags, help and stored files come from it."""

from collections.abc import Callable
from dataclasses import MISSING, dataclass, fields
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.settings import check_settings, setting

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "relu": F.relu,
}


@dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    """A setting marked `live` shapes no weight, so it can be changed on a built transformer."""

    dim: int = setting(MISSING, "The width of a token.", checks.whole)
    heads: int = setting(MISSING, "Attention heads.", checks.whole)
    depth: int = setting(
        MISSING, "The interval's length. One unit is one ordinary layer.", checks.whole, live=True
    )
    block: str | Callable[[int], nn.Module] = setting(
        "parallel", "parallel, sequential, macaron, sas or sas-p."
    )
    weight_sets: int = setting(1, "Sets of weights along the depth, from 1 to depth.", checks.whole)
    basis: str = setting(
        "piecewise",
        "piecewise, one set after another, or smooth, blended in t.",
        partial(checks.one_of, valid=("piecewise", "smooth")),
        live=True,
    )
    time_conditioning: bool = setting(True, "Whether t scales, shifts and gates the branches.")
    sandwich: int = setting(
        0, "Ordinary unshared layers on each side of the solve.", partial(checks.whole, least=0)
    )
    causal: bool = setting(False, "Whether a token sees only itself and earlier ones.", live=True)
    cross_attention: bool = setting(False, "Whether the call takes a context to attend to.")
    mlp_ratio: float = setting(4.0, "The MLP's width, as a multiple of dim.", checks.positive)
    dropout: float = setting(
        0.0,
        "The rate on each branch's output. One mask serves a solve and weight set.",
        checks.fraction,
        live=True,
    )
    activation: str = setting(
        "gelu", f"One of: {', '.join(ACTIVATIONS)}.", partial(checks.one_of, valid=ACTIVATIONS)
    )
    norm: str = setting(
        "layer", "layer, rms or none.", partial(checks.one_of, valid=("layer", "rms", "none"))
    )
    norm_eps: float = setting(1e-5, "The norm's epsilon.", checks.positive)

    def __post_init__(self) -> None:
        check_settings(self)
        if self.dim % self.heads:
            raise UsageError(
                f"dim={self.dim} is not divisible by heads={self.heads}. Change one of them."
            )
        if self.weight_sets > self.depth:
            raise UsageError(
                f"weight_sets must be from 1 to depth={self.depth}, not {self.weight_sets}."
            )
        if isinstance(self.block, nn.Module):
            raise UsageError("block must build the layer, not be one: pass `lambda dim: layer`.")

    def settings(self) -> dict[str, Any]:
        """The keywords that build it again."""
        return {declared.name: getattr(self, declared.name) for declared in fields(self)}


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
