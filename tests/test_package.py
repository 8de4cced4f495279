"""The package's shape: which way imports point, and which names are promised."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import odeformer as of

ROOT = Path(__file__).parents[1]
ORDER = ["printing", "errors", "checks", "settings", "internals", "files", "migrations"]
ORDER += ["integrate", "transformer", "export", "diagnostics", "training", "tasks", "pretrained"]
ORDER += ["runs", "cli", "__init__", "__main__"]
PROMISED = {
    *("Solver", "solve", "Solution", "Stats", "SolveError", "check_gradients"),
    *("ODETransformer", "load", "from_pretrained", "Task", "ImageClassification"),
    *("LanguageModeling", "MaskedLanguageModeling", "TextClassification", "Translation"),
    *("ImageFolder", "Digits", "FashionMNIST", "CIFAR10", "CIFAR100"),
    *("TextCorpus", "LabelledText", "ParallelText"),
    *("Loop", "Reasoning", "RoundTask", "Puzzles", "Graphs", "Sudoku", "Mazes", "Run", "fit"),
    *("Series", "Forecasting", "SeriesClassification", "PairSum"),
}


def imports(part):
    """Dotted names, from inside functions too."""
    package = ROOT / "odeformer"
    for path in [*package.glob(f"{part}.py"), *package.glob(f"{part}/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_part_has_its_place_in_the_order():
    parts = {path.relative_to(ROOT).parts[1] for path in (ROOT / "odeformer").rglob("*.py")}
    assert {part.removesuffix(".py") for part in parts} == set(ORDER)


@pytest.mark.parametrize("part", ORDER[: ORDER.index("cli")])
def test_imports_point_one_way(part):
    allowed = tuple(f"odeformer.{other}" for other in ORDER[: ORDER.index(part) + 1])
    ours = [name for name in imports(part) if name.startswith("odeformer")]
    # Runs name classes by their public names, which the package imports on first use.
    ours = [name for name in ours if (part, name) != ("runs", "odeformer")]
    assert [name for name in ours if not name.startswith(allowed)] == []


def test_no_files_import_each_other_in_a_circle():
    files = {
        ".".join(p.relative_to(ROOT).with_suffix("").parts) for p in ROOT.glob("odef*/**/*.py")
    }
    graph = {}
    for file in files:
        names = set(imports(file.removeprefix("odeformer.").replace(".", "/")))
        graph[file] = files & (names | {name.rpartition(".")[0] for name in names})
    assert "odeformer.transformer.hub" in graph["odeformer.tasks.common.model"]
    graphlib.TopologicalSorter(graph).prepare()  # which raises, and names the circle


def test_only_the_tasks_and_their_lists_name_one():
    allowed = ("__init__.py", "migrations.py", "tasks/", "cli/demos/")
    named = re.compile(r"sudoku|maze|puzzle|reason(er|ing)|tasks\.(problems|series)", re.I)
    for path in (ROOT / "odeformer").rglob("*.py"):
        name = path.relative_to(ROOT / "odeformer").as_posix()
        if not name.startswith(allowed):
            assert not named.search(path.read_text("utf-8")), name


def test_what_serves_every_task_imports_none():
    general = [name for part in ("training", "runs", "diagnostics") for name in imports(part)]
    ours = {name.split(".")[2] for name in general if name.startswith("odeformer.tasks.")}
    assert ours == {"common", "loading", "table"}


def test_the_core_imports_no_lightning():
    users = {part for part in ORDER if any("lightning" in name for name in imports(part))}
    assert users == {"training", "tasks", "runs", "cli"}


def test_the_public_names_are_the_promised_ones_and_each_is_in_the_reference():
    listed = re.findall(r"^::: odeformer\.(\w+)$", (ROOT / "docs/api.md").read_text("utf-8"), re.M)
    assert set(of.__all__) == set(listed) == PROMISED
    assert all(getattr(of, name).__doc__ for name in PROMISED)
