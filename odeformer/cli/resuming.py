"""What `fit` checks and says when a run is stopped, and when it goes on."""

import pickle
import shlex
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

import odeformer
from odeformer.cli.config import Config
from odeformer.cli.data_record import read_seen, read_summary
from odeformer.data.base import Data
from odeformer.data.listed import ListedData
from odeformer.errors import UsageError
from odeformer.training.run_folder import CHECKPOINT

_PARTS = {"train": "training", "val": "validation", "test": "test"}


def checkpoint_in(out: Path) -> Path | None:
    path = out / CHECKPOINT
    if not path.exists():
        return None
    try:
        torch.load(path, map_location="meta", weights_only=True)
    except (RuntimeError, OSError, EOFError, KeyError, IndexError, pickle.UnpicklingError):
        raise UsageError(
            f"{path} is damaged, or holds more than weights and plain values. Delete it to start "
            f"afresh, or start from the run's model with --init {out} and another --out."
        ) from None
    return path


def resume_command(out: Path, config: Config) -> str:
    words = ["odeformer", "fit", "--out", str(out), "--resume"]
    for key in ("model", "data"):
        if key in config and config[key]["class_path"] not in odeformer.__all__:
            words += [f"--{key}", config[key]["class_path"]]
    return shlex.join(words)


def warn_of_changed_data(data: Any, stored: Config, config: Config, out: Path) -> None:
    digests = read_summary(out).get("digests", {})
    known = isinstance(data, Data) and any(digests.values())
    old, new = (_data_settings(each, with_path=not known) for each in (stored, config))
    changes = [f"data.{k} was {v}, not {new[k]}" for k, v in old.items() if new.get(k, v) != v]
    if known:
        now = {part: data.digest(part) for part in ("train", "val", "test")[: 2 + data.has_test]}
        parts = [name for part, name in _PARTS.items() if digests.get(part) != now.get(part)]
        changes += [f"its {name} part differs" for name in parts]
    if changes:
        warnings.warn(
            f"The data has changed since the run last trained: {'; '.join(changes)}. The run goes "
            f"on with the new data.{_doubt(data, out)}",
            stacklevel=2,
        )
    elif isinstance(data, Data) and data.can_change and not known:
        warnings.warn(
            f"{out} kept no record of its data, which is taken to be unchanged.", stacklevel=2
        )


def validation_differs(data: Any, out: Path) -> bool:
    """From what the run has on record, if it has anything."""
    earlier = read_summary(out).get("digests", {}).get("val")
    return isinstance(data, Data) and earlier is not None and earlier != data.digest("val")


def _data_settings(config: Config, with_path: bool) -> Config:
    named = config.get("data", {})
    settings = {"class": named.get("class_path"), **named.get("init_args", {})}
    if isinstance(path := settings.pop("path", None), str) and with_path:
        settings["path"] = Path(path).expanduser().resolve()
    return settings


def _doubt(data: Any, out: Path) -> str:
    """Whether what it trained on may now be what it validates on."""
    if not validation_differs(data, out):
        return ""
    if isinstance(data, ListedData) and (earlier := read_seen(out)):
        count = np.isin(data.seen()["val"], earlier["train"]).sum()
        flattered = f" It trained on {count:,} validation example(s), which flatters the score."
        return flattered if count else ""
    return " If it trained on any of the new validation data, the score is too good."
