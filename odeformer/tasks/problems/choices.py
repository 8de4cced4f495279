"""What `auto` leaves open for `Reasoning`, and the settings that follow from a choice."""

from collections.abc import Mapping
from typing import Any

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.tasks.problems.data.base import Choices
from odeformer.tasks.problems.notation.layouts import LAYOUTS
from odeformer.tasks.problems.notation.symbols import MOST_ATTENDED, MOST_CELLS
from odeformer.tasks.problems.ways import way_of
from odeformer.training.trials import AUTO, Settings
from odeformer.transformer.config import OF_ATTENTION

_MOST_CELLS = {"near": MOST_CELLS, "all": MOST_ATTENDED}
_MOST_WASTE = 16  # a layout with so many times the cells of another is not tried


def open_choices(
    choices: Choices | None, given: Mapping[str, Any], checked: bool
) -> list[Settings]:
    """Those that the data and the user's settings allow. `near` and the likeliest layout lead."""
    given = {name: value for name, value in given.items() if value != AUTO}
    checks.one_of("layout", given.get("layout", "cells"), LAYOUTS)
    answers = "many" if checked or (choices and choices.many) else "one"
    if choices is None:  # the user's own tensors
        usual = {"layout": "cells", "backwards": False, "answers": answers}
        own = {name: given.get(name, value) for name, value in usual.items()}
        return [own | {"reach": _reaches(given, ["all"])[0]}]

    # Under `free` a symbol has no cell of its own that could be decided.
    by_cell = way_of(given.get("answers", "one"), {}).by_cell
    usable = [one for one in choices.layouts if one.name != "free" or not by_cell]
    layouts = [
        (one, *cells)
        for one, cells in zip(choices.layouts, choices.cells, strict=True)
        if one in usable
        and given.get("layout", one.name) == one.name
        and given.get("backwards", one.backwards) == one.backwards
    ]
    if not layouts:
        names = [name for name in ("layout", "backwards", "answers") if name in given]
        cure = f"--model.layout {usable[0].name}" if usable else "--model.answers one"
        raise UsageError(
            f"A model with {', '.join(f'{name}={given[name]}' for name in names)} cannot hold this "
            f"data. Give {cure}{', without backwards' * ('backwards' in given)}."
        )
    leanest, reaches = min(mean for _, mean, _ in layouts), _reaches(given, choices.reaches)
    lean = [(one, most) for one, mean, most in layouts if mean <= _MOST_WASTE * leanest]
    pairs = [(one, reach) for reach in reaches for one, most in lean if most <= _MOST_CELLS[reach]]
    candidates: list[Settings] = [
        {"layout": one.name, "backwards": one.backwards, "tracks": one.tracks, "reach": reach}
        | {"answers": given.get("answers", "one" if one.name == "free" else answers)}
        for one, reach in pairs or [(lean[0][0], reaches[0])]  # of which the model says why not
    ]
    for one in candidates:  # so that no trial starts with a setting that a later one refuses
        way_of(one["answers"], given)
    return candidates


def _reaches(given: Settings, usable: list[str]) -> list[str]:
    if "reach" in given:
        checks.one_of("reach", given["reach"], _MOST_CELLS)
        return [given["reach"]]
    if "block" in given:
        return ["near" if given["block"] == "near" else "all"]
    return ["all"] if any(given.get(name) for name in ("box", *OF_ATTENTION)) else usable


def following(settings: Mapping[str, Any]) -> Settings:
    """The values of the other settings' `auto`, for a chosen reach."""
    graph = settings.get("graph")
    follows: Settings = {"dim": 64, "activation": "gelu", "lr": 0.005}
    follows |= {"rotary": None, "convolution": None}
    if settings["reach"] == "all":
        # Boxes and edges tell a cell where to look, and a user's own block has its own means.
        if not (settings.get("box") or graph or callable(settings["block"])):
            follows |= {"rotary": 10.0 if settings.get("grid") else 100.0, "convolution": 3}
        return follows | {"block": "near-attention" if graph else "parallel", "depth": 4}
    # Where few symbols allow it, a narrow gated MLP more often finds a rule for any size.
    symbols = (settings["vocab_size"] or 0) + (settings["num_classes"] or 0)
    if symbols <= 32:
        follows |= {"activation": "swiglu", "dim": 48}
    if symbols <= 16:
        # At the higher rate, some seeds are very slow to send a signal across a grid.
        follows |= {"dim": 48 if graph else 32, "lr": 0.006 if settings.get("grid") else 0.008}
    return follows | {"block": "near", "depth": 8}
