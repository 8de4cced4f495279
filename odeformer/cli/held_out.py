"""Finding out what a run trained on, so that none of that is scored as held out."""

import json
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from odeformer.cli.data_record import read_seen, split_of
from odeformer.data.base import Data, Seen
from odeformer.models import saving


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
        data = build(stored if own.exists() else given)
        data.split = split_of(folder)
        by_name = own.exists() or own.name == other.name
        with warnings.catch_warnings(action="ignore"):  # the data that is scored gives its own
            seen = data.seen() if by_name or data.holds_out else {}
            same = data.holds_out and _reproduces(folder, stored, lambda: loss_on(data))
        if by_name and data.holds_out and not same:
            warnings.warn(
                f"{folder} kept no record of its examples, and its data no longer gives its "
                "validation loss. If the data has changed, examples that it trained on may be "
                "scored here. Restore the data, or score a file of new examples.",
                stacklevel=2,
            )
        if by_name or same:
            return seen
    if other is not None and not saving.read_config(folder)["settings"].get("plain"):
        warnings.warn(
            f"{folder} kept no record of its examples, so {other} is taken to be new. If the "
            "model trained on it, the score is too good.",
            stacklevel=2,
        )
    return {}


def data_path(config: dict[str, Any]) -> Path | None:
    path = config.get("data", {}).get("init_args", {}).get("path")
    return None if path is None else Path(path).expanduser()


def _reproduces(folder: Path, stored: dict[str, Any], loss: Callable[[], float]) -> bool:
    wanted = json.loads(saving.read_notes(folder).get("validation", "{}")).get("loss")
    exact = str(stored["trainer"].get("precision", 32)).startswith(("32", "64", "None"))
    return wanted is not None and math.isclose(loss(), wanted, rel_tol=1e-4 if exact else 2e-2)
