"""Transformers whose depth is an ODE solve."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from odeformer.tasks.table import DATA, TASKS

if TYPE_CHECKING:
    from odeformer.diagnostics.gradients import check_gradients as check_gradients
    from odeformer.integrate.solution import (
        Solution as Solution,
        SolveError as SolveError,
        Stats as Stats,
    )
    from odeformer.integrate.solve import solve as solve
    from odeformer.integrate.solver import Solver as Solver
    from odeformer.pretrained.convert import from_pretrained as from_pretrained
    from odeformer.runs.fitting import fit as fit
    from odeformer.runs.run import Run as Run
    from odeformer.tasks.images.folder import ImageFolder as ImageFolder
    from odeformer.tasks.images.public_sets import (
        CIFAR10 as CIFAR10,
        CIFAR100 as CIFAR100,
        Digits as Digits,
        FashionMNIST as FashionMNIST,
    )
    from odeformer.tasks.images.task import ImageClassification as ImageClassification
    from odeformer.tasks.loading import load as load
    from odeformer.tasks.problems.data.graphs import Graphs as Graphs
    from odeformer.tasks.problems.data.mazes import Mazes as Mazes
    from odeformer.tasks.problems.data.puzzles import Puzzles as Puzzles
    from odeformer.tasks.problems.data.sudoku import Sudoku as Sudoku
    from odeformer.tasks.problems.task import Reasoning as Reasoning
    from odeformer.tasks.series.data import Series as Series
    from odeformer.tasks.series.task import (
        Forecasting as Forecasting,
        SeriesClassification as SeriesClassification,
    )
    from odeformer.tasks.text.classification.data import LabelledText as LabelledText
    from odeformer.tasks.text.classification.task import TextClassification as TextClassification
    from odeformer.tasks.text.language.data import TextCorpus as TextCorpus
    from odeformer.tasks.text.language.task import (
        LanguageModeling as LanguageModeling,
        MaskedLanguageModeling as MaskedLanguageModeling,
    )
    from odeformer.tasks.text.translation.data import ParallelText as ParallelText
    from odeformer.tasks.text.translation.task import Translation as Translation
    from odeformer.training.round_task import RoundTask as RoundTask
    from odeformer.training.task import Task as Task
    from odeformer.transformer.loop import Loop as Loop
    from odeformer.transformer.model import ODETransformer as ODETransformer
    from odeformer.transformer.pairs import PairSum as PairSum

__version__ = "0.1.0"

# Each name is imported on first use, so that nobody waits for Lightning, or `--help` for torch.
_HOMES = {
    **{name: f"tasks.{entry.task}" for name, entry in TASKS.items()},
    **{name: f"tasks.{module}" for name, module in DATA.items()},
    "Loop": "transformer.loop",
    "ODETransformer": "transformer.model",
    "PairSum": "transformer.pairs",
    "RoundTask": "training.round_task",
    "Run": "runs.run",
    "Solution": "integrate.solution",
    "SolveError": "integrate.solution",
    "Solver": "integrate.solver",
    "Stats": "integrate.solution",
    "Task": "training.task",
    "check_gradients": "diagnostics.gradients",
    "fit": "runs.fitting",
    "from_pretrained": "pretrained.convert",
    "load": "tasks.loading",
    "solve": "integrate.solve",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'odeformer' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"odeformer.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
