"""Stacks that each take tokens (batch, tokens, dim) through the same number of layers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
import torchdiffeq
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import odeformer as of

_OF_TEXT_TASKS = {"rotary": 10000, "activation": "relu2", "convolution": 3}


@dataclass(frozen=True)
class Shape:
    batch: int
    tokens: int
    dim: int
    heads: int
    steps: int = 12


def _layer(shape: Shape) -> nn.TransformerEncoderLayer:
    return nn.TransformerEncoderLayer(
        shape.dim, shape.heads, 4 * shape.dim, 0.0, "gelu", batch_first=True, norm_first=True
    )


def _encoder(shape: Shape) -> nn.TransformerEncoder:
    return nn.TransformerEncoder(_layer(shape), shape.steps, enable_nested_tensor=False)


def _timm(shape: Shape) -> nn.Module:
    blocks = [Block(shape.dim, shape.heads, qkv_bias=True) for _ in range(shape.steps)]
    return nn.Sequential(*blocks)


class Checkpointed(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.layers = _encoder(shape).layers

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        return x


class Glue(nn.Module):
    """One layer handed to torchdiffeq by hand."""

    def __init__(self, adjoint: bool, shape: Shape) -> None:
        super().__init__()
        self.layer, self.steps, self.adjoint = _layer(shape), shape.steps, adjoint

    def field(self, t: Tensor, x: Tensor) -> Tensor:
        return self.layer(x) - x

    def forward(self, x: Tensor) -> Tensor:
        odeint = torchdiffeq.odeint
        if self.adjoint:
            odeint = partial(torchdiffeq.odeint_adjoint, adjoint_params=list(self.parameters()))
        ends = torch.tensor([0.0, self.steps], device=x.device)
        return odeint(self.field, x, ends, method="euler", options={"step_size": 1.0})[-1]

    def compile(self) -> None:
        self.layer.compile()


def _ours(block: str, gradient: str, shape: Shape) -> nn.Module:
    solver = of.Solver("leapfrog" if gradient == "reversible" else "euler", gradient=gradient)
    settings = _OF_TEXT_TASKS if block == "tasks" else {"block": block}
    return of.ODETransformer(shape.dim, shape.heads, shape.steps, solver=solver, **settings)


CONTENDERS: dict[str, Callable[[Shape], nn.Module]] = {
    "encoder": _encoder,
    "encoder, checkpointed": Checkpointed,
    "timm": _timm,
    "glue, odeint": partial(Glue, False),
    "glue, odeint_adjoint": partial(Glue, True),
} | {
    f"{block}, {gradient}": partial(_ours, block, gradient)
    for block in ("parallel", "tasks", "sequential", "macaron", "sas", "sas-p")
    for gradient in ("backprop", "checkpoint", "adjoint", "reversible")
    if "sas" not in block or gradient in ("backprop", "checkpoint")
}

# These differ in how they are run.
SWITCHED, IN_BF16 = "encoder, oneDNN", ("encoder, bf16", "tasks, backprop, bf16")
CONTENDERS |= {name: CONTENDERS[name.rpartition(",")[0]] for name in (SWITCHED, *IN_BF16)}


@contextmanager
def torchs_switch() -> Iterator[None]:
    """It sends torch's products to oneDNN, which may round to bf16 where that is faster."""
    setting = torch.backends.mkldnn.matmul
    before, setting.fp32_precision = setting.fp32_precision, "bf16"
    try:
        yield
    finally:
        setting.fp32_precision = before


def useful_flops(name: str, shape: Shape) -> int:
    """The products of one forward and backward pass. Recomputing counts as no useful work."""
    squares = {"macaron": 20, "sas": 10, "sas-p": 10}.get(name.partition(",")[0], 12)
    per_token = squares * shape.dim**2 + 2 * shape.tokens * shape.dim
    return 6 * per_token * shape.batch * shape.tokens * shape.steps
