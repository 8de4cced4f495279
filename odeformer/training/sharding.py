"""`strategy="fully_shard"`: each device holds a part of the weights and of the optimiser."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn

from odeformer import internals
from odeformer.errors import UsageError
from odeformer.fields.scope import tensors_in
from odeformer.integrate.sharding import (
    Gathering,
    is_shard,
    shard_like,
    whole,
)
from odeformer.integrate.solve import check_sharded_solver
from odeformer.models.base import ode_transformers, solving_parts


class FullyShard(DDPStrategy):
    """DDP's processes and checkpoints, with torch's `fully_shard` in place of its wrapper.

    An evaluation gets the whole weights once. So each device may halt or search for as long as its
    own examples need, and what callbacks see and store is an ordinary model.
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._evaluating = ExitStack()

    def setup(self, trainer: lightning.Trainer) -> None:
        task: Any = self.lightning_module
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        self.precision_plugin.convert_module(task)
        fitting = trainer.state.fn == TrainerFn.FITTING
        if fitting:
            if self._layer_sync is not None:
                self._layer_sync.apply(task)
            if not internals.is_sharded(task):
                self._shard(task)
        self.model_to_device()
        if fitting:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def _shard(self, task: nn.Module) -> None:
        """Each weight set and sandwich layer is gathered alone, and the rest for a whole step."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        for tensor in chain(task.parameters(), task.buffers()):  # devices may differ in their seed
            first = tensor.detach().to(self.root_device).contiguous()
            torch.distributed.broadcast(first, 0)
            tensor.data = first.to(tensor.device)
        mesh = init_device_mesh(self.root_device.type, (self.world_size,))
        for transformer in ode_transformers(task):
            sets: Any = transformer.blocks if transformer.basis == "piecewise" else []
            for block in (*transformer.before, *sets, *transformer.after):
                fully_shard(block, mesh=mesh)
        fully_shard(task, mesh=mesh)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        task: Any = self.lightning_module
        with Gathering() as gathering:
            gathering.take([task], (torch.empty(0),))
            result = super().training_step(*args, **kwargs)
            gathering.note(result["loss"] if isinstance(result, Mapping) else result)
        return result

    def on_validation_start(self) -> None:
        assert self.lightning_module is not None
        self._evaluating.enter_context(unsharded(self.lightning_module, self.root_device))

    def on_validation_end(self) -> None:
        self._evaluating.close()

    on_test_start = on_predict_start = on_validation_start
    on_test_end = on_predict_end = on_validation_end

    def on_exception(self, exception: BaseException) -> None:
        self._evaluating.close()

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        super().save_checkpoint(joined(checkpoint, self.is_global_zero), *args, **kwargs)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        own = self.lightning_module.state_dict()
        state = {name: shard_like(v, own.get(name)) for name, v in checkpoint["state_dict"].items()}
        super().load_model_state_dict({"state_dict": state}, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, stored in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            for n, state in stored["state"].items():
                for name, value in state.items():
                    if isinstance(value, Tensor) and value.shape == weights[n].shape:
                        state[name] = shard_like(value, weights[n])
            optimizer.load_state_dict(stored)


StrategyRegistry.register("fully_shard", FullyShard, FullyShard.__doc__, override=True)


def check_shardable(task: Any, trainer: lightning.Trainer) -> None:
    if not isinstance(trainer.strategy, FullyShard):
        return
    for part in solving_parts(task):
        check_sharded_solver(part.solver)
    scalars = [name for name, weight in task.named_parameters() if not weight.ndim]
    if scalars:
        raise UsageError(
            f"fully_shard cannot split a weight that is one number, such as {scalars[0]}. The "
            "blocks sas and sas-p have those. Use another block, or strategy='ddp'."
        )
    if not task.automatic_optimization:
        raise UsageError("fully_shard cannot serve manual optimization. Use strategy='ddp'.")
    if trainer.precision == "16-mixed":
        raise UsageError("fully_shard does not scale the loss for 16-mixed. Use bf16-mixed.")


def joined(checkpoint: dict[str, Any], keep: bool) -> dict[str, Any]:
    """With each sharded tensor whole, for the device that will `keep` it. Every device must ask."""

    def join(value: Any) -> Any:
        if is_shard(value):
            value = whole(value)
            return value.cpu() if keep else None
        if not isinstance(value, dict | list) or not any(map(is_shard, tensors_in(value))):
            return value
        if isinstance(value, list):
            return [join(part) for part in value]
        return {name: join(part) for name, part in value.items()}

    return join(checkpoint)


@contextmanager
def unsharded(task: nn.Module, device: torch.device | str) -> Iterator[None]:
    """For a while, a sharded task is an ordinary one, on a copy of its weights.

    Every device must enter.
    """
    if not internals.is_sharded(task):
        yield
        return
    for part in task.modules():
        if internals.is_sharded(part):
            part.reshard()  # type: ignore[operator]
    with torch.inference_mode(False):
        shards = [weight for weight in task.parameters() if is_shard(weight)]
        copies = {w: nn.Parameter(whole(w).to(device), w.requires_grad) for w in shards}
    with ExitStack() as stack:
        for part in task.modules():
            stack.enter_context(internals.without_sharding(part, copies))
        yield
