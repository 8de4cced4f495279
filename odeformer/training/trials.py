"""What a task leaves to short trials, and how it picks among their scores."""

from dataclasses import dataclass
from typing import Any

Settings = dict[str, Any]
Trial = dict[str, Any]  # a candidate's settings, with its metrics and `count` on validation data
AUTO = "auto"


@dataclass
class Trials:
    """`fit` trains each candidate briefly, and then trains the pick in full.

    Attributes:
        candidates: Settings of the task. The first is taken where there is no time for trials.
        metric: The name of the metric that compares them.
        higher_is_better: Which way it improves.
        validated: The examples that a trial is scored on, at least.
    """

    candidates: list[Settings]
    metric: str = "loss"
    higher_is_better: bool = False
    validated: int = 200

    @property
    def count(self) -> int:
        """How many trials are run."""
        return len(self.candidates)

    def next(self, done: list[Trial]) -> Settings:
        return self.candidates[len(done)]

    def pick(self, done: list[Trial]) -> Trial:
        return (max if self.higher_is_better else min)(done, key=lambda trial: trial[self.metric])

    def prepare_data(self, candidate: Settings) -> None:
        """Called before a candidate's task is built, for a trial or for the run itself."""

    def prepare_trial(self, task: Any, candidate: Settings, limit: Settings) -> Settings:
        """The trainer's `limit` for that candidate, whose task it may make cheaper to validate."""
        return limit

    def flags(self, candidate: Settings) -> str:
        return " ".join(f"--model.{name} {str(v).lower()}" for name, v in candidate.items())
