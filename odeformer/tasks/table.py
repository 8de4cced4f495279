"""The built-in tasks, by the public names that commands and stored files use.

Nothing is imported here, so that nobody waits for torch to read `--help`.
"""

from pkgutil import resolve_name
from typing import Any, NamedTuple


class Entry(NamedTuple):
    """Each place is a module below `odeformer.tasks`, or `module:name`.

    Attributes:
        task: The module of its Lightning task.
        model: Its model, in plain torch.
        data: The modules of the classes that feed it, the usual one first.
        commands: The functions that run its model on new input, the usual one first.
        help: Its own lines in `odeformer fit --help`.
    """

    task: str
    model: str
    data: dict[str, str]
    commands: dict[str, str]
    help: str = ""


_PUBLIC_PICTURES = ("Digits", "FashionMNIST", "CIFAR10", "CIFAR100")
_EMBED_TEXT = {"embed": "text.commands:embed"}
TASKS = {
    "Forecasting": Entry(
        "series.task",
        "series.model:Forecaster",
        {"Series": "series.data"},
        {"predict": "series.commands:forecast"},
        """\
Forecasting:
  --data.horizon 96h            how far ahead, and .history how far back
  --data.inputs [A,B]           variables that are known ahead
  --data.object_column NAME     for things that act on each other
  --model.rates "{x: vx}"       dx/dt is vx; .vectors says what turns with space""",
    ),
    "SeriesClassification": Entry(
        "series.task",
        "series.model:SeriesClassifier",
        {"Series": "series.data"},
        {"predict": "series.commands:label"},
    ),
    "ImageClassification": Entry(
        "images.task",
        "images.model:ImageClassifier",
        {"ImageFolder": "images.folder", **dict.fromkeys(_PUBLIC_PICTURES, "images.public_sets")},
        {"predict": "images.commands:predict", "embed": "images.commands:embed"},
    ),
    "LanguageModeling": Entry(
        "text.language.task",
        "text.language.model:LanguageModel",
        {"TextCorpus": "text.language.data"},
        {"generate": "text.language.commands:generate", **_EMBED_TEXT},
    ),
    "MaskedLanguageModeling": Entry(
        "text.language.task",
        "text.language.masked:MaskedLanguageModel",
        {"TextCorpus": "text.language.data"},
        {"generate": "text.language.commands:fill_gaps", **_EMBED_TEXT},
    ),
    "TextClassification": Entry(
        "text.classification.task",
        "text.classification.model:TextClassifier",
        {"LabelledText": "text.classification.data"},
        {"predict": "text.commands:predict", **_EMBED_TEXT},
    ),
    "Translation": Entry(
        "text.translation.task",
        "text.translation.model:Translator",
        {"ParallelText": "text.translation.data"},
        {"translate": "text.commands:translate", **_EMBED_TEXT},
    ),
    "Reasoning": Entry(
        "problems.task",
        "problems.model:Reasoner",
        {
            "Puzzles": "problems.data.puzzles",
            "Graphs": "problems.data.graphs",
            "Sudoku": "problems.data.sudoku",
            "Mazes": "problems.data.mazes",
        },
        {"predict": "problems.commands:predict"},
        """\
Reasoning (by default, short trials choose the first two):
  --model.layout NAME           cells, free or ends: where the answer is written
  --model.reach NAME            near for any size, or all to attend too
  --model.answers NAME          many if there are several; searched for guessing
  --check MODULE.FUNCTION       your function(problem, output): is it right?""",
    ),
}
DATA = {name: module for entry in TASKS.values() for name, module in entry.data.items()}


def imported(place: str) -> Any:
    return resolve_name(f"odeformer.tasks.{place}")


def usual_data(task: str) -> str:
    return next(iter(TASKS[task].data))
