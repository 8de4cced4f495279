"""Muon (Jordan et al., 2024) and AdamW as one optimiser, so that Lightning drives it unaided."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from odeformer.integrate.sharding import is_shard, shard_like, whole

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

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                if weights := [p for p in group["params"] if p.grad is not None]:
                    (self._muon if group["muon"] else self._adamw)(weights, group)
        return loss

    def _muon(self, weights: list[Any], group: dict[str, Any]) -> None:
        alike = defaultdict(list)
        for weight in weights:
            state = self.state[weight]
            if not state:
                state["momentum"] = torch.zeros_like(weight)
            momentum = state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
            pair = weight, weight.grad.lerp(momentum, _MOMENTUM)  # Nesterov's look ahead
            wide = pair if weight.shape[0] <= weight.shape[1] else (pair[0].T, pair[1].T)
            alone = is_shard(weight) and id(weight)  # so that only one matrix is whole at a time
            alike[wide[0].shape, weight.dtype, weight.device, alone].append(wide)
        for (shape, *_), pairs in alike.items():
            matrices, directions = zip(*pairs, strict=True)
            rate = group["lr"] * _ADAMW_SIZE * math.sqrt(shape[1])
            updates = orthogonalised(tuple(map(whole, directions)))
            for matrix, update in zip(matrices, map(shard_like, updates, matrices), strict=True):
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


def orthogonalised(matrices: tuple[Tensor, ...]) -> Tensor:
    """Wide matrices of one shape, stacked, with every singular value pushed towards 1."""
    x = torch.stack(matrices)
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    if x.is_cuda and x.dtype == torch.float32 and torch.cuda.is_bf16_supported(False):
        x = x.bfloat16()
    a, b, c = _QUINTIC
    zero = x.new_zeros(len(x), x.shape[1], x.shape[1])
    with torch.autocast(x.device.type, enabled=False):
        for _ in range(_ITERATIONS):  # X ← aX + (bG + cG²)X, with G = XXᵀ
            gram = torch.baddbmm(zero, x, x.mT, beta=0)
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
