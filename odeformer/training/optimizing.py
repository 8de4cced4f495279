"""The optimisers and the schedules of the learning rate."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from odeformer.errors import UsageError
from odeformer.training.muon import Muon
from odeformer.transformer.loop import Loop
from odeformer.transformer.solvers import ode_transformers

_BETAS = 0.9, 0.99
_LAST_RATE = 0.01  # of the peak
_NOMINAL_UPDATES = 2000  # of a run without an end, for a warm-up that is given as a share


def _groups(params: list[nn.Parameter]) -> list[dict[str, Any]]:
    return [
        {"params": [p for p in params if p.ndim >= 2]},
        {"params": [p for p in params if p.ndim < 2], "weight_decay": 0.0},
    ]


def _adamw(task: Any, params: list[nn.Parameter]) -> torch.optim.Optimizer:
    # Lightning cannot clip for a fused optimiser, which would undo loss scaling by itself.
    fused = not task.trainer.gradient_clip_val and task.trainer.precision != "16-mixed"
    return torch.optim.AdamW(
        _groups(params), task.lr, _BETAS, weight_decay=task.weight_decay, fused=fused
    )


def _muon(task: Any, params: list[nn.Parameter]) -> torch.optim.Optimizer:
    loops = [part for part in task.modules() if isinstance(part, Loop)]
    bodies: list[nn.Module] = [*(ode_transformers(task) or loops)]
    if task._muon_resumes_empty:  # a stored state keeps its groups
        bodies = []
    elif not bodies:
        raise UsageError(
            "optimizer='muon' trains the matrices of an ODETransformer or a Loop, and "
            f"{type(task).__name__} holds neither. Give optimizer='adamw'."
        )
    matrices = {
        weight
        for body in bodies
        for part in body.modules()
        for weight in part.parameters(recurse=False)
        if weight.ndim == 2 and not isinstance(part, nn.Embedding)
    }
    groups = _groups([p for p in params if p not in matrices])
    groups.append({"params": [p for p in params if p in matrices], "muon": True})
    return Muon(groups, task.lr, _BETAS, task.weight_decay)


OPTIMIZERS = {"adamw": _adamw, "muon": _muon}

# From the share of the updates made since the warm-up, to a height between 0 and 1.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: min(1.0, 2 * (1 - progress)),
    "constant": lambda progress: 1.0,
}


def rate(schedule: str, warmup: float, total: float, update: int) -> float:
    """The share of the peak rate at an update. With an infinite `total` it stays at the peak."""
    if warmup < 1:
        warmup *= _NOMINAL_UPDATES if total == math.inf else total
    warmup = min(warmup, total)
    if update + 1 < warmup:
        return (update + 1) / warmup
    progress = min(1.0, max(0.0, update - warmup) / max(1.0, total - warmup))
    return _LAST_RATE + (1 - _LAST_RATE) * SCHEDULES[schedule](progress)
