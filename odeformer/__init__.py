"""Transformers whose depth is an ODE solve."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from odeformer.data.graphs import Graphs
    from odeformer.data.image_folder import ImageFolder
    from odeformer.data.image_sets import CIFAR10, CIFAR100, Digits, FashionMNIST
    from odeformer.data.labelled_text import LabelledText
    from odeformer.data.mazes import Mazes
    from odeformer.data.parallel_text import ParallelText
    from odeformer.data.puzzles import Puzzles
    from odeformer.data.sudoku import Sudoku
    from odeformer.data.text_corpus import TextCorpus
    from odeformer.diagnostics.gradients import check_gradients
    from odeformer.integrate.solution import Solution, SolveError, Stats
    from odeformer.integrate.solve import solve
    from odeformer.integrate.solver import Solver
    from odeformer.models.loop import Loop
    from odeformer.models.registry import load
    from odeformer.models.transformer import ODETransformer
    from odeformer.pretrained.convert import from_pretrained
    from odeformer.runs.fitting import fit
    from odeformer.runs.run import Run
    from odeformer.training.classification import ImageClassification, TextClassification
    from odeformer.training.language import LanguageModeling, MaskedLanguageModeling
    from odeformer.training.reasoning import Reasoning
    from odeformer.training.round_task import RoundTask
    from odeformer.training.task import Task
    from odeformer.training.translation import Translation

__version__ = "0.1.0"

# Each name is imported on first use, so that nobody waits for Lightning, or `--help` for torch.
_HOMES = {
    "CIFAR10": "data.image_sets",
    "CIFAR100": "data.image_sets",
    "Digits": "data.image_sets",
    "FashionMNIST": "data.image_sets",
    "Graphs": "data.graphs",
    "ImageClassification": "training.classification",
    "ImageFolder": "data.image_folder",
    "LabelledText": "data.labelled_text",
    "LanguageModeling": "training.language",
    "Loop": "models.loop",
    "MaskedLanguageModeling": "training.language",
    "Mazes": "data.mazes",
    "ODETransformer": "models.transformer",
    "ParallelText": "data.parallel_text",
    "Puzzles": "data.puzzles",
    "Reasoning": "training.reasoning",
    "RoundTask": "training.round_task",
    "Run": "runs.run",
    "Solution": "integrate.solution",
    "SolveError": "integrate.solution",
    "Solver": "integrate.solver",
    "Stats": "integrate.solution",
    "Sudoku": "data.sudoku",
    "Task": "training.task",
    "TextClassification": "training.classification",
    "TextCorpus": "data.text_corpus",
    "Translation": "training.translation",
    "check_gradients": "diagnostics.gradients",
    "fit": "runs.fitting",
    "from_pretrained": "pretrained.convert",
    "load": "models.registry",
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
