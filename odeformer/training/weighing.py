"""Giving each token or example of an update the same weight, however it was cut into batches."""

import lightning
import torch


class Weighing:
    """Keeps the gradient so far a mean over all that the update's batches have counted.

    Lightning alone would take the mean of the batches' means, over accumulation and over devices.
    """

    def __init__(self) -> None:
        self._count: float | None = None  # of the batch whose backward pass comes next
        self._earlier = 0.0  # of the update's earlier batches, for a device on average

    def note(self, count: float, starts_update: bool) -> None:
        self._count = count
        if starts_update:
            self._earlier = 0.0

    def factor(self, task: lightning.LightningModule) -> float:
        """For the noted batch's loss. The earlier batches' gradient shrinks to make room for it."""
        count, self._count, trainer = self._count, None, task.trainer
        batches = trainer.accumulate_grad_batches
        if count is None or batches * trainer.world_size == 1:
            return 1.0
        own = torch.tensor(count, device=trainer.strategy.root_device)
        on_all_devices = trainer.strategy.reduce(own, reduce_op="sum")
        earlier = self._earlier
        self._earlier = total = earlier + float(on_all_devices) / trainer.world_size
        if not total:
            return 1.0
        if earlier:
            for group in trainer.optimizers[0].param_groups:
                for weight in group["params"]:
                    if weight.grad is not None:
                        weight.grad.mul_(earlier / total)
        return batches * count / total  # Lightning has divided the loss by `batches`
