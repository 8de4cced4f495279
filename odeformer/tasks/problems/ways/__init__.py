"""The ways of answering. A new one is a subclass of `Way` and an entry in `WAYS`."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.settings import values_of
from odeformer.tasks.problems.ways.base import Way
from odeformer.tasks.problems.ways.many import Many
from odeformer.tasks.problems.ways.one import One
from odeformer.tasks.problems.ways.searched import Searched

WAYS: dict[str, type[Way]] = {"one": One, "many": Many, "searched": Searched}
WAY_DEFAULTS = {name: value for way in WAYS.values() for name, value in values_of(way()).items()}


def way_of(answers: str, settings: Mapping[str, Any]) -> Way:
    """With its own among the settings. Those of other ways must be at their defaults, or false."""
    checks.one_of("answers", answers, WAYS)
    own = {declared.name for declared in fields(WAYS[answers])}
    for name, default in WAY_DEFAULTS.items():
        value = settings.get(name, default)
        if name not in own and value != default and value is not False:
            raise UsageError(f"{name} has no effect under answers={answers}. Leave it out.")
    return WAYS[answers](**{name: settings[name] for name in own & settings.keys()})
