"""A frozen matrix with a low-rank difference that trains (LoRA; Hu et al., 2021)."""

import torch
from torch import Tensor, nn

from odeformer.transformer.layers import Linear
from odeformer.transformer.products import frozen_linear, linear


class Adapted(nn.Module):
    """x·(W + up·down)ᵀ + b, where W may be held in a narrower type. The rank may be 0."""

    def __init__(self, layer: Linear, rank: int, dtype: torch.dtype | None) -> None:
        super().__init__()
        weight = layer.weight.detach()
        outputs, inputs = weight.shape
        # These come first, since a block computes in the type of its first weight.
        start = weight.new_empty(rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5)
        self.down = nn.Parameter(start, requires_grad=rank > 0)
        self.up = nn.Parameter(weight.new_zeros(outputs, rank), requires_grad=rank > 0)
        self.weight = nn.Parameter(weight.to(dtype or weight.dtype), requires_grad=False)
        self.bias = layer.bias
        self.training = layer.training

    def forward(self, x: Tensor) -> Tensor:
        result = frozen_linear(x, self.weight, self.bias)
        if not self.down.shape[0]:
            return result
        return result + linear(linear(x, self.down), self.up)

    def merged(self) -> Linear:
        """An ordinary matrix that computes the same."""
        outputs, inputs = self.weight.shape
        layer = Linear(inputs, outputs, bias=False, device="meta")
        with torch.no_grad(), torch.autocast(self.weight.device.type, enabled=False):
            weight = torch.addmm(self.weight.to(self.up.dtype), self.up, self.down)
        layer.weight, layer.bias = nn.Parameter(weight), self.bias
        return layer
