"""The one description of a transformer. Keywords, flags, help and stored files come from it."""

from collections.abc import Callable
from dataclasses import MISSING, dataclass, fields
from functools import partial
from typing import Any, Literal

from torch import nn

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.settings import check_settings, setting
from odeformer.transformer.activations import ACTIVATIONS
from odeformer.transformer.scaling import check_scaling

NEAR_BLOCKS = ("near", "near-attention")
OF_ATTENTION = ("rotary", "kv_heads", "head_dim", "qk_norm", "convolution")


def _check_window(name: str, value: Any) -> None:
    if isinstance(value, list | tuple):
        checks.grid_size(name, value)
    else:
        checks.whole(name, value, least=2)


def square(settings: dict[str, Any]) -> dict[str, Any]:
    """For a model of grids, whose convolution has a weight for each cell of its window."""
    size = settings.get("convolution")
    return settings | {"convolution": [size, size]} if type(size) is int and size > 1 else settings


@dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    """A setting marked `live` shapes no weight, so it can be changed on a built transformer.

    One marked `built_in` is refused with a user's own block.
    """

    dim: int = setting(MISSING, "The width of a token.", checks.whole)
    heads: int = setting(MISSING, "Attention heads.", checks.whole)
    depth: int = setting(
        MISSING, "The interval's length. One unit is one ordinary layer.", checks.whole, live=True
    )
    block: str | Callable[[int], nn.Module] = setting(
        "parallel",
        "parallel, sequential, macaron, post-norm, sas, sas-p, bounded, near or near-attention.",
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
    condition_dim: int | None = setting(
        None,
        "The width of the call's condition, which acts on each branch as t does.",
        checks.whole,
    )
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
    rotary: float | None = setting(
        None, "The base of rotary positions, such as 10000.", checks.positive, built_in=True
    )
    rotary_scaling: dict[str, Any] | None = setting(
        None,
        "Slows the rotation: a rope_type of linear, llama3 or yarn, with transformers' keys.",
        check_scaling,
        built_in=True,
    )
    kv_heads: int | None = setting(
        None, "Heads of keys and values; by default, heads.", checks.whole, built_in=True
    )
    head_dim: int | None = setting(
        None, "A head's width; by default, dim // heads.", checks.whole, built_in=True
    )
    qk_norm: bool = setting(False, "Whether queries and keys are normalised.", built_in=True)
    bias: bool | Literal["qkv"] | None = setting(
        None,
        "Whether the matrices have biases, or qkv for those alone; by default, as suits the block.",
        built_in=True,
    )
    layer_scale: bool = setting(
        False, "Whether each branch's output has a learned gain per feature.", built_in=True
    )
    zero_init: bool = setting(False, "Whether output matrices start at zero.", built_in=True)
    convolution: int | list[int] | None = setting(
        None,
        "The size of a depthwise convolution over neighbouring tokens, or [rows, columns].",
        _check_window,
        built_in=True,
    )
    edge_kinds: int | None = setting(
        None,
        "For near blocks, the kinds of neighbour: by default 2, for a sequence. A grid has 4.",
        checks.whole,
    )

    def __post_init__(self) -> None:
        check_settings(self)
        if isinstance(self.convolution, tuple):  # as it is stored
            object.__setattr__(self, "convolution", list(self.convolution))
        self._check_near()
        if self.dim % self.heads and self.head_dim is None:
            raise UsageError(
                f"dim={self.dim} is not divisible by heads={self.heads}. Change one of them."
            )
        if self.heads % self.key_heads:
            raise UsageError(
                f"kv_heads={self.kv_heads} does not divide heads={self.heads}. Choose one of: "
                f"{', '.join(str(n) for n in range(1, self.heads + 1) if self.heads % n == 0)}."
            )
        if self.rotary is not None and self.head_width % 2:
            raise UsageError(
                f"rotary turns pairs of numbers, but a head is {self.head_width} wide. "
                "Set an even head_dim, or change dim or heads."
            )
        if self.rotary_scaling is not None and not (self.rotary or 0) > 1:
            raise UsageError("rotary_scaling needs rotary, such as 10000.")
        if isinstance(self.bias, str):
            checks.one_of("bias", self.bias, ("qkv",))
        for declared in fields(self) if callable(self.block) else ():
            if "built_in" in declared.metadata and getattr(self, declared.name) != declared.default:
                raise UsageError(
                    f"{declared.name} shapes the built-in blocks, so your own would ignore it. "
                    "Leave it out, and build that into the block."
                )
        if self.weight_sets > self.depth:
            raise UsageError(
                f"weight_sets must be from 1 to depth={self.depth}, not {self.weight_sets}."
            )
        if isinstance(self.block, nn.Module):
            raise UsageError("block must build the layer, not be one: pass `lambda dim: layer`.")

    def _check_near(self) -> None:
        if self.block not in NEAR_BLOCKS:
            if self.edge_kinds is not None:
                raise UsageError("edge_kinds is for block='near' or 'near-attention'.")
            return
        for name in ("causal", *(OF_ATTENTION if self.block == "near" else ())):
            if getattr(self, name):
                raise UsageError(f"block={self.block!r} cannot take {name}. Leave it out.")

    @property
    def kinds_of_edge(self) -> int:
        return self.edge_kinds or 2

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.dim // self.heads

    def settings(self) -> dict[str, Any]:
        """The keywords that build it again."""
        return {declared.name: getattr(self, declared.name) for declared in fields(self)}
