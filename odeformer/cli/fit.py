"""`odeformer fit`."""

import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

import lightning
import yaml

from odeformer import migrations
from odeformer.cli.announce import announce_baseline, announce_data
from odeformer.cli.arguments import take_dotted
from odeformer.cli.assembly import assemble
from odeformer.cli.builder import FLAGS, Builder
from odeformer.cli.claim import claimed, first_process, new_folder, refuse_overwriting
from odeformer.cli.config import Config, layered, read_stored, require_named
from odeformer.cli.data_record import SEEN, read_summary
from odeformer.cli.resuming import checkpoint_in, resume_command, warn_of_changed_data
from odeformer.cli.start import usual_classes
from odeformer.cli.trainer import fill_budget, make_trainer
from odeformer.data.base import Data
from odeformer.errors import UsageError
from odeformer.inputs.spec import SIZES
from odeformer.models import saving
from odeformer.models.registry import TASKS
from odeformer.training.best_model import best_figures
from odeformer.training.run_folder import CHECKPOINT, PLOT, RunFolder, holds_run
from odeformer.training.sharding import check_shardable
from odeformer.training.stopping import Stopped, reporting_stops

_DATA = dict.fromkeys(name for entry in TASKS.values() for name in entry.data)
_DESCRIPTION = f"""Train a model into a run folder. --model is one of {", ".join(TASKS)}. --data is
one of {", ".join(_DATA)}. Either also takes the import path of your own class. For a class's
settings: --model.help NAME, --data.help NAME."""


def run(arguments: Namespace) -> None:
    fit(arguments.rest, arguments.stdout)


def fit(argv: Sequence[str], stdout: TextIO) -> None:
    builder = Builder("fit", _DESCRIPTION)
    argv = ["--help" if word == "--help_all" else word for word in argv]  # the parser's own
    if any(word == "--help" or ".help" in word.partition("=")[0] for word in argv):
        sys.stdout = stdout  # restored by `main`
    config, stored, flags = _configure(builder, argv)
    if flags["print_config"]:
        printable = migrations.stamp(_printable(builder, config))
        yaml.safe_dump(printable, stdout, sort_keys=False, allow_unicode=True)
        return
    out = Path(flags["out"]).expanduser() if flags["out"] else new_folder("run")
    with claimed(out, new=not flags["out"]):
        _check_folder(out, flags["resume"], stored)
        try:
            _train(builder, config, stored, out)
        except Stopped:
            if not first_process():  # or Lightning would kill the first before it has spoken
                return
            saved = "Stopped" if (out / CHECKPOINT).exists() else "Stopped before a checkpoint"
            print(f"{saved}. To go on: {resume_command(out, config)}")
            raise


def _train(builder: Builder, config: Config, stored: Config, out: Path) -> None:
    seed = config.get("seed_everything", 0)
    if seed is not False:
        seed = None if seed is True else seed
        config["seed_everything"] = lightning.seed_everything(seed, workers=True, verbose=False)
    checkpoint = checkpoint_in(out) if stored else None
    task, data = assemble(builder, config, stored, out, fresh=checkpoint is None)
    if not stored and first_process():
        tokenizer = getattr(getattr(task, "model", None), "tokenizer", None)
        names = [PLOT, *[saving.TOKENIZER] * hasattr(tokenizer, "to_json")]
        refuse_overwriting(out, names if read_summary(out) else [*names, SEEN])

    fill_budget(config.setdefault("trainer", {}), task.budget)
    folder = RunFolder(out, config)
    trainer = make_trainer(config["trainer"], builder.trainer_settings(config), folder, data)
    check_shardable(task, trainer)  # before the other processes start
    weights = sum(p.numel() for p in task.parameters() if p.requires_grad)
    if isinstance(data, Data):
        record = announce_data(data, out, bool(stored), trainer.is_global_zero)
        trainer.callbacks.insert(0, record)  # type: ignore[attr-defined]
    if trainer.is_global_zero:
        if checkpoint is not None:
            warn_of_changed_data(data, stored, config, out)
        print(f"Training {weights:,} parameters into {out}")
    with reporting_stops(trainer):
        trainer.fit(task, datamodule=data, ckpt_path=checkpoint, weights_only=True)
    if not trainer.is_global_zero:
        return
    if checkpoint is not None and trainer.global_step and not folder.place.moved:
        print(
            f"The run has reached its limit after {trainer.global_step:,} updates. To train "
            "longer, raise --trainer.max_steps, .max_epochs or .max_time."
        )
    elif trainer.should_stop:
        _announce_early_stop(trainer)
    if best := best_figures(out):
        figures = ", ".join(f"{name} {value:.4g}" for name, value in best.items())
        print(f"The best model is in {out}. On validation data: {figures}")
        announce_baseline(task, best)


def _announce_early_stop(trainer: lightning.Trainer) -> None:
    for rule in trainer.early_stopping_callbacks:
        if rule.wait_count >= max(1, rule.patience):
            print(
                f"Stopped early, after {trainer.global_step:,} updates: {rule.monitor} had not "
                f"improved in {rule.wait_count} validation(s)."
            )


def _printable(builder: Builder, config: Config) -> Config:
    """With its defaults, but for those that would override what follows from the data."""
    resolved = builder.resolved(config)
    if "check_val_every_n_epoch" not in config.get("trainer", {}):
        del resolved["trainer"]["check_val_every_n_epoch"]
    if "data" in config and config.get("model", {}).get("class_path") in TASKS:
        given, settings = config["model"]["init_args"], resolved["model"]["init_args"]
        for name in SIZES:
            if name not in given and settings.get(name) is not None:
                del settings[name]
    return resolved


def _configure(builder: Builder, argv: Sequence[str]) -> tuple[Config, Config, Config]:
    """The config so far, the stored one if this is a resume, and `fit`'s own flags."""
    stored: Config = {}
    if "--resume" in argv:
        out = take_dotted(argv, "--out", builder.parser)[1].get("")
        stored = {} if out is None else read_stored(Path(str(out)).expanduser())
    if not stored and (init := take_dotted(argv, "--init", builder.parser)[1].get("")):
        config = builder.given(argv, usual_classes(Path(str(init)).expanduser()))
    else:
        config = builder.given(argv, stored)
    flags = {name: config.pop(name, None) for name in FLAGS}
    if flags["resume"]:
        if not flags["out"]:
            raise UsageError("--resume needs --out, the folder of the run to go on with.")
        stored = read_stored(Path(flags["out"]).expanduser())
        for key in ("model", "data"):
            require_named(stored, config, key, flags["out"])
        if lost := set(stored.pop("left_out", ())) - set(config.get("trainer", {})):
            warnings.warn(
                f"The run's trainer.{', trainer.'.join(sorted(lost))} names classes, which are "
                "never imported on a file's word. Give it again to keep it.",
                stacklevel=1,
            )
        config = layered(stored, config)
    if "model" not in config and not flags["print_config"]:
        raise UsageError("Give --model and --data, or a --config file. See: odeformer fit --help")
    return config, stored, flags


def _check_folder(out: Path, resume: bool, stored: Config) -> None:
    if not first_process() or not holds_run(out):
        return
    if not resume:
        raise UsageError(
            f"{out} already holds a run, or files named as a run's are. Add --resume to go on "
            "with a run, or choose another --out."
        )
    if not stored:
        raise UsageError(
            f"{out} has no config.yaml, so its training cannot go on. To start from its model, "
            f"give --init {out} and another --out."
        )
