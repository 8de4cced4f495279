"""Reading flags and building classes from a config, with the parser of LightningCLI."""

import inspect
import json
import sys
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import lightning
import yaml
from lightning.pytorch.cli import LightningArgumentParser

import odeformer
from odeformer.cli.arguments import take_dotted
from odeformer.cli.config import Config, public_name, read_config_file
from odeformer.errors import UsageError
from odeformer.integrate.solver import merged
from odeformer.training.callbacks import check_strategy
from odeformer.training.distillation import TEACHER_SHARE
from odeformer.training.task import Task, solver_settings

FLAGS = ("out", "resume", "print_config")  # of `fit`, which a run does not store


class _Parser(LightningArgumentParser):
    """The command line alone may lack what a stored config has, so it is checked later."""

    defers_checks = False  # as the parsers that it makes for nested classes must not

    def validate(self, *args: Any, **kwargs: Any) -> None:
        if not self.defers_checks:
            super().validate(*args, **kwargs)


class Builder:
    """Parses and builds on request, where LightningCLI would do it all at once."""

    def __init__(self, command: str, description: str = "") -> None:
        for name in odeformer.__all__:  # a class is found by its bare name once it is imported
            getattr(odeformer, name)
        if str(Path.cwd()) not in sys.path:  # for the user's own classes, as `python -m` would
            sys.path.append(str(Path.cwd()))
        self.parser = parser = _Parser(
            prog=f"odeformer {command}",
            description=description,
            exit_on_error=False,
            print_config=None,
        )
        parser.defers_checks = True
        add = parser.add_argument
        add("-c", "--config", action="config", help="A YAML or JSON file of these settings.")
        add("--seed_everything", type=bool | int, default=0, help="Or true for a random seed.")
        parser.add_lightning_class_args(lightning.Trainer, "trainer")
        for key, base in (("model", Task), ("data", lightning.LightningDataModule)):
            parser.add_lightning_class_args(base, key, subclass_mode=True, required=False)
        if command == "fit":
            add("--out", type=str | None, help="The run folder. By default a new one under runs/.")
            add("--resume", action="store_true", help="Go on with the run in --out.")
            add("--init", type=str | None, help="A run to take the weights and tokenizer from.")
            add("--teacher", type=str | None, help="A run whose predictions to learn from.")
            add("--teacher_share", type=float, default=TEACHER_SHARE, help="Of the objective.")
            add("--print_config", action="store_true", help="Print the config and stop.")

    def given(self, argv: Sequence[str], stored: Config) -> Config:
        """Only what the command line and its config files say.

        `--model.*` and `--data.*` may go with a stored class, if that is one of ours.
        """
        argv = [word.replace("--model.init_args.solver.", "--model.solver.") for word in argv]
        argv = [
            json.dumps(read_config_file(Path(word))) if flag in ("-c", "--config") else word
            for flag, word in zip(["", *argv], argv, strict=False)
        ]
        rest, solver = take_dotted(argv, "--model.solver.", self.parser)
        ours = [key for key in ("model", "data") if key in stored]
        ours = [key for key in ours if stored[key]["class_path"] in odeformer.__all__]
        classes = [f"--{key}={stored[key]['class_path']}" for key in ours]
        parsed = self.parser.parse_args([*classes, *rest], defaults=False)
        config = self._plain(parsed)
        if solver and "model" in config:
            settings = config["model"]["init_args"]
            settings["solver"] = merged(solver_settings(settings.get("solver")), solver)
        return config

    def resolved(self, config: Config) -> Config:
        """The config, checked, with every default filled in."""
        parsed = self.parser.parse_object(deepcopy(config))
        try:
            LightningArgumentParser.validate(self.parser, parsed, skip_required=True)
        except (TypeError, KeyError) as error:
            raise UsageError(str(error)) from None
        whole = self._plain(parsed)
        return {key: whole[key] for key in whole if key not in FLAGS}

    def _plain(self, parsed: Any) -> Config:
        config = (
            yaml.safe_load(self.parser.dump(parsed, skip_unset=False, skip_validation=True)) or {}
        )
        config.pop("config", None)
        for key in ("model", "data"):
            if named := config.pop(key, None):
                settings = named.get("init_args", {}) | named.get("dict_kwargs", {})
                config[key] = {
                    "class_path": public_name(named["class_path"]),
                    "init_args": settings,
                }
        return config

    def find(self, named: Config) -> Any:
        """The class that a section of a config names."""
        name = named["class_path"]
        return getattr(odeformer, name) if name in odeformer.__all__ else resolve_name(name)

    def build(self, key: str, config: Config) -> Any:
        kind = self.find(config[key])
        if config[key]["class_path"] in odeformer.__all__:
            resolved = self.resolved({key: config[key]})[key]["init_args"]
            return kind(**{name: resolved[name] for name in config[key]["init_args"]})
        parser = LightningArgumentParser(exit_on_error=False)
        parser.add_class_arguments(kind, key, fail_untyped=False)
        return _instantiate(parser, key, config[key]["init_args"])

    def trainer_settings(self, config: Config) -> dict[str, Any]:
        """The trainer's arguments that the config gives, with their objects built."""
        given = config.get("trainer", {})
        check_strategy(given.get("strategy"))
        parser = LightningArgumentParser(exit_on_error=False)
        parser.add_lightning_class_args(lightning.Trainer, "trainer")
        built = _instantiate(parser, "trainer", given)
        defaults = inspect.signature(lightning.Trainer).parameters
        return {name: built[name] for name in given if given[name] != defaults[name].default}


def _instantiate(parser: LightningArgumentParser, key: str, settings: Config) -> Any:
    """Classes that the user named refuse their settings with a plain `ValueError`."""
    try:
        return parser.instantiate(parser.parse_object({key: deepcopy(settings)}))[key]
    except ValueError as error:
        raise UsageError(str(error)) from error
