"""Turning `--model.*`, `--data.*`, `--trainer.*` and `--config` into a run's config.

The classes are found first, so the flags may come in any order. A later one overrides an earlier.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from odeformer import migrations
from odeformer.cli.arguments import number_or_text, pairs_of
from odeformer.errors import UsageError
from odeformer.integrate.solver import merged
from odeformer.runs.config import CLASSES, Config, class_of, public_name, read_config, tidied
from odeformer.runs.keywords import Keywords, built_in
from odeformer.tasks.loading import TASKS
from odeformer.training.task import solver_settings

_SECTIONS = (*CLASSES, "trainer")
_SWITCHES = ("resume", "overwrite", "print_config")
_PATHS = ("out", "init", "teacher")


class Entry(NamedTuple):
    name: str  # such as model.dim
    value: Any
    typed: bool  # on the command line, and so still text


def entries_of(argv: Sequence[str]) -> list[Entry]:
    entries: list[Entry] = []
    for name, text in pairs_of(["--config" if word == "-c" else word for word in argv], _SWITCHES):
        if name == "config":
            entries += _entries_in(_config_in(text))
        elif name in _SECTIONS and (text[:1] == "{" or text.endswith((".yaml", ".yml", ".json"))):
            entries += _entries_in(tidied({name: _yaml_in(text)}, f"--{name} {text}"))
        else:
            entries.append(Entry(name.replace(".init_args.", ".", 1), text, True))
    return entries


def _config_in(text: str) -> Config:
    if text[:1] == "{":
        return tidied(_yaml_in(text), f"--config {text}")
    if not Path(text).expanduser().is_file():
        raise UsageError(f"{text} is not a file. Check --config.")
    return read_config(Path(text).expanduser())


def _yaml_in(text: str) -> Any:
    try:
        return yaml.safe_load(text if text[:1] == "{" else Path(text).expanduser().read_bytes())
    except yaml.YAMLError as error:
        raise UsageError(f"{text} is not YAML or JSON: {error}. Mend it.") from None


def _entries_in(config: Config) -> Iterator[Entry]:
    for key, value in config.items():
        if key in migrations.stamp({}):
            continue
        if key not in _SECTIONS:
            yield Entry(key.replace(".init_args.", ".", 1), value, False)
            continue
        if value.get("class_path"):
            yield Entry(key, value["class_path"], False)
        for name, setting in (value["init_args"] if key in CLASSES else value).items():
            yield Entry(f"{key}.{name}", setting, False)


def own_flags(entries: Sequence[Entry]) -> Config:
    """Those that belong to no class, such as `out`."""
    own = [entry for entry in entries if entry.name.partition(".")[0] not in _SECTIONS]
    return {name: _own_value(name, value) if typed else value for name, value, typed in own}


def _own_value(name: str, text: str) -> Any:
    if name in _PATHS:
        if not text:
            raise UsageError(f"--{name} is empty. Give a folder.")
        return text
    value = {"true": True, "false": False}.get(text.lower(), number_or_text(text))
    kind = {"seed_everything": int, "teacher_share": int | float}.get(name, object)
    if not isinstance(value, bool if name in _SWITCHES else kind):
        raise UsageError(f"--{name} cannot be {text!r}. See: odeformer fit --help_all")
    return value


def config_of(entries: Sequence[Entry], known: Config) -> Config:
    """The sections. Where the flags name no class, settings are for that of the `known` config."""
    config: Config = {"trainer": _settings(entries, Keywords("trainer"))}
    for key in CLASSES:
        names = [public_name(str(entry.value)) for entry in entries if entry.name == key]
        flags = [entry.name for entry in entries if entry.name.startswith(f"{key}.")]
        if not names and not flags:
            continue
        name = names[-1] if names else class_of(known, key)
        if name is None or (not names and name not in built_in(key)):  # or it would be imported
            task = TASKS.get(class_of(config, "model") or "")
            choice = name or " or ".join(task.data if task else built_in(key))
            raise UsageError(f"--{flags[0]} needs its class. Add --{key} {choice}")
        settings = _settings(entries, Keywords(key, name))
        config[key] = {"class_path": name if names else None, "init_args": settings}
    return migrations.stamp(config)


def _settings(entries: Sequence[Entry], keywords: Keywords) -> Config:
    settings: Config = {}
    for name, value, typed in entries:
        key, _, flag = name.partition(".")
        if key != keywords.key:
            continue
        if not flag:  # a class that replaces another keeps the settings that it knows
            settings = {k: v for k, v in settings.items() if k in keywords}
            if key == "trainer":
                raise UsageError("--trainer takes a file. Give its settings as --trainer.NAME.")
        elif flag.startswith("solver."):
            change = {flag.removeprefix("solver."): number_or_text(value) if typed else value}
            settings["solver"] = _changed_solver(settings.get("solver"), change, entries)
        elif typed and flag.partition(".")[0].rstrip("+") in keywords:
            settings |= keywords.from_flag(flag, value, settings)
        else:
            settings[flag] = value
    keywords.completed(settings)  # which checks them
    return settings


def _changed_solver(solver: Any, change: Config, entries: Sequence[Entry]) -> Config:
    """A new method drops what it cannot use of a file's solver, but nothing that was typed."""
    typed = {e.name.removeprefix("model.solver.") for e in entries if e.typed}
    solver = solver_settings(solver)
    return merged(solver, change) | {k: v for k, v in solver.items() if k in typed} | change
