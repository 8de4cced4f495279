"""The LightningCLI that parses and builds for `fit`, and for the commands that score a run."""

import inspect
from argparse import ArgumentError
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import fields
from functools import partial
from typing import Any

import lightning
import yaml
from jsonargparse import Namespace
from lightning.pytorch.cli import LightningCLI

import odeformer
from odeformer import migrations
from odeformer.errors import UsageError
from odeformer.integrate.solver import Solver, merged
from odeformer.runs.classes import find_class
from odeformer.runs.config import CLASSES, Config, class_of, config_in, settings_of
from odeformer.runs.parser import Parser, as_setting, parameters_of, refuse, suggestion
from odeformer.runs.words import number_or_text, prepared
from odeformer.training.sharding import check_strategy
from odeformer.training.task import solver_settings

_SECTIONS = (*CLASSES, "trainer")
PATHS = ("init", "teacher", "check")  # which stay texts
OPTIONS = ("teacher_share", "new_data")
JOB_KEYS = ("out", "resume", "overwrite", "ckpt_path")  # which the command has read by now
OBJECTS = ("optimizer", "lr_scheduler")


class CLI(LightningCLI):
    """A subclass builds in `instantiate_classes`: the data first, which gives the task its sizes.

    Args:
        classes: The names of the `model` and the `data`, where they are known.
        args: A config, or flags as `words.config_flags` gives them.

    Attributes:
        given: The config of the `args` alone, without any default.
    """

    command = "fit"

    def __init__(self, classes: dict[str, str], args: Config | Sequence[str]) -> None:
        self.names = classes | {"trainer": "Trainer"}
        self.kinds = {key: find_class(key, name) for key, name in classes.items()}
        self.hints: dict[str, dict[str, Any]] = {}  # by section, the type of each setting
        self._named: set[str] = set()
        self._typed_solver: Config = {}
        super().__init__(
            args=args,  # type: ignore[arg-type]
            run=False,
            save_config_callback=None,  # the run's folder keeps it
            seed_everything_default=False,  # until the run that it resumes has had its say
            load_from_checkpoint_support=False,  # which would import a class on a file's word
            parser_class=Parser,
            parser_kwargs={"exit_on_error": False, "allow_abbrev": False, "add_help": False},
        )

    def init_parser(self, **settings: Any) -> Parser:
        parser = Parser(prog=f"odeformer {self.command}", **settings)
        parser.partial = True
        parser.on_flag(
            "-c", "--config", call=lambda so_far, text: self._add(config_in(text), so_far)
        )
        return parser

    def add_core_arguments_to_parser(self, parser: Any) -> None:
        parser.add_lightning_class_args(lightning.Trainer, "trainer")
        self.hints["trainer"] = {
            n: p.annotation for n, p in parameters_of(lightning.Trainer).items()
        }
        for key, kind in self.kinds.items():
            self.hints[key] = parser.add_settings(kind, key)
            parser.on_flag(f"--{key}_class", call=partial(self._add_section, key))
        for setting in fields(Solver) if self.takes("model", "solver") else ():
            change = partial(self._change_solver, setting.name)
            parser.on_flag(f"--model.solver.{setting.name}", call=change)

    def add_arguments_to_parser(self, parser: Any) -> None:
        for name in PATHS:
            parser.add_argument(f"--{name}")
        parser.add_argument("--teacher_share", type=float | None)
        parser.add_argument("--new_data", type=bool | None)

    def parse_arguments(self, parser: Any, args: Any) -> None:
        with self._short_errors():
            if isinstance(args, dict):
                self._add(args, parsed := Namespace())
            else:
                for word in args:
                    self._require_flag(word)
                parsed = parser.parse_args(prepared(args), defaults=False)
        self.given = self._as_config(parsed)
        self.config = Namespace(seed_everything=False)

    def instantiate_classes(self) -> None:
        """As it stands, it only parses."""

    def takes(self, key: str, name: str) -> bool:
        return name in self.hints.get(key, ())

    def completed(self, key: str, settings: Config) -> Config:
        """Checked, and with every default."""
        complete = self._plain(self._parsed(key, settings)).get(key, {})
        return {name: complete[name] for name in self.hints[key] if name in complete}

    def objects(self, key: str, settings: Config) -> dict[str, Any]:
        """The keywords, with the classes that they name built."""
        try:
            built = self.parser.instantiate(self._parsed(key, settings))[key]
        except (ValueError, TypeError, ArgumentError) as error:  # of a class that the user named
            if isinstance(error, UsageError):
                raise
            raise UsageError(f"Check --{key}.*: {str(error).splitlines()[-1].strip()}") from error
        return {name: built[name] for name in settings}

    def build(self, key: str, settings: Config) -> Any:
        kind, name, arguments = self.kinds[key], self.names[key], self.objects(key, settings)
        for setting, parameter in inspect.signature(kind).parameters.items():
            needed = parameter.default is parameter.empty and self.takes(key, setting)
            if needed and arguments.get(setting) is None:
                raise UsageError(f"{name} needs --{key}.{setting}. Give it.")
        try:
            return kind(**arguments)
        except ValueError as error:
            if name in odeformer.__all__:
                raise
            raise UsageError(str(error)) from error  # how a user's class refuses a setting

    def trainer_objects(self, given: Config) -> dict[str, Any]:
        """The trainer's keywords that are not at their defaults, with their objects built."""
        check_strategy(given.get("strategy"))
        defaults = self.completed("trainer", {})
        changed = {k: v for k, v in given.items() if k not in defaults or v != defaults[k]}
        return self.objects("trainer", changed)

    def _add(self, config: Config, so_far: Namespace) -> None:
        """A config's settings. Those of a class that was replaced are kept where they are known."""
        flat = {
            k: v for k, v in config.items() if k not in (*CLASSES, *JOB_KEYS, *migrations.stamp({}))
        }
        for key in self.kinds.keys() & config.keys():
            settings, name = settings_of(config, key), class_of(config, key)
            replaced = name not in (None, self.names[key])
            flat[key] = {k: v for k, v in settings.items() if not replaced or self.takes(key, k)}
            self._named |= {key} if name else set()
        if "solver" in flat.get("model", ()):
            flat["model"]["solver"] = solver_settings(flat["model"]["solver"])
            self._typed_solver = {}
        for key, value in flat.items():
            for name in value if key in _SECTIONS else [None]:
                self._require_flag(f"--{key}.{name}" if name else f"--{key}")
        so_far.update(self.parser.parse_object(deepcopy(flat), defaults=False))

    def _add_section(self, key: str, so_far: Namespace, text: str) -> None:
        self._add(config_in(text, key), so_far)

    def _change_solver(self, name: str, so_far: Namespace, text: str) -> None:
        """A new method drops what it cannot use of a file's solver, but nothing that was typed."""
        self._typed_solver[name] = value = number_or_text(text)
        earlier = solver_settings(so_far.get("model.solver"))
        so_far["model.solver"] = merged(earlier, {name: value}) | self._typed_solver

    def _parsed(self, key: str, settings: Config) -> Namespace:
        for name in settings:
            self._require_flag(f"--{key}.{name}")
        with self._short_errors():
            parsed = self.parser.parse_object({key: deepcopy(settings)})
        return Namespace({key: parsed.get(key) or Namespace()})

    def _plain(self, parsed: Namespace) -> Config:
        parsed = parsed.clone()
        for key, hints in self.hints.items():
            for name in hints.keys() & vars(parsed.get(key) or Namespace()).keys():
                parsed[key][name] = as_setting(parsed[key][name], hints[name])
        dumped = self.parser.dump(parsed, skip_unset=False, skip_validation=True)
        return yaml.safe_load(dumped) or {}

    def _as_config(self, parsed: Namespace) -> Config:
        config: Config = {"trainer": {}} | self._plain(parsed)
        for key in self.kinds.keys() & {*config, *self._named}:
            name = self.names[key] if key in self._named else None
            config[key] = {"class_path": name, "init_args": config.get(key) or {}}
        return migrations.stamp(config)

    def _require_flag(self, word: str) -> None:
        """A flag that is unknown is most often a setting without its prefix."""
        flag = word.removeprefix("--").partition("=")[0]
        key, name, *_ = [*flag.replace("+", "").replace(".init_args", "", 1).split("."), ""]
        if key in _SECTIONS and name and not self.takes(key, name):
            listing = "--help_all" if key == "trainer" else f"--{key}.help {self.names[key]}"
            hint = suggestion(name, self.hints[key], f"--{key}.")
            raise UsageError(
                f"{self.names[key]} has no setting {name}. {hint}For all: odeformer fit {listing}"
            )
        known = ("config", "seed_everything", *OPTIONS, *_SECTIONS, *PATHS, *OBJECTS)
        if word.startswith("--") and key not in known:
            owners = [
                f"Did you mean --{own}.{flag}? " for own in self.hints if self.takes(own, key)
            ]
            hint = owners[0] if owners else suggestion(key, (*known, *JOB_KEYS), "--")
            raise UsageError(
                f"{self.command} does not take --{flag}. {hint}See: odeformer {self.command} --help"
            )

    @contextmanager
    def _short_errors(self) -> Iterator[None]:
        try:
            yield
        except ArgumentError as error:
            if isinstance(error.__context__, UsageError):
                raise error.__context__ from None
            refuse(error, self.hints)
