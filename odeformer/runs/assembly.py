"""Building the task and the data that a config describes, from the earlier runs that it names."""

import logging
import warnings
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import lightning

from odeformer.errors import UsageError
from odeformer.files.images import as_size
from odeformer.integrate.solver import merged
from odeformer.pretrained.heads import new_head
from odeformer.runs.classes import build_data, checker
from odeformer.runs.cli import CLI
from odeformer.runs.config import Config, settings_of
from odeformer.runs.folder import CHECKPOINT, CONFIG, Folder
from odeformer.runs.optimizers import use_optimizers
from odeformer.runs.run import lineage
from odeformer.tasks.common.data import Data
from odeformer.tasks.common.distillation import TEACHER_SHARE, Teacher
from odeformer.tasks.common.model import Model
from odeformer.tasks.common.spec import SIZES
from odeformer.tasks.common.task import ModelTask
from odeformer.tasks.common.transfer import transfer
from odeformer.tasks.loading import load_task_model
from odeformer.tasks.table import TASKS
from odeformer.training.trials import AUTO
from odeformer.transformer import saving
from odeformer.transformer.solvers import ode_transformers

_FOLLOW_THE_BLOCK = ("rotary", "convolution", "zero_init", "sandwich")  # unless they are given


class Assembly:
    """It completes `config` in place, so that every setting is stored.

    Args:
        resumed: The run that goes on, if it has trained already.

    Attributes:
        data: The data module, or None for a task that has its own loaders.
        trials: What the task leaves to `auto`, if anything.
    """

    def __init__(self, cli: CLI, config: Config, resumed: Folder | None) -> None:
        self.cli, self.config = cli, config
        self.settings = settings_of(config, "model")
        kind = cli.kinds["model"]
        self.task_name = kind.model_class.task if issubclass(kind, ModelTask) else None
        if config.get("teacher") and self.task_name is None:
            raise UsageError(f"--teacher needs one of odeformer's tasks, not {kind.__name__}.")
        self.freezes = bool(
            self.task_name and (self.settings.get("lora") or self.settings.get("freeze"))
        )
        self.stored = _stored_model(resumed) if resumed else None
        # A checkpoint holds neither the tokenizer nor frozen weights.
        whole = self.stored and resumed and resumed.has(CHECKPOINT) and not self.freezes
        self.source = None if whole else self._source()
        self.teacher = self._teacher()
        self.data = self._data(resumed)
        if self.source is not None:
            self._inherit(self.source)
        try:
            described = self.data.describe() if hasattr(self.data, "describe") else {}
            self._take_sizes(described)
        except UsageError as error:
            if resumed is None:
                raise
            raise UsageError(
                f"{error} A run resumes only on its own data: for other data, give --init "
                f"{resumed.path} and another --out."
            ) from None
        self.check = checker(config, kind)
        self.trials = kind.trials(self.data, self.completed({}), self.check is not None)

    def completed(self, choice: Config) -> Config:
        """Every setting of the task."""
        return self.cli.completed("model", self.settings | choice)

    def final_task(self, choice: Config) -> Any:
        """The config then holds all that it has settled."""
        task, settings = self.task(choice), self.completed(choice)
        if isinstance(getattr(task, "model", None), Model):
            own = task.model.settings
            left_open = [name for name in own if settings.get(name) == AUTO]
            settings |= {name: own[name] for name in (*self._following(settings), *left_open)}
        if self.task_name:
            settings |= {
                name: getattr(task, name)
                for name in ("lr", "weight_decay", "kinetic")
                if name in settings
            }
        if "solver" in settings and len(set(task.solvers.values())) == 1:
            settings["solver"] = asdict(task.solver)
        self.config["model"]["init_args"] = settings
        return task

    def _following(self, settings: Config) -> list[str]:
        names = _FOLLOW_THE_BLOCK if self.task_name else ()
        return [name for name in names if name in settings and name not in self.settings]

    def task(self, choice: Config) -> Any:
        if choice:
            self.trials.prepare_data(choice)
        seed = self.config["seed_everything"]
        if choice and self.trials.count > 1 and seed is not False:
            lightning.seed_everything(seed, workers=True, verbose=False)  # as without any trial
        settings = self.completed(choice)
        undecided = self._following(settings)
        task = self.cli.build("model", {k: v for k, v in settings.items() if k not in undecided})
        if self.check is not None:
            task.check = self.check
        if isinstance(self.data, Data) and self.task_name:
            task.model.spec = task.model.spec.completed(self.data.spec)
        if self.stored is not None:
            task.model.base_model, task.model.origin = self.stored.base_model, self.stored.origin
        if self.source is not None:
            transfer(self.source, Path(self.config["init"]), task.model)
            if self.freezes:
                _freeze(self.source, task)
        elif self.task_name is None and self.config.get("init"):  # a run of the user's own class
            saving.load_weights(task, Path(self.config["init"]))
        use_optimizers(task, self.config.get("optimizer"), self.config.get("lr_scheduler"))
        if self.teacher is not None:
            self.teacher.check(task.model)
            task.teacher = self.teacher
        return task

    def _source(self) -> Model | None:
        init = self.config.get("init")
        if self.freezes and not init:
            raise UsageError(
                "--model.lora and --model.freeze keep most weights as they are, so they need a "
                "trained model: give --init."
            )
        if self.freezes and self.stored is not None and not Path(init or "").is_dir():
            raise UsageError(
                f"This run's checkpoint holds only what trains. The rest came from {init}, which "
                "is gone. Give that model's new place as --init."
            )
        if init:
            self.config["init"] = str(Path(init).expanduser().resolve())
        return self._earlier("init", weights=False) if init and self.task_name else None

    def _teacher(self) -> Teacher | None:
        share = self.config.get("teacher_share", TEACHER_SHARE)
        if self.config.get("teacher"):
            self.config["teacher_share"] = share
            return Teacher(self._earlier("teacher", weights=True), share)
        if share != TEACHER_SHARE:
            raise UsageError("--teacher_share needs a --teacher. Give one, or leave it out.")
        return None

    def _earlier(self, flag: str, weights: bool) -> Model:
        folder = Path(self.config[flag]).expanduser()
        model = load_task_model(folder, weights)
        self.config[flag] = str(folder.resolve())
        return model

    def _data(self, resumed: Folder | None) -> Any:
        data = build_data(self.cli, self.config, self.task_name)
        if data is None:
            return None
        named = self.config["data"]
        settings = self.cli.completed("data", named["init_args"])
        named["init_args"] = settings
        for name, path in settings.items():  # so that the run opens from any folder
            is_path = name == "path" or "Path" in str(self.cli.hints["data"][name])
            if is_path and isinstance(path, str) and path:
                whole = Path(path).expanduser().absolute()
                settings[name] = str(whole) if isinstance(data, Data) or whole.exists() else path
        if not isinstance(data, Data):
            return data
        if type(data).__init__.__module__.startswith("odeformer."):
            settings.pop("workers", None)  # which suit a machine, and not a run
        if resumed is not None:
            data.split, data.run_columns = resumed.split(), resumed.columns()
            data.resumed_saw, *data.ancestors_saw = resumed.seen() or [{}]
        elif self.config.get("init"):
            data.ancestors_saw = lineage(Folder(self.config["init"]))
            if data.can_change and not self.config.get("new_data"):
                _check_records(Folder(self.config["init"]), self.source)
        teacher = self.teacher.model if self.teacher else None
        if self.stored is not None:
            data.follow(self.stored.spec)
        elif earlier := self.source or teacher:
            # A new head is for the data's classes, unless a teacher's logits number them.
            shared = teacher is not None and earlier.classes == teacher.classes
            classes = earlier.classes if shared else None
            data.follow(replace(earlier.spec, classes=classes), trained=False)
        return data

    def _inherit(self, source: Model) -> None:
        """`--init`: the earlier model's shape, solver and optimiser, where none was given."""
        trained_with = settings_of(Folder(self.config["init"]).config(), "model")
        inherited = source.settings | new_head(source, self.cli.takes("model", "num_classes"))
        inherited["causal"] = ode_transformers(source)[0].causal
        kept = ["optimizer", "schedule"]
        if source.config.pretrained:
            inherited |= ModelTask.training_defaults(source, self.freezes)
            if "lr" not in self.settings:
                rate = inherited["lr"]
                logging.getLogger(__name__).info(f"For a pretrained model, using --model.lr {rate}")
        elif source.task == self.task_name:
            kept.append("lr")
        inherited |= {name: trained_with[name] for name in kept if name in trained_with}
        for name, value in inherited.items():
            if self.cli.takes("model", name) and name not in (*SIZES, "dropout"):
                self.settings.setdefault(name, value)
        self.settings["solver"] = merged(asdict(source.solver), self.settings.get("solver") or {})

    def _take_sizes(self, described: Config) -> None:
        for name, value in described.items():
            if not self.cli.takes("model", name):
                continue
            given = self.settings.get(name)
            if given is not None and name == "image_size":
                given, value = list(as_size(given)), list(as_size(value))
            if given is not None and given != value:
                raise UsageError(
                    f"The model has {name}={given}, but the data has {value}. Leave --model.{name} "
                    "out, since the data sets it."
                )
            self.settings[name] = value


def _check_records(init: Folder, source: Model | None) -> None:
    """A run has its own record, or recovers one. A model that was saved from it names that."""
    if init.has(CONFIG) or init.seen() or source is None:
        return
    if not source.seen and not source.config.pretrained:
        warnings.warn(
            f"{init.path} kept no record of its examples, so the data is taken to be new. If the "
            "model trained on it, the scores are too good.",
            stacklevel=2,
        )
    if not all(init.recalled()):
        raise UsageError(
            f"This machine has no record of what {init.path} trained on, so some of that might be "
            "held out and scored. Give --init the run that it was saved from, or copy that run's "
            "seen.npz into it. If it trained on none of this data, add --new_data true."
        )


def _stored_model(folder: Folder) -> Model | None:
    ours = folder.has(saving.WEIGHTS) and saving.read_config(folder.path)["task"] in TASKS
    return load_task_model(folder.path, weights=False) if ours else None


def _freeze(source: Model, task: ModelTask) -> None:
    new = task.model.state_dict().keys() - source.state_dict().keys()
    if untrained := sorted(name for name in new if not name.startswith("head.")):
        raise UsageError(
            f"--init has no {untrained[0]}, which would stay frozen at its random start. Leave "
            "--model.lora and --model.freeze out, or start from a model of the same task."
        )
    task.tuning.apply(task.model)
