"""Configs as plain dicts: how they name classes, how they layer, and what a stored one may say."""

from pathlib import Path
from typing import Any

import yaml

import odeformer
from odeformer import migrations
from odeformer.errors import UsageError
from odeformer.integrate.solver import merged
from odeformer.training.run_folder import RUN_CONFIG

Config = dict[str, Any]
LIMITS = ("max_epochs", "max_steps")
_OBJECTS = ("callbacks", "logger", "plugins", "profiler", "strategy", "accelerator")


def public_name(class_path: str) -> str:
    """Our classes go by their public names, so that moving a module breaks no stored file."""
    name = class_path.rpartition(".")[2]
    return name if class_path.startswith("odeformer.") and name in odeformer.__all__ else class_path


def layered(base: Config, over: Config) -> Config:
    """`over` on top of `base`."""
    result = base | over
    trainer = base.get("trainer", {})
    if any(limit in over.get("trainer", {}) for limit in LIMITS):
        trainer = {name: value for name, value in trainer.items() if name not in LIMITS}
    result["trainer"] = trainer | over.get("trainer", {})
    for key in ("model", "data"):
        old, new = base.get(key), over.get(key)
        if old and new and old["class_path"] == new["class_path"]:
            settings = old["init_args"] | new["init_args"]
            if solver := new["init_args"].get("solver"):
                settings["solver"] = merged(old["init_args"].get("solver") or {}, solver)
            result[key] = new | {"init_args": settings}
    return result


def read_config_file(path: Path) -> Config:
    config = yaml.safe_load(path.read_bytes())
    for key in filter(config.get, ("model", "data")):
        named = {"class_path": config[key]} if isinstance(config[key], str) else config[key]
        config[key] = {"init_args": {}} | named
    return migrations.config(config, path)


def read_stored(folder: Path) -> Config:
    """A run's config, without the trainer's objects, which would be imported on its word."""
    path = folder / RUN_CONFIG
    if not path.exists():
        return {}
    try:
        config = yaml.safe_load(path.read_bytes())
        trainer = config["trainer"]
        config["trainer"] = {k: v for k, v in trainer.items() if not _names_a_class(k, v)}
        config["left_out"] = [name for name in trainer if name not in config["trainer"]]
        for key in filter(config.get, ("model", "data")):
            named = config[key]
            config[key] = {
                "class_path": str(named["class_path"]),
                "init_args": {**named["init_args"]},
            }
    except (yaml.YAMLError, TypeError, KeyError, AttributeError) as error:
        raise UsageError(f"{path} is damaged ({error!r}). Copy it again.") from None
    config = migrations.config(config, path)
    return {key: config[key] for key in config if key in _STORED}


_STORED = (
    "seed_everything",
    "trainer",
    "model",
    "data",
    "init",
    "teacher",
    "teacher_share",
    "left_out",
)


def _names_a_class(name: str, value: object) -> bool:
    if name not in _OBJECTS:
        return isinstance(value, dict) and "class_path" in value
    return isinstance(value, dict | list) or (isinstance(value, str) and not value.isidentifier())


def require_named(stored: Config, given: Config, key: str, folder: Path) -> None:
    """Refuse to use a stored class from outside the package that the user has not named."""
    if key in stored and key not in given and stored[key]["class_path"] not in odeformer.__all__:
        name = stored[key]["class_path"]
        raise UsageError(
            f"{folder} was trained with {name}, a class from outside odeformer, which is never "
            f"imported on a file's word. If you trust it, add: --{key} {name}"
        )
    if key in stored:
        repeated = given.get(key, {}).get("init_args", {})
        for name, value in stored[key]["init_args"].items():
            if name not in repeated and "class_path" in str(value) and not isinstance(value, str):
                raise UsageError(
                    f"{folder} names a class for {key}.{name}, which is never imported on a "
                    f"file's word. If you trust it, give --{key}.{name} again."
                )
