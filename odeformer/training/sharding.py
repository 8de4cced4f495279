"""`strategy="fully_shard"`: each device holds a part of the weights and of the optimiser.

No other part of training knows of shards. An evaluation, a checkpoint and the end of training all
get whole weights from here.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import chain
from typing import Any

import lightning
import torch
from lightning.pytorch import strategies
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn

from odeformer import internals
from odeformer.errors import UsageError
from odeformer.integrate.sharding import Gathering, is_shard
from odeformer.integrate.solve import check_sharded_solver
from odeformer.training.averaging import WeightAverage
from odeformer.training.muon import Muon, orthogonalised
from odeformer.transformer.scope import tensors_in
from odeformer.transformer.solvers import ode_transformers, solving_parts

_UNUSABLE = strategies.FSDPStrategy, strategies.ModelParallelStrategy, strategies.DeepSpeedStrategy


class FullyShard(strategies.DDPStrategy):
    """DDP's processes, with torch's `fully_shard` in place of its wrapper while a task is fitted.

    A validation gathers the weights once, so each device may halt or search for as long as its own
    examples need.
    """

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._validating = ExitStack()
        self._sharded = False

    @property
    def task(self) -> Any:
        return self.lightning_module

    def setup(self, trainer: Any) -> None:
        """A checkpoint's weights and callbacks have been loaded by now, and are whole."""
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        self.precision_plugin.convert_module(self.task)
        fitting = trainer.state.fn == TrainerFn.FITTING
        if fitting:
            self._shard_weights()
        self.model_to_device()
        if fitting:
            self.setup_optimizers(trainer)
            self._adapt_training(trainer)
        self.setup_precision_plugin()

    def _shard_weights(self) -> None:
        """Each weight set and sandwich layer is gathered alone, and the rest for a whole step."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        if self._layer_sync is not None:
            self._layer_sync.apply(self.task)
        for tensor in chain(self.task.parameters(), self.task.buffers()):  # seeds may differ
            first = tensor.detach().to(self.root_device).contiguous()
            torch.distributed.broadcast(first, 0)
            tensor.data = first.to(tensor.device)
        mesh = init_device_mesh(self.root_device.type, (self.world_size,))
        for transformer in ode_transformers(self.task):
            sets: Any = transformer.blocks if transformer.basis == "piecewise" else []
            for block in (*transformer.before, *sets, *transformer.after):
                fully_shard(block, mesh=mesh)
        fully_shard(self.task, mesh=mesh)
        self._sharded = True

    def _adapt_training(self, trainer: Any) -> None:
        for optimizer in self.optimizers:
            if isinstance(optimizer, Muon):
                optimizer.orthogonalised = _orthogonalised_shards
        trained = [weight for weight in self.task.parameters() if weight.requires_grad]
        for callback in trainer.callbacks:
            if isinstance(callback, WeightAverage):
                callback.average = list(map(_shard_like, callback.average, trained))
                callback.raw = list(map(_shard_like, callback.raw, trained))
        # Ours runs after the callbacks that change the weights, and before those that store them.
        storing = [each for each in trainer.callbacks if isinstance(each, Checkpoint)]
        others = [c for c in trainer.callbacks if not isinstance(c, Checkpoint | _WholeWeights)]
        trainer.callbacks = [*others, _WholeWeights(), *storing]

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with Gathering() as gathering:
            gathering.take([self.task], (torch.empty(0),))
            result = super().training_step(*args, **kwargs)
            gathering.note(result["loss"] if isinstance(result, Mapping) else result)
        return result

    def on_validation_start(self) -> None:
        if self._sharded:
            copies = _whole_weights(self.task, self.root_device)
            for part in self.task.modules():
                self._validating.enter_context(internals.without_sharding(part, copies))

    def on_validation_end(self) -> None:
        self._validating.close()

    def unshard(self) -> None:
        """Make the task an ordinary one again, in the host's memory. Every device must ask."""
        if self._sharded:
            copies = _whole_weights(self.task, torch.device("cpu"))
            for part in self.task.modules():
                internals.remove_sharding(part, copies)
        self._sharded = False

    def on_exception(self, exception: BaseException) -> None:
        self._validating.close()
        self._sharded = False  # the other devices may be gone, so nothing can be gathered

    def teardown(self) -> None:
        self.unshard()
        super().teardown()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return _joined(super().lightning_module_state_dict(), self.is_global_zero)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, stored in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            for n, state in stored["state"].items():
                for name, value in state.items():
                    if isinstance(value, Tensor) and value.shape == weights[n].shape:
                        state[name] = _shard_like(value, weights[n])
            optimizer.load_state_dict(stored)


strategies.StrategyRegistry.register("fully_shard", FullyShard, FullyShard.__doc__, override=True)


class _WholeWeights(lightning.Callback):
    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(_joined(checkpoint, trainer.is_global_zero))

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        trainer.strategy.unshard()


def check_strategy(strategy: object) -> None:
    """It may be a strategy, or the name of one."""
    name = strategy if isinstance(strategy, str) else type(strategy).__name__
    if isinstance(strategy, _UNUSABLE) or any(s in name.lower() for s in ("fsdp", "deepspeed")):
        raise UsageError(
            f"The strategy {name} shards the weights in a way that a solve cannot use, since it "
            "calls the field many times in both passes. Use strategy='fully_shard', or 'ddp'."
        )


def check_shardable(task: Any, trainer: lightning.Trainer) -> None:
    """Refuse a task that the trainer's strategy cannot fit."""
    check_strategy(trainer.strategy)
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


def _orthogonalised_shards(matrices: Sequence[Any]) -> list[Tensor]:
    """Only one matrix is whole at a time."""
    return [_shard_like(orthogonalised([part.full_tensor()])[0], part) for part in matrices]


def _whole_weights(task: nn.Module, device: torch.device) -> dict[Any, nn.Parameter]:
    """A whole copy for each sharded weight."""
    for part in task.modules():
        if internals.is_sharded(part):
            part.reshard()  # type: ignore[operator]
    shards: list[Any] = list(task.parameters())
    return {w: nn.Parameter(w.detach().full_tensor().to(device), w.requires_grad) for w in shards}


def _joined(value: Any, keep: bool) -> Any:
    """With each sharded tensor whole, on the device that will `keep` it. Every device must ask."""
    if is_shard(value):
        whole = value.detach().full_tensor()
        return whole.cpu() if keep else torch.empty(0)
    if not isinstance(value, dict | list) or not any(map(is_shard, tensors_in(value))):
        return value
    if isinstance(value, list):
        return [_joined(part, keep) for part in value]
    return {name: _joined(part, keep) for name, part in value.items()}


def _shard_like(value: Tensor, like: Any) -> Tensor:
    """This device's part of a tensor that every device has."""
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)
