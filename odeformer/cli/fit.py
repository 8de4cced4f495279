"""`odeformer fit`."""

import json
import shlex
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path
from typing import Any, TextIO

import lightning
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.cli import LightningArgumentParser

import odeformer
from odeformer.cli.fit_help import MORE_HELP
from odeformer.cli.print_config import print_config
from odeformer.cli.progress import Progress
from odeformer.errors import UsageError
from odeformer.files.report import shortened
from odeformer.runs.classes import BUILT_IN, configs_in, find_class
from odeformer.runs.cli import CLI, JOB_KEYS, OPTIONS, PATHS
from odeformer.runs.config import CLASSES, class_of
from odeformer.runs.fitting import Job, train, whole_config
from odeformer.runs.folder import CHECKPOINT, Folder, first_process, new_folder
from odeformer.runs.stopping import Stopped
from odeformer.runs.words import config_flags
from odeformer.tasks.common.data import Data

_OVERRULED = {
    "--optimizer": ("optimizer", "lr", "weight_decay", "schedule", "warmup"),
    "--lr_scheduler": ("schedule", "warmup"),
}
_CLASSES_NAMED = 20


def run(arguments: Namespace) -> None:
    fit_with_flags(arguments.rest, arguments.stdout)


def fit_with_flags(argv: Sequence[str], stdout: TextIO) -> None:
    if (text := _help(argv)) is not None:
        print(text, file=stdout)
        return
    flags, words = config_flags(argv)
    own, others = _own_flags(flags, words)
    flags += others
    if own.resume and not own.out:
        raise UsageError("--resume needs --out, the folder of the run to go on with.")
    _refuse_overruled(flags)
    job = Job(Folder(own.out or ""), own.resume, own.overwrite, own.ckpt_path)
    if own.print_config is not None:
        cli = CLI(job.classes(flags), flags)
        known = job.earlier or cli.given.get("init")
        config = whole_config(cli.given, job.earlier) if known else cli.given
        print_config(cli, config, own.print_config, stdout)
        return

    with nullcontext(own.out) if own.out else new_folder("run", _root(flags)) as path:
        job.folder = Folder(path)
        job.callbacks = [Progress(), _Announcer(job.folder)]
        try:
            train(job, flags)
        except Stopped:
            if first_process():  # or Lightning would kill the first before it has spoken
                _announce_stop(job.folder)
                raise


def _own_flags(flags: list[str], words: list[str]) -> tuple[Namespace, list[str]]:
    """Those that say where the run goes, which a config file may give too, and the others."""
    parser = ArgumentParser(allow_abbrev=False, exit_on_error=False, add_help=False)
    for name in ("out", "ckpt_path", *PATHS, *OPTIONS):
        parser.add_argument(f"--{name}")
    for name in ("resume", "overwrite"):
        parser.add_argument(f"--{name}", nargs="?", const=True, default=False, type=_switch)
    parser.add_argument("--print_config", nargs="?", const="")
    for config in configs_in(flags):
        parser.set_defaults(**{name: config[name] for name in JOB_KEYS if name in config})
    own, unknown = parser.parse_known_args(words)
    if unknown and not unknown[0].startswith("--"):
        raise UsageError(f"{unknown[0]!r} follows no flag. Put a value with spaces in quotes.")
    for name in ("out", "init", "teacher"):
        if getattr(own, name) == "":
            raise UsageError(f"--{name} is empty. Give a folder.")
    given = {name: getattr(own, name) for name in (*PATHS, *OPTIONS)}
    return own, [f"--{name}={v}" for name, v in given.items() if v is not None] + unknown[:1]


def _switch(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ArgumentTypeError(f"must be true or false, not {text!r}")
    return text.lower() == "true"


def _refuse_overruled(flags: list[str]) -> None:
    names = {flag.partition("=")[0] for flag in flags}
    for flag, overruled in _OVERRULED.items():
        for name in (f"--model.{name}" for name in overruled):
            if {flag, name} <= names:
                raise UsageError(f"{flag} takes the place of {name}. Give {flag}.* instead.")


def _root(flags: list[str]) -> Path:
    """`--trainer.default_root_dir`, under which new runs go."""
    roots = [config.get("trainer", {}).get("default_root_dir") for config in configs_in(flags)]
    return Path(next(filter(None, reversed(roots)), "")).expanduser()


def _help(argv: Sequence[str]) -> str | None:
    words = [part for word in argv for part in word.split("=", 1)]
    if "--help_all" in words:
        return f"{MORE_HELP}\n\n{_settings_help('trainer', lightning.Trainer)}"
    values = {flag: value for flag, value in pairwise(words) if not value.startswith("--")}
    for key in CLASSES:
        if f"--{key}.help" in words:
            name = values.get(f"--{key}.help") or values.get(f"--{key}")
            if name is None:
                raise UsageError(f"After --{key}.help, name one of: {', '.join(BUILT_IN[key])}")
            return _settings_help(key, find_class(key, name))
    return None


def _settings_help(key: str, kind: type) -> str:
    parser = LightningArgumentParser(prog="odeformer fit", usage="%(prog)s [flags]")
    parser.add_lightning_class_args(kind, key)
    return parser.format_help()


def _announce_stop(folder: Folder) -> None:
    if config := folder.config():
        words = ["odeformer", "fit", "--out", str(folder.path), "--resume"]
        for key in CLASSES:
            if (name := class_of(config, key)) and name not in odeformer.__all__:
                words += [f"--{key}", name]
        words += ["--check", config["check"]] if config.get("check") else []
        if callbacks := config["trainer"].get("callbacks"):
            words += ["--trainer.callbacks", json.dumps(callbacks)]
        saved = "Stopped" if folder.has(CHECKPOINT) else "Stopped before a checkpoint"
        print(f"{saved}. To go on: {shlex.join(words)}")


class _Announcer(Checkpoint):
    """Says what was read and how it went. As a `Checkpoint` it follows those that write that."""

    def __init__(self, folder: Folder) -> None:
        self.folder, self._trained = folder, False

    def on_train_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero:
            data = trainer.datamodule  # type: ignore[attr-defined]
            if isinstance(data, Data):
                _describe(data, self.folder.summary())
            weights = sum(p.numel() for p in pl_module.parameters() if p.requires_grad)
            print(f"Training {weights:,} parameters into {self.folder.path}")

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._trained = True

    def on_fit_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        if not trainer.is_global_zero:
            return
        if trainer.global_step and not self._trained:
            print(
                f"The run has reached its limit after {trainer.global_step:,} updates. To train "
                "longer, raise --trainer.max_steps, .max_epochs or .max_time."
            )
        for rule in trainer.early_stopping_callbacks if trainer.should_stop else ():
            if rule.wait_count >= max(1, rule.patience):
                print(
                    f"Stopped early, after {trainer.global_step:,} updates: {rule.monitor} had "
                    f"not improved in {rule.wait_count} validation(s)."
                )
        if best := self.folder.best():
            metrics = ", ".join(f"{name} {value:.4g}" for name, value in best.items())
            print(f"The best model is in {self.folder.path}. On validation data: {metrics}")
            pl_module.compare(best)


def _describe(data: Data, summary: dict[str, Any]) -> None:
    test = f", {summary['test']:,} to test" if summary["test"] else ""
    left_out = f"{summary['left_out']:,}, as said above" if summary["left_out"] else "nothing"
    print(
        f"Read {summary['train']:,} {data.unit} to train on, {summary['val']:,} to validate{test}. "
        f"Left out {left_out}."
    )
    if line := data.summary_line():
        print(line)
    if columns := summary.get("columns"):
        print("Columns: " + ", ".join(f"{k} from {shortened(v)!r}" for k, v in columns.items()))
    if classes := summary.get("classes"):
        common = sorted(classes, key=lambda name: -classes[name])
        shown = [f"{shortened(name)!r} {classes[name]:,}" for name in common]
        if len(shown) > _CLASSES_NAMED:
            shown[_CLASSES_NAMED - 3 : -3] = ["..."]
        kind = "tags" if getattr(data, "labels", None) == "tags" else "classes"
        print(f"{len(classes):,} {kind}: {', '.join(shown)}")
