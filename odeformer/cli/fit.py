"""`odeformer fit`."""

import shlex
from argparse import Namespace
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path
from typing import Any, TextIO

import lightning
import yaml
from lightning.pytorch.callbacks import Checkpoint

import odeformer
from odeformer import migrations
from odeformer.cli.evaluate import show_baseline
from odeformer.cli.fit_help import MORE_HELP
from odeformer.cli.flags import config_of, entries_of, own_flags
from odeformer.cli.progress import Progress
from odeformer.errors import UsageError
from odeformer.files.report import shortened
from odeformer.runs.config import CLASSES, Config, class_of, settings_of
from odeformer.runs.fitting import KEYS, fit, whole_config
from odeformer.runs.folder import CHECKPOINT, Folder, first_process, new_folder
from odeformer.runs.keywords import Keywords, built_in, suggestion
from odeformer.runs.run import usual_classes
from odeformer.runs.stopping import Stopped
from odeformer.tasks.common.data import Data
from odeformer.tasks.common.spec import SIZES

_CLASSES_NAMED = 20


def run(arguments: Namespace) -> None:
    fit_with_flags(arguments.rest, arguments.stdout)


def fit_with_flags(argv: Sequence[str], stdout: TextIO) -> None:
    if (text := _help(argv)) is not None:
        print(text, file=stdout)
        return
    entries = entries_of(argv)
    flags = own_flags(entries)
    out, prints = flags.pop("out", None), flags.pop("print_config", False)
    resume, overwrite = flags.pop("resume", False), flags.pop("overwrite", False)
    if resume and not out:
        raise UsageError("--resume needs --out, the folder of the run to go on with.")
    stored = Folder(out).config() if resume else {}
    init = flags.get("init")
    known = stored or (usual_classes(Path(init).expanduser()) if init else {})
    given = flags | config_of(entries, known)
    _refuse_unknown(flags, given)
    if resume and not stored and "model" not in given and not init:
        raise UsageError(f"{out} holds no run to resume. Check --out, or give --model and --data.")
    if prints:
        config = whole_config(given, Folder(out) if stored else None) if known else given
        yaml.safe_dump(_printable(config), stdout, sort_keys=False, allow_unicode=True)
        return
    with nullcontext(out) if out else new_folder("run") as path:
        callbacks = [Progress(), _Announcer(Folder(path))]
        try:
            fit(given, path, resume=resume, overwrite=overwrite, callbacks=callbacks)
        except Stopped:
            if first_process():  # or Lightning would kill the first before it has spoken
                _announce_stop(Folder(path))
                raise


def _refuse_unknown(flags: Config, given: Config) -> None:
    """A flag that `fit` lacks is most often a setting without its prefix."""
    known = (*KEYS, "out", "resume", "overwrite", "print_config")
    for name in [name for name in flags if name not in known]:
        hint = suggestion(name, known, "--")
        owners = [Keywords(key, kind) for key in CLASSES if (kind := class_of(given, key))]
        for owner in [Keywords("trainer"), *owners]:
            if name.partition(".")[0] in owner:
                hint = f"Did you mean --{owner.key}.{name}? "
        raise UsageError(f"fit does not take --{name}. {hint}See: odeformer fit --help")


def _help(argv: Sequence[str]) -> str | None:
    words = [part for word in argv for part in word.split("=", 1)]
    if "--help_all" in words:
        return f"{MORE_HELP}\n\n{Keywords('trainer').help()}"
    values = {flag: value for flag, value in pairwise(words) if not value.startswith("--")}
    for key in CLASSES:
        if f"--{key}.help" in words:
            name = values.get(f"--{key}.help") or values.get(f"--{key}")
            if name is None:
                raise UsageError(f"After --{key}.help, name one of: {', '.join(built_in(key))}")
            return Keywords(key, name).help()
    return None


def _printable(config: Config) -> Config:
    """With its defaults, but for those that would override what follows from the data."""
    shown: Config = {"seed_everything": 0} | config
    shown["trainer"] = Keywords("trainer").completed(config["trainer"])
    if "check_val_every_n_epoch" not in config["trainer"]:
        del shown["trainer"]["check_val_every_n_epoch"]
    for key in filter(config.get, CLASSES):
        name, given = config[key]["class_path"], settings_of(config, key)
        settings = Keywords(key, name).completed(given)
        if key == "model" and "data" in config and name in odeformer.__all__:
            settings = {k: v for k, v in settings.items() if k in given or k not in SIZES}
        shown[key] = {"class_path": name, "init_args": settings}
    return migrations.stamp(shown)


def _announce_stop(folder: Folder) -> None:
    if config := folder.config():
        words = ["odeformer", "fit", "--out", str(folder.path), "--resume"]
        for key in CLASSES:
            if (name := class_of(config, key)) and name not in odeformer.__all__:
                words += [f"--{key}", name]
        words += ["--check", config["check"]] if config.get("check") else []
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
            show_baseline(pl_module, best)


def _describe(data: Data, summary: dict[str, Any]) -> None:
    test = f", {summary['test']:,} to test" if summary["test"] else ""
    left_out = f"{summary['left_out']:,}, as said above" if summary["left_out"] else "nothing"
    print(
        f"Read {summary['train']:,} {data.unit} to train on, {summary['val']:,} to validate{test}. "
        f"Left out {left_out}."
    )
    if columns := summary.get("columns"):
        print("Columns: " + ", ".join(f"{k} from {shortened(v)!r}" for k, v in columns.items()))
    if classes := summary.get("classes"):
        common = sorted(classes, key=lambda name: -classes[name])
        shown = [f"{shortened(name)!r} {classes[name]:,}" for name in common]
        if len(shown) > _CLASSES_NAMED:
            shown[_CLASSES_NAMED - 3 : -3] = ["..."]
        kind = "tags" if getattr(data, "labels", None) == "tags" else "classes"
        print(f"{len(classes):,} {kind}: {', '.join(shown)}")
