"""Training only a part of a model: low-rank adapters, or the head."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.settings import check_settings, setting
from odeformer.transformer.adapters import Adapted
from odeformer.transformer.layers import Linear
from odeformer.transformer.model import ODETransformer
from odeformer.transformer.solvers import ode_transformers

_CHECKSUM = "frozen_weights"  # a checkpoint's key for the checksum of what it leaves out
_FROZEN_NAMES = "_frozen_by_task"  # a model's attribute, which tells these from the user's own


@dataclass(frozen=True, kw_only=True)
class Tuning:
    lora: int | None = setting(
        None, "Train only the head, and adapters of this rank on the blocks.", checks.whole
    )
    freeze: bool = setting(False, "Whether to train the head alone.")
    frozen_dtype: str | None = setting(
        None,
        "bfloat16 holds the blocks' frozen matrices in half the memory.",
        partial(checks.one_of, valid=("bfloat16",)),
    )

    def __post_init__(self) -> None:
        check_settings(self)
        if self.lora and self.freeze:
            raise UsageError(
                "freeze trains the head alone, and lora the head and adapters. Give one of them."
            )
        if self.frozen_dtype and not self.freezes:
            raise UsageError("frozen_dtype needs frozen weights. Give lora or freeze with it.")

    @property
    def freezes(self) -> bool:
        return self.freeze or self.lora is not None

    def apply(self, model: nn.Module) -> None:
        """In place, and in place of any earlier tuning. Applying it again changes nothing."""
        thaw(model)
        if not self.freezes:
            return
        self._check(model)
        if not self._has_its_adapters(model):
            merge_adapters(model)
            for transformer in ode_transformers(model) if self.lora or self.frozen_dtype else ():
                self._add_adapters(transformer)
        trained = _head_and_adapters(model)
        frozen = {n: w for n, w in model.named_parameters() if w.requires_grad and w not in trained}
        for weight in frozen.values():
            weight.requires_grad_(False)
        setattr(model, _FROZEN_NAMES, list(frozen))

    def _check(self, model: nn.Module) -> None:
        if self.freeze and not list(model.get_submodule("head").parameters()):
            raise UsageError(
                "freeze leaves nothing to train: this model's head only shares the embedding's "
                "vectors. Give lora instead."
            )
        own_block = any(callable(part.config.block) for part in ode_transformers(model))
        if own_block and (self.lora or self.frozen_dtype):
            raise UsageError(
                "lora and frozen_dtype need a built-in block. For your own, use a library such "
                "as PEFT."
            )

    def _has_its_adapters(self, model: nn.Module) -> bool:
        return any(
            len(layer.down) == (self.lora or 0)
            and layer.weight.dtype == (self._dtype or layer.down.dtype)
            for layer in model.modules()
            if isinstance(layer, Adapted)
        )

    @property
    def _dtype(self) -> torch.dtype | None:
        return getattr(torch, self.frozen_dtype) if self.frozen_dtype else None

    def _add_adapters(self, transformer: ODETransformer) -> None:
        for parent, name, layer in _layers(transformer, Linear):
            adapted = Adapted(layer, self.lora or 0, self._dtype)
            adapted.weight.requires_grad_(layer.weight.requires_grad)
            setattr(parent, name, adapted)
        if transformer.basis == "smooth":
            # With one factor in common, the product of the blends is the blend of the products,
            # so that merging changes nothing.
            for first, *others in zip(*[b.modules() for b in transformer.blocks], strict=True):
                for layer in others if isinstance(first, Adapted) else ():
                    layer.down = first.down


def thaw(model: nn.Module) -> None:
    """Let the weights train again that a task froze. Those that the user froze stay so."""
    names = set(vars(model).pop(_FROZEN_NAMES, ()))
    for name, weight in model.named_parameters():
        if name in names:
            weight.requires_grad_(True)


def merge_adapters(model: nn.Module) -> None:
    for parent, name, adapted in _layers(model, Adapted):
        merged = adapted.merged().train(adapted.training)
        merged.weight.requires_grad_(adapted.weight.requires_grad)
        setattr(parent, name, merged)


def leave_frozen_out(task: Any, checkpoint: dict[str, Any]) -> None:
    state = checkpoint["state_dict"]
    checkpoint[_CHECKSUM] = _checksum([state.pop(name) for name in _frozen(task)])


def put_frozen_back(task: Any, checkpoint: dict[str, Any]) -> None:
    """From the task, which must hold the weights that the run started from."""
    if _CHECKSUM not in checkpoint:
        return
    frozen = _frozen(task)
    if checkpoint[_CHECKSUM] != _checksum(frozen.values()):
        raise UsageError(
            "The checkpoint holds only what trained, and this model's frozen weights are not those "
            "that it trained on. Start from the same model: give it as --init, or in Python to "
            "from_model. To use the result, load the run's folder, which has the merged model."
        )
    checkpoint["state_dict"] = frozen | checkpoint["state_dict"]


def _layers(module: nn.Module, kind: type) -> list[tuple[nn.Module, str, Any]]:
    """Each layer of that kind, with its parent and its name there."""
    return [
        (parent, name, layer)
        for parent in module.modules()
        for name, layer in parent.named_children()
        if isinstance(layer, kind)
    ]


def _head_and_adapters(model: nn.Module) -> set[Tensor]:
    factors = [(layer.down, layer.up) for _, _, layer in _layers(model, Adapted)]
    return set(model.get_submodule("head").parameters()).union(*factors)


def _frozen(task: Any) -> dict[str, Tensor]:
    """The weights that do not train in this task, though they may have been thawed since."""
    frozen = set(task.model.parameters()) - _head_and_adapters(task.model)
    weights = task.named_parameters(remove_duplicate=False)
    return {name: w.detach() for name, w in weights if w in frozen or not w.requires_grad}


def _checksum(weights: Iterable[Tensor]) -> int:
    """In bfloat16, to which the trainer's precision may convert them."""
    total = 0
    for weight in weights:
        rounded = weight.to("cpu", torch.bfloat16).flatten()
        total = zlib.crc32(rounded.view(torch.int16).numpy().data, total)
    return total
