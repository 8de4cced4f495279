"""Finding out what a run trained on, so that none of that is scored as held out."""

import json
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from odeformer.cli.data_record import read_seen, split_of
from odeformer.data.base import Data, Seen
from odeformer.errors import UsageError
from odeformer.inputs.images import files_below
from odeformer.models import saving
from odeformer.training.run_folder import RUN_CONFIG


def seen_by(
    folder: Path,
    stored: dict[str, Any],
    given: dict[str, Any],
    build: Callable[[dict[str, Any]], Data],
    loss_on: Callable[[Data], float],
) -> Seen:
    """`stored` is the run's config, and `given` the one to score with; `build` makes their data.

    A run without a record is asked: its own data gives the validation loss that it stored.
    """
    if (seen := read_seen(folder)) is not None:
        return seen
    own, other = data_path(stored), data_path(given)
    if own is not None and other is not None:
        by_name = own.exists() or own.name == other.name
        try:
            with warnings.catch_warnings(action="ignore"):  # the data that is scored gives its own
                data = build(stored if own.exists() else given)
                data.split = split_of(folder)
                same = data.holds_out and _reproduces(folder, stored, lambda: loss_on(data))
                seen = data.seen() if by_name or same else {}
        except UsageError:  # which scoring it will raise again
            seen = {}
        if seen and data.holds_out and not same:
            return _after_a_change(folder, seen, own if own.exists() else other, other)
        if seen:
            return seen
    settings = saving.read_config(folder)["settings"]
    converted = not stored and settings.get("pretrained")
    if other is not None and not converted:
        warnings.warn(
            f"{folder} kept no record of its examples, so {other} is taken to be new. If the "
            "model trained on it, the score is too good.",
            stacklevel=2,
        )
    return {}


def _after_a_change(folder: Path, seen: Seen, own: Path, scored: Path) -> Seen:
    """Any change redraws a split by position. Another device or solver changes the loss too."""
    if own.resolve() != scored.resolve():
        return {"train": np.concatenate(list(seen.values()))}
    doubt = (
        f"{folder} kept no record of its examples, and {own} no longer gives its validation loss"
    )
    cure = "Restore the data, or give a --data.path with only new examples."
    files = files_below(own) if own.is_dir() else [own]
    if max(file.stat().st_mtime for file in files) > (folder / RUN_CONFIG).stat().st_mtime:
        raise UsageError(f"{doubt}, so which examples are held out is not known. {cure}")
    warnings.warn(f"{doubt}. If it has changed, the score is too good. {cure}", stacklevel=3)
    return seen


def data_path(config: dict[str, Any]) -> Path | None:
    path = config.get("data", {}).get("init_args", {}).get("path")
    return None if path is None else Path(path).expanduser()


def _reproduces(folder: Path, stored: dict[str, Any], loss: Callable[[], float]) -> bool:
    wanted = json.loads(saving.read_notes(folder).get("validation", "{}")).get("loss")
    exact = str(stored["trainer"].get("precision", 32)).startswith(("32", "64", "None"))
    return wanted is not None and math.isclose(loss(), wanted, rel_tol=1e-4 if exact else 2e-2)
