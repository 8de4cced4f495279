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
_DOTTED = (*CLASSES, "trainer")  # as in `model.dim: 64`
GIVEN_CLASSES: dict[str, type] = {}  # by a Python program, which may have made them in a function


def config_in(text: str, key: str | None = None) -> Config:
    """What `--config` gives; or with a `key`, `--model` or `--data`, which also take a name."""
    if key and not (text.startswith("{") or text.endswith((".yaml", ".yml", ".json"))):
        return tidied({key: text})
    path, source = Path(text).expanduser(), f"--{key or 'config'} {text}"
    if not text.startswith("{") and not path.is_file():
        raise UsageError(f"{text} is not a file. Check --{key or 'config'}.")
    content = _parsed(text if text.startswith("{") else path.read_bytes(), text)
    return tidied({key: content} if key else content, source)


def read_config(path: Path) -> Config:
    return tidied(_parsed(path.read_bytes(), path), path)


def _parsed(content: str | bytes, source: object) -> Any:
    try:
        return yaml.safe_load(content)
    except yaml.YAMLError as error:
        raise UsageError(f"{source} is not YAML or JSON: {error}. Mend it.") from None


def tidied(config: Any, source: object = "The config") -> Config:
    """In the newest format, and with its short forms, such as `model: Translation`, spelled out."""
    try:
        config = {**config, "trainer": {**(config.get("trainer") or {})}}
        for flag in [name for name in config if name.partition(".")[0] in _DOTTED and "." in name]:
            key, _, name = flag.replace(".init_args.", ".", 1).partition(".")
            own = _section(config.get(key) or {}) if key in CLASSES else config[key]
            config[key] = own | {name: config.pop(flag)}
        for key in CLASSES:
            if section := config.pop(key, None):
                config[key] = _section(section)
    except (TypeError, AttributeError):
        raise UsageError(
            f"{source} is not a config. For an example, see: odeformer fit --print_config"
        ) from None
    return migrations.stamp(migrations.config(config, source))  # so that none is migrated twice


def _section(given: str | type | Config) -> Config:
    if hasattr(given, "state_dict") and not isinstance(given, type):
        raise UsageError(
            "A run must be able to build its task and data again. In place of an instance, give "
            f"{{'class_path': {type(given).__name__}, 'init_args': {{...}}}}."
        )
    rest: Config = {"class_path": given} if isinstance(given, str | type) else {**given}
    name = rest.pop("class_path", None)
    if isinstance(kind := name, type):
        name = f"{kind.__module__}.{kind.__qualname__}"
        GIVEN_CLASSES[name] = kind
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
    lacking = {
        own: name
        for own in CLASSES
        if (name := class_of(stored, own))
        and name not in odeformer.__all__
        and not class_of(given, own)
    }
    if key in lacking:
        flags = " ".join(f"--{own} {name}" for own, name in lacking.items())
        raise UsageError(
            f"{folder} was trained with {' and '.join(lacking.values())}. Opening a run never "
            f"imports a class from outside odeformer. If you trust that, add: {flags} (in Python, "
            f"{lacking})"
        )
    for setting, value in settings_of(stored, key).items():
        if names_a_class(value) and setting not in settings_of(given, key):
            raise UsageError(
                f"{folder} names a class for {key}.{setting}, which is never imported on a "
                f"file's word. If you trust it, give --{key}.{setting} again."
            )


def names_a_class(value: object) -> bool:
    return isinstance(value, dict | list) and "class_path" in str(value)


def as_list(value: Any) -> list[Any]:
    """Of a trainer's callbacks or loggers, which may be one, several, or just on or off."""
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list) else [value]


def data_path(config: Config) -> Path | None:
    path = settings_of(config, "data").get("path")
    return Path(path).expanduser() if isinstance(path, str) else None
