"""How a graph and its answer are written in JSON."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self
from unicodedata import normalize

import numpy as np

from odeformer.errors import UsageError
from odeformer.files.text import read_lines
from odeformer.tasks.problems.notation.layouts import PADDING, NoRoom
from odeformer.tasks.problems.notation.symbols import (
    EMPTY,
    MOST_CELLS,
    Board,
    JsonValue,
    Notation,
    as_symbol,
    symbols_in,
)

_EXAMPLE = '{"edges": [[0, 1], [1, 2]], "nodes": 3}'
_MISSING = ("null", "NaN")
_KEYS = ("edges", "nodes", "input", "target", "directed")
_MOST_EDGE_SYMBOLS = 32  # each has a matrix of its own


@dataclass(frozen=True, kw_only=True)
class GraphNotation(Notation):
    """An input's board is a row of the nodes' symbols, and then a row for each edge.

    Attributes:
        directed: Whether an edge runs one way. Its two ends then read each other differently.
        edge_symbols: Those of training. An edge without one has the empty text.
        ignored_keys: Those that a graph may have although they are not read.
        simple: Whether a repeated edge counts once, symbols are taken as they stand, null too, and
            any key is ignored.
    """

    directed: bool = False
    edge_symbols: Sequence[str] = ()
    ignored_keys: Sequence[str] = ()
    simple: bool = False

    @property
    def edge_kinds(self) -> int:
        return max(1, len(self.edge_symbols)) * (1 + self.directed)

    def board(self, text: str, where: str, *, answer: bool = False) -> Board:
        if answer:
            return [self._target(json.loads(text), where)]
        graph = graph_in(text, where)
        if not self.simple:
            self._check_keys(graph, where)
        count = graph.get("nodes")
        if "input" in graph:
            nodes = self._symbols(graph["input"], where)
            if count not in (None, len(nodes)):
                raise UsageError(f"{where} has {len(nodes)} input symbols for {count} nodes.")
        elif type(count) is int and 0 < count <= MOST_CELLS:
            nodes = ["."] * count
        else:
            raise UsageError(
                f'{where} needs "input", with a symbol for each node, or "nodes", their count '
                f"from 1 to {MOST_CELLS:,}."
            )
        listed = Counter(self._edge(edge, len(nodes), where) for edge in graph["edges"])
        edges: Counter[tuple[str, str, str]] = Counter()
        for (start, end, symbol), count in listed.items():  # listing both ways makes one edge
            ends = (start, end) if self.directed else sorted((start, end))
            edge = str(ends[0]), str(ends[1]), symbol
            edges[edge] = 1 if self.simple else max(edges[edge], count)
        return [nodes, *map(list, sorted(edges.elements()))]

    def cells_of(self, given: Board) -> Board:
        return given[:1]

    def fitted(self, pairs: Sequence[tuple[Board, Board]]) -> Self:
        named = [[symbol for _, _, symbol in given[1:]] for given, _ in pairs]
        symbols_in([named], "edges")
        symbols = sorted({str(symbol) for own in named for symbol in own})
        if len(symbols) > _MOST_EDGE_SYMBOLS:
            raise UsageError(
                f"The edges have {len(symbols)} different symbols, and the most is "
                f"{_MOST_EDGE_SYMBOLS}. Round weights to fewer values."
            )
        return replace(super().fitted(pairs), edge_symbols=tuple(symbols))

    def edge_ids(self, given: Board, where: str) -> np.ndarray:
        kinds = {symbol: n * (1 + self.directed) for n, symbol in enumerate(self.edge_symbols)}
        if unknown := {symbol for _, _, symbol in given[1:]} - kinds.keys():
            which = f"the symbol {min(unknown)!r}" if min(unknown) else "no symbol"
            raise NoRoom(f"{where} has an edge with {which}, which training never saw.")
        edges = [(int(start), int(end), kinds[symbol]) for start, end, symbol in given[1:]]
        forth = np.array(edges, np.int32).reshape(-1, 3)
        back = forth[:, [1, 0, 2]] + np.array([0, 0, self.directed], np.int32)
        return np.concatenate([forth, back])

    def problem(self, text: str) -> Any:
        return {name: value for name, value in json.loads(text).items() if name != "target"}

    def written(self, answer: Board, given: str) -> Any:
        return list(map(self.value, answer[0]))

    def target_ids(self, wanted: Board, size: tuple[int, int], where: str) -> np.ndarray:
        """A node without a label is padding, which no loss and no score counts."""
        labelled = [[symbol or self.outputs[0] for symbol in wanted[0]]]
        ids = super().target_ids(labelled, size, where)
        return np.where([symbol == EMPTY for symbol in wanted[0]], PADDING, ids)

    def _symbols(self, items: Any, where: str) -> list[str]:
        is_list = isinstance(items, list) and items
        if not is_list or any(isinstance(item, list | dict) or item == "" for item in items):
            raise UsageError(f'{where} needs a list of symbols, such as ["a", "b"] or [0, 1].')
        if not self.simple:
            items = [normalize("NFC", one) if isinstance(one, str) else one for one in items]
        return list(map(as_symbol, items))

    def _target(self, items: Any, where: str) -> list[str]:
        """A missing label is null, or NaN as pandas has it."""
        symbols = self._symbols(items, where)
        if not self.simple:
            symbols = [
                EMPTY if isinstance(one, JsonValue) and one in _MISSING else one for one in symbols
            ]
        if not any(symbols):
            raise UsageError(f"{where} is all null. Label a node, or leave the graph out.")
        return symbols

    def _check_keys(self, graph: dict[str, Any], where: str) -> None:
        if unread := [name for name in graph if name not in (*_KEYS, *self.ignored_keys)]:
            raise UsageError(
                f"{where} has the key {unread[0]!r}, which no model reads. Put what it says into "
                '"input" or into the edges\' symbols, remove it, or train with '
                f'--data.ignored_keys "[{",".join([*self.ignored_keys, *unread])}]".'
            )
        if graph.get("directed", self.directed) is not self.directed:
            raise UsageError(
                f'{where} says "directed": {json.dumps(graph["directed"])}, but its edges are read '
                f"with --data.directed {str(self.directed).lower()}. The two must agree."
            )

    def _edge(self, edge: Any, nodes: int, where: str) -> tuple[int, int, str]:
        ends: list[Any] = edge[:2] if isinstance(edge, list) and len(edge) in (2, 3) else [None]
        if any(type(end) is not int for end in ends):
            raise UsageError(
                f"{where} has the edge {json.dumps(edge)}. An edge is the numbers of two nodes, "
                'and perhaps a symbol: [0, 1] or [0, 1, "a"].'
            )
        if not 0 <= min(ends) <= max(ends) < nodes:
            raise UsageError(
                f"{where} has the edge {json.dumps(edge)}, but its nodes are 0 to {nodes - 1}."
            )
        return ends[0], ends[1], self._symbols(edge[2:], where)[0] if edge[2:] else ""


def graph_lines(path: Path, encoding: str) -> list[tuple[str, str]]:
    """The place and the text of each line that is not blank."""
    lines = enumerate(read_lines(path, encoding), 1)
    return [(f"line {n} of {path}", line) for n, line in lines if line.strip()]


def graph_in(text: str, where: str) -> dict[str, Any]:
    try:
        graph = json.loads(text)
    except (ValueError, RecursionError):
        graph = None
    if not isinstance(graph, dict) or not isinstance(graph.get("edges"), list):
        raise UsageError(f"{where} is no graph. Write each on one line of JSON, as: {_EXAMPLE}")
    return graph
