"""The built-in tasks, by the public names that commands and stored files use."""

from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from odeformer.errors import UsageError
from odeformer.tasks.common.model import Model
from odeformer.tasks.images.model import ImageClassifier
from odeformer.tasks.problems.model import Reasoner
from odeformer.tasks.text.classification.model import TextClassifier
from odeformer.tasks.text.language.masked import MaskedLanguageModel
from odeformer.tasks.text.language.model import LanguageModel
from odeformer.tasks.text.translation.model import Translator
from odeformer.transformer import saving
from odeformer.transformer.model import ODETransformer


class Entry(NamedTuple):
    model: type[Model]
    command: str  # that runs the model on new input
    data: tuple[str, ...]  # the classes that feed it, the usual one first


_PICTURES = ("ImageFolder", "Digits", "FashionMNIST", "CIFAR10", "CIFAR100")
TASKS = {
    entry.model.task: entry
    for entry in (
        Entry(ImageClassifier, "predict", _PICTURES),
        Entry(LanguageModel, "generate", ("TextCorpus",)),
        Entry(MaskedLanguageModel, "generate", ("TextCorpus",)),
        Entry(Reasoner, "predict", ("Puzzles", "Graphs", "Sudoku", "Mazes")),
        Entry(TextClassifier, "predict", ("LabelledText",)),
        Entry(Translator, "translate", ("ParallelText",)),
    )
}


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
            f"a file's word. validate, test, sweep and export take it as --model {task}. In "
            f"Python, use of.Run({str(folder)!r}, {{'model': {task!r}}}).task"
        )
    return saving.restore(TASKS[task].model if task in TASKS else ODETransformer, folder, weights)


def load_task_model(folder: str | PathLike[str], weights: bool = True) -> Model:
    model = _restore(Path(folder), weights)
    if not isinstance(model, Model):
        raise UsageError(
            f"{folder} holds a bare ODETransformer, with no embedding or head. Use it from Python."
        )
    return model
