"""Graphs with a symbol to find for each node."""

import json
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from odeformer.errors import UsageError
from odeformer.tasks.common.data import existing
from odeformer.tasks.problems.data.puzzles import ProblemTable
from odeformer.tasks.problems.notation.graphs import GraphNotation, graph_in, graph_lines
from odeformer.tasks.problems.notation.symbols import Notation
from odeformer.tasks.problems.notation.table import Example, Problem


class Graphs(ProblemTable):
    """JSON Lines of graphs, or a folder with such files named train, valid and test.

    A line is {"edges": [[0, 1], [1, 2]], "input": ["S", ".", "."], "target": ["0", "1", "0"]}.
    Nodes count from 0. Without "input", "nodes" gives their count. An edge may have a symbol as its
    third entry. A target of null is a node without a label.

    Args:
        path: The file or folder.
        directed: Whether an edge runs only from its first node to its second. By default true if
            a graph says "directed": true.
        batch_size: Graphs in a round, on each device; by default about 2,000 nodes.
        encoding: Of the files.
        ignored_keys: Other keys that the graphs may have, such as an id. Only a checker sees them.
        workers: Processes that prepare batches ahead. They change no result.
    """

    def __init__(
        self,
        path: str | None = None,
        directed: bool | None = None,
        batch_size: int | None = None,
        encoding: str = "utf-8",
        workers: int = 0,
        ignored_keys: list[str] | None = None,
    ) -> None:
        super().__init__(batch_size, workers)
        self.path = existing(path, "a JSON Lines file of graphs, or a folder with such files")
        self.directed, self.encoding = directed, encoding
        self.ignored_keys = tuple(ignored_keys or ())

    def reads(self, notation: Notation) -> bool:
        return isinstance(notation, GraphNotation) and self.directed in (None, notation.directed)

    def problems_in(self, path: Path) -> list[Problem]:
        problems = []
        for where, line in graph_lines(path, self.encoding):
            graph = graph_in(line, f"The input in {where}")
            target = graph.pop("target", None)
            problems.append(Problem(where, json.dumps(graph), json.dumps(target)))
        if not problems:
            raise UsageError(f"{path} holds no graph.")
        return problems

    @cached_property
    def unfitted(self) -> Notation:  # type: ignore[override]
        graphs = (json.loads(problem.input) for problem in chain(*self._problems.values()))
        directed = self.directed
        if directed is None:
            directed = any(graph.get("directed") is True for graph in graphs)
        return GraphNotation(directed=directed, ignored_keys=self.ignored_keys)

    def parse(self, problem: Problem, notation: Any) -> Example:
        if self.ignored_keys:  # which a stored model's data may have lacked
            notation = replace(notation, ignored_keys=(*notation.ignored_keys, *self.ignored_keys))
        example = super().parse(problem, notation)
        nodes, symbols = len(example.input[0]), len(example.target[0])
        if symbols != nodes:
            raise UsageError(
                f"The target in {problem.where} has {symbols} symbols, but the graph has {nodes} "
                "nodes."
            )
        return example
