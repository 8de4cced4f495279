"""Lightning's parser, with texts taken as typed, migrated config files, and errors in one line."""

import argparse
import difflib
import inspect
import re
from collections.abc import Callable, Collection
from os import PathLike
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NoReturn, Union, get_args, get_origin

from lightning.pytorch.cli import LightningArgumentParser

from odeformer.errors import UsageError

_NOISE = re.compile(r"Given value|Errors:|Subtypes:|Expected an? (<class|dict|list|bool)")
_IN_WORDS = {int: "a whole number", float: "a number", bool: "true or false", NoneType: "null"}


class Parser(LightningArgumentParser):
    """Where it is `partial`, nothing is required: the data or an earlier run may fill that in."""

    partial = False  # as the parsers are that it makes for nested classes

    def validate(self, *args: Any, **options: Any) -> None:
        super().validate(*args, **options | ({"skip_required": True} if self.partial else {}))

    def add_settings(self, kind: type, key: str) -> dict[str, Any]:
        """A flag for each keyword of the class. It gives their types, by name."""
        stock = LightningArgumentParser()
        added = stock.add_class_arguments(kind, key, fail_untyped=False, instantiate=False)
        parameters = parameters_of(kind)
        names = [dest.split(".")[1] for dest in added]
        hints = {name: getattr(parameters.get(name), "annotation", Any) for name in names}
        texts = {name for name, hint in hints.items() if _takes_text(hint)}
        self.add_class_arguments(
            kind, key, skip=set(texts), fail_untyped=False, instantiate=False, sub_configs=True
        )
        defaults = stock.get_defaults()
        for dest in (f"{key}.{name}" for name in texts):  # which the parser would read as YAML
            self.add_argument(f"--{dest}", action=_Text, default=defaults.get(dest))
        return hints

    def on_flag(self, *flags: str, call: Callable[[Any, str], None]) -> None:
        """Call a function with the settings so far and the flag's text, at the flag's place."""

        class Action(argparse.Action):
            def __call__(self, _: Any, namespace: Any, text: Any, __: Any = None) -> None:
                call(namespace, text)

        self.add_argument(*flags, action=Action, dest=argparse.SUPPRESS, default=argparse.SUPPRESS)


class _Typed(str):
    """A text from the command line."""


class _Text(argparse.Action):
    def __call__(self, _: Any, namespace: Any, text: Any, __: Any = None) -> None:
        namespace[self.dest] = _Typed(text)


def as_setting(value: Any, hint: Any) -> Any:
    """A typed text stays text, but for a plain number where a name or a number is taken."""
    if not isinstance(value, _Typed):
        return str(value) if isinstance(value, Path) else value
    if int in get_args(hint):
        return int(value) if re.fullmatch(r"0|-?[1-9][0-9]*", value) else str(value)
    return None if value == "null" and NoneType in get_args(hint) else str(value)


def parameters_of(kind: type) -> dict[str, inspect.Parameter]:
    """Those of its constructor, and where that takes `**keywords`, those of its bases'."""
    found: dict[str, inspect.Parameter] = {}
    for base in kind.__mro__:
        if "__init__" not in vars(base):
            continue
        _, *own = inspect.signature(vars(base)["__init__"]).parameters.values()
        named = [p for p in own if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        found |= {p.name: p for p in named if p.name not in found}
        if not any(p.kind is p.VAR_KEYWORD for p in own):
            break
    return found


def _takes_text(hint: Any) -> bool:
    types = set(_alternatives(hint))
    return str in types and types <= {str, int, Path, PathLike[str], NoneType}


def _alternatives(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def suggestion(name: str, valid: Collection[str], prefix: str) -> str:
    close = difflib.get_close_matches(name, valid, 1)
    return f"Did you mean {prefix}{close[0]}? " if close else ""


def refuse(error: Exception, hints: dict[str, dict[str, Any]]) -> NoReturn:
    """The parser lists its complaint for each type that a setting may have. One of them matters."""
    text = str(error)
    if found := re.search(r"argument (\S+): expected one argument", text):
        flag = found[1].rpartition("/")[2].removesuffix("_class")
        raise UsageError(
            f"{flag} needs a value. For one that starts with --, write {flag}=VALUE"
        ) from None
    lines = [line.strip(" -") for line in text.splitlines()]
    cause = ([line for line in lines if line and not _NOISE.match(line)] or lines)[-1]
    if not (found := re.search(r'Parser key "(\w+)\.?([^"]*)"', text)):
        raise UsageError(cause) from None
    flag = ".".join(filter(None, found.groups()))
    options = list(map(_in_words, _alternatives(hints.get(found[1], {}).get(found[2]))))
    given = re.findall(r"(?:Got|Given) value: (.*)", text)
    if all(options) and given:
        wanted = " or ".join(dict.fromkeys(options))
        raise UsageError(f"--{flag} takes {wanted}, not {given[0]!r}.") from None
    if "dot import path" in cause:
        cause = f"no class is called {cause.rpartition(' ')[2]}. Letter case counts, as in AdamW."
    raise UsageError(f"Check --{flag}: {cause}") from None


def _in_words(hint: Any) -> str:
    """Empty for a class, whose own error says more."""
    inner = get_args(hint)
    if get_origin(hint) is Literal:
        return ", ".join(map(str, inner))
    if inner in ((int,), (float,)):
        return "a list such as [2,8]"
    return _IN_WORDS.get(hint, "")
