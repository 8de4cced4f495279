"""A run's config is a plain dict. `model` and `data` each have a `class_path` and `init_args`."""

from pathlib import Path
from typing import Any

import yaml

import odeformer
from odeformer import migrations
from odeformer.errors import UsageError
from odeformer.integrate.solver import merged

Config = dict[str, Any]
CLASSES = ("model", "data")


def read_config(path: Path) -> Config:
    try:
        return tidied(yaml.safe_load(path.read_bytes()), path)
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not YAML or JSON: {error}. Mend it.") from None


def tidied(config: Any, source: object = "The config") -> Config:
    """In the newest format, and with its short forms, such as `model: Translation`, spelled out."""
    try:
        config = {**config, "trainer": {**(config.get("trainer") or {})}}
        for key in CLASSES:
            if section := config.pop(key, None):
                config[key] = _section(section)
    except (TypeError, AttributeError):
        raise UsageError(
            f"{source} is not a config. For an example, see: odeformer fit --print_config"
        ) from None
    return migrations.stamp(migrations.config(config, source))  # so that none is migrated twice


def _section(given: str | Config) -> Config:
    rest: Config = {"class_path": given} if isinstance(given, str) else {**given}
    name = rest.pop("class_path", None)
    settings = {**(rest.pop("init_args", None) or {}), **rest.pop("dict_kwargs", {})}
    return {"class_path": name and public_name(name), "init_args": settings | rest}


def public_name(class_path: str) -> str:
    """Our classes go by their public names, so that moving a module breaks no stored file."""
    name = class_path.rpartition(".")[2]
    return name if class_path.startswith("odeformer.") and name in odeformer.__all__ else class_path


def class_of(config: Config, key: str) -> str | None:
    return config.get(key, {}).get("class_path")


def settings_of(config: Config, key: str) -> Config:
    return config.get(key, {}).get("init_args", {})


def layered(base: Config, over: Config) -> Config:
    """`over` on top of `base`. Another class takes none of the earlier one's settings."""
    result = base | over | {"trainer": base.get("trainer", {}) | over.get("trainer", {})}
    for key in CLASSES:
        if key in base and class_of(over, key) in (None, class_of(base, key)):
            old, new = settings_of(base, key), settings_of(over, key)
            settings = old | new
            if isinstance(new.get("solver"), dict):
                settings["solver"] = merged(old.get("solver") or {}, new["solver"])
            result[key] = base[key] | {"init_args": settings}
    return result


def require_named(stored: Config, given: Config, key: str, folder: Path) -> None:
    """Refuse to import a class on a file's word."""
    name = class_of(stored, key)
    if name and name not in odeformer.__all__ and not class_of(given, key):
        raise UsageError(
            f"{folder} was trained with {name}, a class from outside odeformer, which is never "
            f"imported on a file's word. If you trust it, add: --{key} {name}"
        )
    for setting, value in settings_of(stored, key).items():
        if names_a_class(value) and setting not in settings_of(given, key):
            raise UsageError(
                f"{folder} names a class for {key}.{setting}, which is never imported on a "
                f"file's word. If you trust it, give --{key}.{setting} again."
            )


def names_a_class(value: object) -> bool:
    return isinstance(value, dict | list) and "class_path" in str(value)
