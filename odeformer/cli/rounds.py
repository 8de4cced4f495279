"""`--rounds` and `--confidence`, for the subcommands that measure a run."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.models.reasoner import Reasoner
from odeformer.training.round_task import RoundTask


def apply_rounds(arguments: Namespace, task: Any) -> None:
    """`sweep` takes several counts, and sets each itself."""
    rounds, confidence = (getattr(arguments, name, None) for name in ("rounds", "confidence"))
    if rounds is not None:
        if not isinstance(task, RoundTask):
            raise UsageError(f"--rounds is for a task that has rounds, not {type(task).__name__}.")
        for count in rounds if isinstance(rounds, list) else [rounds]:
            checks.whole("--rounds", count)
        if not isinstance(rounds, list):
            task.test_rounds = rounds
    if confidence is not None:
        if not isinstance(model := getattr(task, "model", None), Reasoner):
            raise UsageError(f"--confidence is for Reasoning, not {type(task).__name__}.")
        model.config = replace(model.config, confidence=confidence)
