"""Scoring a checkpoint that no run folder holds, such as one from a trainer of the user's own."""

from collections.abc import Sequence
from pathlib import Path

import lightning

from odeformer.runs.assembly import Assembly
from odeformer.runs.classes import classes_of, configs_in
from odeformer.runs.cli import CLI
from odeformer.runs.config import settings_of
from odeformer.runs.fitting import whole_config
from odeformer.runs.scoring import scored, scoring_trainer, settings_in


class LoneCheckpoint(CLI):
    """The flags name the task and the data. It has what `test` needs of a `Run`."""

    command = "test"

    def __init__(self, path: Path, flags: Sequence[str]) -> None:
        self.path, self.cli = path, self
        super().__init__(classes_of(configs_in(flags), {}), flags)

    def instantiate_classes(self) -> None:
        self.whole = config = whole_config(self.given, None)
        config["model"]["init_args"] = settings_in(self, self.path) | settings_of(config, "model")
        assembly = Assembly(self, config, None)
        self.data = assembly.data
        self.task = assembly.task(assembly.trials.candidates[0] if assembly.trials else {}).eval()

    def score(self, part: str, *callbacks: lightning.Callback) -> dict[str, float]:
        trainer = scoring_trainer(self.trainer_objects(self.whole["trainer"]), callbacks)
        return scored(trainer, self.task, self.data, part, self.path)
