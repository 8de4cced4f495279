"""The weights that make a newly built model compute what a changed one does."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from odeformer.errors import UsageError
from odeformer.integrate.solver import Solver
from odeformer.internals import own_hooks
from odeformer.transformer.activations import ACTIVATIONS
from odeformer.transformer.adapters import Adapted
from odeformer.transformer.config import TransformerConfig


@torch.no_grad()
def plain_weights(model: nn.Module, built: nn.Module) -> dict[str, Tensor]:
    """`model`'s state under the names of `built`: adapters, parametrizations and pruning applied.

    It raises where `built` could not give `model`'s results in evaluation mode.
    """
    return dict(_weights(model, built, ""))


def _weights(part: Any, built: nn.Module, path: str) -> Iterator[tuple[str, Tensor]]:
    part = _unwrapped(part, built, path)
    for name, value in vars(built).items():
        if _is_setting(name, value) and getattr(part, name, None) != value:
            raise _refusal(path + name, f"is {getattr(part, name, None)}, not {value}")
    if not all(isinstance(hook, prune.BasePruningMethod) for hook in own_hooks(part)):
        raise UsageError(
            f"This model might not load as it is: {path[:-1] or 'it'} has a hook, which may change "
            "its result and cannot be stored. Call remove() on the hook's handle first, or store "
            "the weights with safetensors.torch.save_model."
        )
    used = {"parametrizations"}
    for name, wanted in built.state_dict().items():
        if "." not in name:
            value = _value(part, name)
            if not isinstance(value, Tensor) or value.shape != wanted.shape:
                raise _refusal(path + name, f"is no tensor of shape {tuple(wanted.shape)}")
            yield path + name, value.detach()
            used |= {name, f"{name}_orig", f"{name}_mask"}
    for name, child in built.named_children():
        yield from _weights(getattr(part, name, None), child, f"{path}{name}.")
        used.add(name)
    for name in part.state_dict():
        if name.partition(".")[0] not in used:
            raise _refusal(path + name, "was added")


def _unwrapped(part: Any, built: nn.Module, path: str) -> nn.Module:
    """Sees through torch's own wrappers, such as `compile`, and dropout beside a layer."""
    if isinstance(part, Adapted):
        return part.merged()
    kind = type(part)
    if getattr(kind, "forward", None) is type(built).forward or (
        isinstance(built, nn.Linear) and getattr(kind, "forward", None) is nn.Linear.forward
    ):
        return part
    if kind.__module__.startswith("torch.") and isinstance(part, nn.Module):
        inner = [one for one in part.children() if type(one) not in (nn.Dropout, nn.Identity)]
        if len(inner) == 1:
            return _unwrapped(inner[0], built, path)
    raise _refusal(path[:-1] or "the model", f"is a {kind.__name__}, not a {type(built).__name__}")


def _is_setting(name: str, value: object) -> bool:
    if isinstance(value, TransformerConfig | Solver):
        return True
    if name.startswith("_") or name in ("training", "p"):  # dropout is off in evaluation
        return False
    return isinstance(value, int | float | str) or any(value is f for f in ACTIVATIONS.values())


def _value(part: Any, name: str) -> object:
    if hasattr(part, f"{name}_mask"):  # the attribute itself is as old as the last call
        return getattr(part, f"{name}_orig") * getattr(part, f"{name}_mask")
    if not parametrize.is_parametrized(part, name):
        return getattr(part, name, None)
    training = part.parametrizations.training
    try:
        return part.parametrizations.eval()[name]()  # in training, spectral_norm would take a step
    finally:
        part.parametrizations.train(training)


def _refusal(name: str, fault: str) -> UsageError:
    return UsageError(
        f"This model would not load as it is: {name} {fault}, which its settings do not say. Undo "
        "that, or merge an adapter first (in PEFT, merge_and_unload). Or else store it with "
        "safetensors.torch.save_model, and build and change the model again to load the weights."
    )
