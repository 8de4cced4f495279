"""Opening the model of a run folder."""

from os import PathLike
from pathlib import Path
from typing import Any

from odeformer.errors import UsageError
from odeformer.tasks.common.model import Model
from odeformer.tasks.table import TASKS, imported
from odeformer.transformer import saving
from odeformer.transformer.model import ODETransformer


def load(folder: str | PathLike[str]) -> Any:
    """The model of a run folder, as a plain `nn.Module` on the CPU, in evaluation mode.

    It runs no code from the folder, and does not import Lightning.
    """
    return _restore(Path(folder), True)


def _restore(folder: Path, weights: bool) -> Any:
    task = saving.read_config(folder)["task"]
    if task not in (*TASKS, ODETransformer.task):
        raise UsageError(
            f"{folder} holds a {task}, a class from outside odeformer, which is never imported on "
            "a file's word. validate, test, predict, sweep, gradcheck and export take it as "
            f"--model {task}. In Python, use of.Run({str(folder)!r}, {{'model': {task!r}}}).task"
        )
    return saving.restore(
        imported(TASKS[task].model) if task in TASKS else ODETransformer, folder, weights
    )


def load_task_model(folder: str | PathLike[str], weights: bool = True) -> Model:
    model = _restore(Path(folder), weights)
    if not isinstance(model, Model):
        raise UsageError(
            f"{folder} holds a bare ODETransformer, with no embedding or head. Use it from Python."
        )
    return model
