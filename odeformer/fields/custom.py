"""A user's own layer as a block."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor, nn

from odeformer.errors import UsageError
from odeformer.fields.blocks import Block
from odeformer.fields.config import BlockConfig
from odeformer.fields.scope import Scope


class CustomBlock(Block):
    """Wraps a layer L. Whatever it draws at random, it draws alike at each evaluation."""

    def __init__(self, make: Callable[[int], nn.Module], config: BlockConfig) -> None:
        super().__init__(replace(config, cross_attention=False))  # the layer has its own
        self.layer = make(config.dim)
        if not isinstance(self.layer, nn.Module):
            raise UsageError(
                f"block(dim) must return an nn.Module, not {type(self.layer).__name__}."
            )

    def draw_seed(self) -> int | None:
        """A seed for one solve, if the layer may need one."""
        active = [module for module in self.layer.modules() if module.training]
        if torch.compiler.is_compiling():  # seeding breaks the graph, so only where it must be
            active = [module for module in active if isinstance(module, nn.Dropout) and module.p]
        return int(torch.randint(2**62, ())) if active else None

    def forward(self, t: Tensor, x: Tensor, scope: Scope) -> Tensor:
        with nullcontext() if scope.seed is None else _seeded(scope.seed, x.device):
            result = self.layer(
                x,
                t,
                attention_mask=scope.keep,
                causal=scope.causal,
                context=scope.context,
                context_mask=scope.context_keep,
            )
        if not isinstance(result, Tensor) or result.shape != x.shape:
            raise UsageError(
                f"The block {type(self.layer).__name__} must return one tensor of its input's "
                f"shape {tuple(x.shape)}."
            )
        return scope.drop(result - x, 0)


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    others = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(others, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        for other in others:
            state = torch.Generator(other).manual_seed(seed).get_state()
            torch.get_device_module(other).set_rng_state(state, other)
        yield
