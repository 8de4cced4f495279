"""Muon (Jordan et al., 2024) and AdamW as one optimiser, so that Lightning drives it unaided."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from odeformer.transformer.products import batched_product

_MOMENTUM = 0.95
_QUINTIC = 3.4445, -4.7750, 2.0315
_ITERATIONS = 5
_ADAMW_SIZE = 0.2  # the usual RMS of AdamW's update, which Muon's is scaled to


class Muon(torch.optim.Optimizer):
    """A group marked `"muon": True` holds matrices for Muon; any other is AdamW's.

    The update is that of `torch.optim.Muon` with `match_rms_adamw`. That one iterates in bf16,
    which most CPUs only emulate, and on one matrix at a time.
    """

    def __init__(
        self, groups: list[dict[str, Any]], lr: float, betas: tuple[float, float], decay: float
    ) -> None:
        # `fused` also tells `load_state_dict` to keep AdamW's step counts on the weights' device.
        defaults = {"lr": lr, "betas": betas, "weight_decay": decay, "muon": False, "fused": True}
        super().__init__(groups, defaults)
        self.orthogonalised = orthogonalised  # a strategy may have its own way

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                if weights := [p for p in group["params"] if p.grad is not None]:
                    (self._muon if group["muon"] else self._adamw)(weights, group)
        return loss

    def _muon(self, weights: list[Any], group: dict[str, Any]) -> None:
        alike = defaultdict(list)  # matrices of one shape are orthogonalised together
        for weight in weights:
            state = self.state[weight]
            if not state:
                state["momentum"] = torch.zeros_like(weight)
            momentum = state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
            matrix, direction = weight, weight.grad.lerp(momentum, _MOMENTUM)  # Nesterov's
            if matrix.shape[0] > matrix.shape[1]:
                matrix, direction = matrix.T, direction.T
            alike[matrix.shape, matrix.dtype, matrix.device].append((matrix, direction))
        for pairs in alike.values():
            matrices, directions = zip(*pairs, strict=True)
            rate = group["lr"] * _ADAMW_SIZE * math.sqrt(matrices[0].shape[1])
            for matrix, update in zip(matrices, self.orthogonalised(directions), strict=True):
                matrix.mul_(1 - group["lr"] * group["weight_decay"]).add_(update, alpha=-rate)

    def _adamw(self, weights: list[Any], group: dict[str, Any]) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight] = {
                    "step": torch.zeros((), dtype=torch.float32, device=weight.device),
                    "exp_avg": torch.zeros_like(weight),
                    "exp_avg_sq": torch.zeros_like(weight),
                }
        states = [self.state[weight] for weight in weights]
        adamw(
            weights,
            [weight.grad for weight in weights],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            fused=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )


def orthogonalised(matrices: Sequence[Tensor]) -> Sequence[Tensor]:
    """Wide matrices of one shape, with every singular value pushed towards 1."""
    x = torch.stack(list(matrices))
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    if x.is_cuda and x.dtype == torch.float32 and torch.cuda.is_bf16_supported(False):
        x = x.bfloat16()
    a, b, c = _QUINTIC
    with torch.autocast(x.device.type, enabled=False):
        for _ in range(_ITERATIONS):  # X ← aX + (bG + cG²)X, with G = XXᵀ
            gram = batched_product(x, x.mT)
            factor = batched_product(gram, gram).mul_(c).add_(gram, alpha=b)
            x = batched_product(factor, x).add_(x, alpha=a)
    return x.unbind()
