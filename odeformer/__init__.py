"""Transformers whose depth is an ODE solve."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from odeformer.diagnostics.gradients import check_gradients
    from odeformer.integrate.solution import Solution, SolveError, Stats
    from odeformer.integrate.solve import solve
    from odeformer.integrate.solver import Solver
    from odeformer.pretrained.convert import from_pretrained
    from odeformer.runs.fitting import fit
    from odeformer.runs.run import Run
    from odeformer.tasks.images.folder import ImageFolder
    from odeformer.tasks.images.public_sets import CIFAR10, CIFAR100, Digits, FashionMNIST
    from odeformer.tasks.images.task import ImageClassification
    from odeformer.tasks.loading import load
    from odeformer.tasks.problems.data.graphs import Graphs
    from odeformer.tasks.problems.data.mazes import Mazes
    from odeformer.tasks.problems.data.puzzles import Puzzles
    from odeformer.tasks.problems.data.sudoku import Sudoku
    from odeformer.tasks.problems.task import Reasoning
    from odeformer.tasks.text.classification.data import LabelledText
    from odeformer.tasks.text.classification.task import TextClassification
    from odeformer.tasks.text.language.data import TextCorpus
    from odeformer.tasks.text.language.task import LanguageModeling, MaskedLanguageModeling
    from odeformer.tasks.text.translation.data import ParallelText
    from odeformer.tasks.text.translation.task import Translation
    from odeformer.training.round_task import RoundTask
    from odeformer.training.task import Task
    from odeformer.transformer.loop import Loop
    from odeformer.transformer.model import ODETransformer

__version__ = "0.1.0"

# Each name is imported on first use, so that nobody waits for Lightning, or `--help` for torch.
_HOMES = {
    "CIFAR10": "tasks.images.public_sets",
    "CIFAR100": "tasks.images.public_sets",
    "Digits": "tasks.images.public_sets",
    "FashionMNIST": "tasks.images.public_sets",
    "Graphs": "tasks.problems.data.graphs",
    "ImageClassification": "tasks.images.task",
    "ImageFolder": "tasks.images.folder",
    "LabelledText": "tasks.text.classification.data",
    "LanguageModeling": "tasks.text.language.task",
    "Loop": "transformer.loop",
    "MaskedLanguageModeling": "tasks.text.language.task",
    "Mazes": "tasks.problems.data.mazes",
    "ODETransformer": "transformer.model",
    "ParallelText": "tasks.text.translation.data",
    "Puzzles": "tasks.problems.data.puzzles",
    "Reasoning": "tasks.problems.task",
    "RoundTask": "training.round_task",
    "Run": "runs.run",
    "Solution": "integrate.solution",
    "SolveError": "integrate.solution",
    "Solver": "integrate.solver",
    "Stats": "integrate.solution",
    "Sudoku": "tasks.problems.data.sudoku",
    "Task": "training.task",
    "TextClassification": "tasks.text.classification.task",
    "TextCorpus": "tasks.text.language.data",
    "Translation": "tasks.text.translation.task",
    "check_gradients": "diagnostics.gradients",
    "fit": "runs.fitting",
    "from_pretrained": "pretrained.convert",
    "load": "tasks.loading",
    "solve": "integrate.solve",
}

__all__ = [
    "CIFAR10",
    "CIFAR100",
    "Digits",
    "FashionMNIST",
    "Graphs",
    "ImageClassification",
    "ImageFolder",
    "LabelledText",
    "LanguageModeling",
    "Loop",
    "MaskedLanguageModeling",
    "Mazes",
    "ODETransformer",
    "ParallelText",
    "Puzzles",
    "Reasoning",
    "RoundTask",
    "Run",
    "Solution",
    "SolveError",
    "Solver",
    "Stats",
    "Sudoku",
    "Task",
    "TextClassification",
    "TextCorpus",
    "Translation",
    "check_gradients",
    "fit",
    "from_pretrained",
    "load",
    "solve",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'odeformer' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"odeformer.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
