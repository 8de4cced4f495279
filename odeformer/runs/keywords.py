"""Finding the classes that a config names, checking their settings, and building them."""

import difflib
import inspect
import re
from argparse import ArgumentError
from collections.abc import Collection
from copy import deepcopy
from functools import lru_cache
from os import PathLike
from pathlib import Path
from pkgutil import resolve_name
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import jsonargparse
import lightning
import yaml

import odeformer
from odeformer.errors import UsageError
from odeformer.runs.config import Config
from odeformer.training.task import Task

_BASES = {"model": Task, "data": lightning.LightningDataModule}
_STAND_IN = "text"  # for a user's text, which the parser would read as YAML
_PARSER_NOISE = re.compile(r"Given value|Errors:|Subtypes:|Expected an? (<class|dict|list|bool)")
_IN_WORDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    NoneType: "null",
}


def built_in(key: str) -> list[str]:
    """The names that `model` or `data` takes."""
    kinds = {name: getattr(odeformer, name) for name in odeformer.__all__}
    bases = (odeformer.Task, odeformer.RoundTask)
    return [name for name, kind in kinds.items() if _serves(kind, key) and kind not in bases]


def find_class(key: str, name: str) -> Any:
    try:
        kind = getattr(odeformer, name) if name in odeformer.__all__ else resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        if "." in name:
            raise UsageError(f"--{key} {name} cannot be imported ({error}). Check it.") from None
        kind = None
    if not _serves(kind, key):
        raise UsageError(
            f"--{key} cannot be {name}. Choose one of {', '.join(built_in(key))}, or give the "
            f"import path of your own {_BASES[key].__name__}."
        )
    return kind


def _serves(kind: Any, key: str) -> bool:
    return isinstance(kind, type) and issubclass(kind, _BASES[key])


def suggestion(name: str, valid: Collection[str], prefix: str) -> str:
    close = difflib.get_close_matches(name, valid, 1)
    return f"Did you mean {prefix}{close[0]}? " if close else ""


class _Parser(jsonargparse.ArgumentParser):
    """It gets one setting at a time, so it must not miss the others."""

    partial = False  # as the parsers are that it makes for nested classes

    def validate(self, *args: Any, **kwargs: Any) -> None:
        if not self.partial:
            super().validate(*args, **kwargs)


@lru_cache(maxsize=32)
def _parser_for(key: str, kind: type) -> _Parser:
    """Reading a class's signature and docstrings is slow, and a command needs each many times."""
    parser = _Parser(prog="odeformer fit", usage="%(prog)s [flags]", exit_on_error=False)
    parser.partial = True
    parser.add_class_arguments(kind, key, fail_untyped=False, instantiate=False, sub_configs=True)
    return parser


class Keywords:
    """Those of the class behind `model`, `data` or `trainer`. It takes and gives plain values."""

    def __init__(self, key: str, name: str = "Trainer") -> None:
        self.key, self.name = key, name
        self.kind: Any = lightning.Trainer if key == "trainer" else find_class(key, name)
        self._parser = _parser_for(key, self.kind)
        self._types = {
            action.dest.removeprefix(f"{key}."): getattr(action, "_typehint", Any)
            for action in self._parser._actions
            if action.dest.startswith(f"{key}.") and not action.dest.endswith(".help")
        }

    def __contains__(self, name: object) -> bool:
        """A dataclass has a keyword for each of its fields."""
        return any(known.partition(".")[0] == name for known in self._types)

    def help(self) -> str:
        return self._parser.format_help()

    def from_flag(self, flag: str, text: str, earlier: Config) -> Config:
        """The setting that `--key.flag text` gives. `flag` may reach into an `earlier` one."""
        name = re.split(r"[.+]", flag)[0]
        if name == flag and self._takes_text(name):
            types = get_args(self._types[name])
            if int in types:  # a name or a number
                return {name: int(text) if re.fullmatch(r"0|-?[1-9][0-9]*", text) else text}
            return {name: None if text == "null" and NoneType in types else text}
        before = self._parsed({name: earlier[name]} if name in earlier else {})
        self._require(name)
        try:
            parsed = self._parser.parse_args([f"--{self.key}.{flag}={text}"], before, None, False)
        except ArgumentError as error:
            raise self._refusal(flag, text, error) from None
        return self._plain(parsed)

    def completed(self, settings: Config) -> Config:
        """Checked, and with every default."""
        return self._plain(self._parsed(settings, defaults=True)) | self._texts(settings)

    def objects(self, settings: Config) -> dict[str, Any]:
        """The keywords, with the classes that they name built."""
        try:
            built = self._parser.instantiate(self._parsed(settings, defaults=True))[self.key]
        except (ValueError, TypeError, ArgumentError) as error:  # of a class that the user named
            raise UsageError(f"Check --{self.key}.*: {_cause(error)}") from error
        return {name: built[name] for name in settings} | self._texts(settings)

    def build(self, settings: Config) -> Any:
        arguments = self.objects(settings)
        for name, parameter in inspect.signature(self.kind).parameters.items():
            needed = parameter.default is parameter.empty and name in self
            if needed and arguments.get(name) is None:
                raise UsageError(f"{self.name} needs --{self.key}.{name}. Give it.")
        try:
            return self.kind(**arguments)
        except ValueError as error:
            if self.name in odeformer.__all__:
                raise
            raise UsageError(str(error)) from error  # how a user's class refuses a setting

    def _parsed(self, settings: Config, defaults: bool = False) -> jsonargparse.Namespace:
        parsed = self._parser.get_defaults() if defaults else jsonargparse.Namespace()
        for name, value in (settings | dict.fromkeys(self._texts(settings), _STAND_IN)).items():
            self._require(name)
            try:
                one = self._parser.parse_object({self.key: {name: deepcopy(value)}}, defaults=False)
            except ArgumentError as error:
                raise self._refusal(name, value, error) from None
            parsed.update(one)
        return parsed

    def _plain(self, parsed: jsonargparse.Namespace) -> Config:
        dumped = yaml.safe_load(self._parser.dump(parsed, skip_unset=False, skip_validation=True))
        return (dumped or {}).get(self.key) or {}

    def _takes_text(self, name: str) -> bool:
        types = set(get_args(self._types.get(name)) or [self._types.get(name)])
        return str in types and types <= {str, int, Path, PathLike[str], NoneType}

    def _texts(self, settings: Config) -> Config:
        texts = {k: v for k, v in settings.items() if isinstance(v, str | Path)}
        return {name: str(text) for name, text in texts.items() if self._takes_text(name)}

    def _require(self, name: str) -> None:
        if name not in self:
            listing = "--help_all" if self.key == "trainer" else f"--{self.key}.help {self.name}"
            raise UsageError(
                f"{self.name} has no setting {name}. "
                f"{suggestion(name, self._types, f'--{self.key}.')}For all: odeformer fit {listing}"
            )

    def _refusal(self, flag: str, value: object, error: Exception) -> UsageError:
        hint = self._types.get(flag)
        alternatives = get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint]
        options = list(dict.fromkeys(map(_in_words, alternatives)))
        if all(options):
            return UsageError(f"--{self.key}.{flag} takes {' or '.join(options)}, not {value!r}.")
        return UsageError(f"--{self.key}.{flag} cannot be {value!r}: {_cause(error)}")


def _cause(error: Exception) -> str:
    """The parser lists its complaint for each type that a setting may have. One of them matters."""
    lines = [line.strip(" -") for line in str(error).splitlines()]
    telling = [line for line in lines if line and not _PARSER_NOISE.match(line)]
    return (telling or lines)[-1]


def _in_words(hint: Any) -> str:
    """Empty for a class, whose own error says more."""
    inner = get_args(hint)
    if get_origin(hint) is Literal:
        return ", ".join(map(str, inner))
    if inner in ((int,), (float,)):
        return "a list such as [2,8]"
    return _IN_WORDS.get(hint, "")
