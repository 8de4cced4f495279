"""Declaring a setting once, as a dataclass field, and deriving keywords and help from it."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import MISSING, field, fields
from typing import Any, TypeVar

Check = Callable[[str, Any], None]
F = TypeVar("F", bound=Callable[..., Any])


def setting(default: Any, text: str, check: Check | None = None, **facts: Any) -> Any:
    """A field with its help. `check(name, value)` is skipped for a default of None."""
    return field(default=default, metadata={"help": text, "check": check, **facts})


def check_settings(config: Any) -> None:
    for declared in fields(config):
        value, check = getattr(config, declared.name), declared.metadata["check"]
        if check is not None and not (value is None and declared.default is None):
            check(declared.name, value)


def values_of(config: Any) -> dict[str, Any]:
    return {declared.name: getattr(config, declared.name) for declared in fields(config)}


def keywords_of(
    *configs: Any,
    without: Collection[str] = (),
    more: Iterable[inspect.Parameter] = (),
    defaults: Mapping[str, Any] = {},
) -> Callable[[F], F]:
    """Show the configs' fields, and `more`, as the keywords behind a function's `**settings`.

    A keyword that the function names itself keeps its own place and default. Each gets its help.
    """
    offered = [one for config in configs for one in fields(config) if one.name not in without]
    derived = {
        declared.name: inspect.Parameter(
            declared.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=inspect.Parameter.empty if declared.default is MISSING else declared.default,
            annotation=declared.type,
        )
        for declared in offered
    } | {parameter.name: parameter for parameter in more}
    derived |= {name: derived[name].replace(default=value) for name, value in defaults.items()}

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        named = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        named += [p for name, p in derived.items() if name not in signature.parameters]
        text = inspect.cleandoc(function.__doc__ or "")
        if "Args:" not in text:
            text += "\n\nArgs:"
        lines = [f"    {declared.name}: {declared.metadata['help']}" for declared in offered]
        function.__doc__ = "\n".join([text, *lines])
        function.__signature__ = signature.replace(parameters=named)  # type: ignore[attr-defined]
        return function

    return decorate
