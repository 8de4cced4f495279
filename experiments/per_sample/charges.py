"""Systems of five charged bodies. A body's state is its position and its velocity."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BODIES, SOFTENING = 5, 0.05
Law = Callable[[Tensor], Tensor]  # from a pair's distance and charges, the force times (r + 0.1)²


class Charges(nn.Module):
    """It counts the systems that it is evaluated for."""

    def __init__(self, law: Law) -> None:
        super().__init__()
        self.law, self.evaluations = law, 0
        self.others = (torch.arange(BODIES)[:, None] + torch.arange(1, BODIES)) % BODIES

    def forward(self, t: Tensor, x: Tensor, charges: Tensor) -> Tensor:
        self.evaluations += len(x)
        position, velocity = x.chunk(2, -1)
        apart = position[:, :, None] - position[:, self.others]
        r = (apart.square().sum(-1, keepdim=True) + SOFTENING**2).sqrt()
        pair = torch.cat([r.log(), charges[:, :, None].expand_as(r), charges[:, self.others]], -1)
        force = self.law(pair) * apart / (r * (r + 0.1) ** 2)
        return torch.cat([velocity, force.sum(2)], -1)


def coulomb(pair: Tensor) -> Tensor:
    log_r, own, other = pair.chunk(3, -1)
    return own * other * (1 + 0.1 * (-log_r).exp()) ** 2


def learned_law() -> nn.Module:
    """An MLP that is fitted to `coulomb`, and so costs what a trained model's field does."""
    torch.manual_seed(0)
    law = nn.Sequential(nn.Linear(3, 48), nn.SiLU(), nn.Linear(48, 48), nn.SiLU(), nn.Linear(48, 1))
    optimizer = torch.optim.Adam(law.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 2000)
    for _ in range(2000):
        pair = torch.cat([6 * torch.rand(256, 1) - 3, torch.randn(256, 2).sign()], -1)
        optimizer.zero_grad()
        F.mse_loss(law(pair), coulomb(pair)).backward()
        optimizer.step()
        schedule.step()
    return law


def systems(count: int) -> tuple[Tensor, Tensor]:
    """Their states, and their charges of ±1."""
    torch.manual_seed(1)
    position, velocity = torch.randn(2, count, BODIES, 3)
    states = torch.cat([position, F.normalize(velocity, dim=-1) / 2], -1)
    return states, torch.randn(count, BODIES, 1).sign()
