"""Building a stored run's task, its data and a trainer, to score it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lightning
from lightning.pytorch.callbacks import Checkpoint

import odeformer
from odeformer.errors import UsageError
from odeformer.integrate.solver import Solver
from odeformer.runs.classes import build_data, checker, classes_of, configs_in, usual_classes
from odeformer.runs.cli import CLI
from odeformer.runs.config import (
    CLASSES,
    Config,
    as_list,
    class_of,
    layered,
    names_a_class,
    require_named,
    settings_of,
)
from odeformer.runs.folder import Folder, read_checkpoint
from odeformer.tasks.common.data import Data
from odeformer.tasks.loading import load_task_model
from odeformer.tasks.table import TASKS, usual_data
from odeformer.transformer import saving
from odeformer.transformer.solvers import solvers_of

# The values of a run's trainer without which its task may not run at all.
_NEEDED = {"inference_mode": (False,), "precision": ("64-true", "64", 64)}


class ScoreCLI(CLI):
    """The model comes from the run. A task of the user's own is built as it was in training.

    Attributes:
        ours: Whether the stored model is that of a built-in task.
        whole: The given config on top of the run's.
    """

    command = "test"

    def __init__(self, folder: Folder, args: Config | Sequence[str]) -> None:
        self.folder, self._stored = folder, folder.config()
        self._described = saving.read_config(folder.path)
        self.ours = self._described["task"] in TASKS
        configs = configs_in(args)
        self._base = usual_classes(folder.path) if any("data" in one for one in configs) else {}
        self._base |= {key: self._stored[key] for key in CLASSES if key in self._stored}
        super().__init__(classes_of(configs, usual_classes(folder.path) | self._base), args)

    def instantiate_classes(self) -> None:
        given, path = self.given, self.folder.path
        if (seed := given.get("seed_everything", False)) is not False:
            lightning.seed_everything(None if seed is True else seed, verbose=False)
        if not self.ours:
            require_named(self._base, given, "model", path)
        self.whole = layered(self._base, given)
        named = class_of(given, "model") not in (None, self._described["task"] * self.ours)
        self.model = (self._users_task() if named else self._built_in_task()).eval()
        if (check := checker(given, type(self.model))) is not None:
            self.model.check = check
        if "data" not in self.whole and not named:
            raise UsageError(
                f"{path} does not say what it was trained on. Give --data.path, and for other "
                f"data than {usual_data(self._described['task'])} also --data."
            )
        stored = self._stored.get("trainer", {})
        needed = {name: stored[name] for name in _NEEDED if stored.get(name) in _NEEDED[name]}
        self._trainer_settings = needed | self.trainer_objects(given["trainer"])

    def instantiate_trainer(self, **more: Any) -> lightning.Trainer:
        return scoring_trainer(self._trainer_settings, **more)

    def score(
        self,
        data: Any,
        part: str,
        callbacks: Sequence[lightning.Callback] = (),
        ckpt_path: Any = None,
        **settings: Any,
    ) -> dict[str, float]:
        trainer = self.instantiate_trainer(callbacks=callbacks, **settings)
        return scored(trainer, self.model, data, part, ckpt_path)

    def data_of(self, config: Config) -> Any:
        """Built on demand, since a task can predict without its data."""
        if "data" not in config:
            return None
        require_named(self._base, self.given, "data", self.folder.path)
        model: Any = self.model.model if self.ours else None
        data = build_data(self, config, model and model.task)
        if isinstance(data, Data) and self.ours:
            data.follow(model.spec)
        if isinstance(data, Data):
            data.run_columns = self.folder.columns()
        return data

    def _built_in_task(self) -> Any:
        model = load_task_model(self.folder.path)
        metric = settings_of(self._stored, "model").get("metric")
        return getattr(odeformer, model.task).from_model(
            model, **{"metric": metric} if metric else {}
        )

    def _users_task(self) -> Any:
        path, described = self.folder.path, self._described
        require_named(self._base, self.given, "model", path)
        task = self.build("model", settings_of(self.whole, "model"))
        chosen, as_built = described.get("chosen", ()), solvers_of(task)
        if self.ours:
            task.model = odeformer.load(path)
        else:
            saving.load_weights(task, path)
            if described.get("extra_state"):
                task.load_extra_state(described["extra_state"])
            if "test_rounds" in chosen:
                task.test_rounds = described["settings"]["test_rounds"]
        if "solvers" in described and "solver" not in chosen:
            task.solvers = {name: Solver(**own) for name, own in described["solvers"].items()}
        elif described["solver"] is not None:
            stored = Solver(**described["solver"])
            # Where only the first solver was stored, one that is the class's own changes no other.
            unchanged = (
                not self.ours and "solver" not in chosen and [stored] == [*as_built.values()][:1]
            )
            task.solver = stored
            task.solvers = as_built if unchanged else {}
        return task


def scoring_trainer(
    given: dict[str, Any], callbacks: Sequence[lightning.Callback] = (), **more: Any
) -> lightning.Trainer:
    """`given` may be the settings that trained the run. Scoring stores no checkpoint."""
    own = [each for each in as_list(given.get("callbacks")) if not isinstance(each, Checkpoint)]
    # One device, because several would pad the data with repeats to equal shares.
    usual: dict[str, Any] = {"devices": 1, "logger": False, "enable_progress_bar": False}
    fixed: dict[str, Any] = {"callbacks": [*own, *callbacks], "enable_checkpointing": False}
    return lightning.Trainer(**usual | given | fixed | more)


def scored(
    trainer: lightning.Trainer, task: Any, data: Any, part: str, ckpt_path: Any
) -> dict[str, float]:
    if ckpt_path is not None:
        ckpt_path = Path(ckpt_path).expanduser()
        stored, own = read_checkpoint(ckpt_path)["state_dict"], task.state_dict()
        if any(name not in own or own[name].shape != stored[name].shape for name in stored):
            raise UsageError(f"{ckpt_path} holds another model than this run. Check --ckpt_path.")
    evaluate = trainer.test if part == "test" else trainer.validate
    logged, *_ = evaluate(task, None, ckpt_path, False, data, weights_only=True)
    return {name.removeprefix(f"{part}/"): value for name, value in logged.items()}


def settings_in(cli: CLI, checkpoint: Path) -> Config:
    """Those of the model that a checkpoint holds, but for any that would be imported."""
    stored = read_checkpoint(checkpoint).get("hyper_parameters", {})
    taken = {name: value for name, value in stored.items() if cli.takes("model", name)}
    return {name: value for name, value in taken.items() if not names_a_class(value)}
