"""Starting a model from another's weights."""

import warnings
from pathlib import Path

from odeformer.errors import UsageError
from odeformer.tasks.common.model import Model
from odeformer.transformer.saving import read_weights


def transfer(source: Model, folder: Path, target: Model) -> None:
    """Copy all but the head, and that too if it gives the same tokens, or classes in any order.

    The weights come one by one from `source`'s folder, so that two models are never in memory.
    """
    old, new = source.state_dict(), target.state_dict()
    if _reading(source) != _reading(target):
        raise _mismatch(source, target, "the embedding")
    same_head = source.task == target.task and set(source.classes or ()) == set(
        target.classes or ()
    )
    same_head = same_head and source.spec.labels == target.spec.labels
    copied: dict[str, int | None] = {}  # with the number of rows, if not all
    for name, weight in new.items():
        if name.startswith("head.") and not same_head:
            continue
        if name not in old:
            if name.startswith(("decoder.", "target_", "verifier.")):
                continue
            raise _mismatch(source, target, name)
        value = old[name]
        if name.endswith("embedding.positions") and value.shape[1:] == weight.shape[1:]:
            if len(value) < len(weight):
                warnings.warn(
                    f"The earlier model's context is {len(value)} tokens, so the positions from "
                    f"there to {len(weight)} start untrained.",
                    stacklevel=2,
                )
            copied[name] = min(len(value), len(weight))
        elif value.shape == weight.shape:
            copied[name] = None
        else:
            raise _mismatch(source, target, name)
    kept = ("encoder.", "embedding.", "tokens.", "positions", *["head."] * same_head)
    if unused := [name for name in old if name.startswith(kept) and name not in new]:
        raise _mismatch(source, target, unused[0])
    if source.settings["heads"] != target.settings["heads"]:
        raise _mismatch(source, target, "the attention")
    for name, rows in copied.items():
        part = ... if rows is None else slice(rows)
        new[name][part] = read_weights(folder)[name][part]
    if same_head and source.classes and target.classes:
        place = {name: n for n, name in enumerate(source.classes)}
        order = [place[name] for name in target.classes]
        for name in new.keys() & {"head.weight", "head.bias"}:
            new[name].copy_(new[name][order])
    target.base_model, target.origin = source.base_model, source.origin


def _reading(model: Model) -> tuple[object, ...]:
    """What changes the meaning of the weights at the ends, and not always their shapes."""
    config = model.config
    return config.entry_norm, config.end_norm, getattr(config, "centre_pixels", None)


def _mismatch(source: Model, target: Model, name: str) -> UsageError:
    changed = [
        f"{key}={value}, not {target.settings[key]}"
        for key, value in source.settings.items()
        if target.settings.get(key, value) != value and key not in ("num_classes", "dropout")
    ]
    return UsageError(
        f"--init cannot fill {name}: the earlier model has {'; '.join(changed) or source.task}. "
        "Leave those settings out, and they are taken from it."
    )
