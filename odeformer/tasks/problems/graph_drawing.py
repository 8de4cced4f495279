"""A graph with its answer: a colour for each symbol."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.collections import LineCollection

from odeformer.files.report import shortened

_MOST_NODES = 1000  # placing them takes time and memory that grow with their square
_LETTERED = 60


def draw_graph(axes: Any, graph: dict[str, Any], output: Sequence[Any]) -> None:
    """A node shows its answer, after its input if it has one."""
    count = min(len(output), _MOST_NODES)
    edges = np.array([edge[:2] for edge in graph["edges"]], int).reshape(-1, 2)
    edges = edges[(edges < count).all(1)]
    places, symbols = _places(count, edges), [str(symbol) for symbol in output[:count]]
    kinds = np.unique(symbols, return_inverse=True)[1]
    axes.add_collection(LineCollection(places[edges], color="0.6", linewidth=0.7, zorder=1))
    size = 420 if count <= _LETTERED else 12_000 / count
    axes.scatter(*places.T, size, colormaps["Set3"](kinds % 12), edgecolors="0.3", zorder=2)
    for n, symbol in enumerate(symbols if count <= _LETTERED else ()):
        label = f"{graph['input'][n]}→{symbol}" if "input" in graph else symbol
        axes.text(
            *places[n], shortened(label, 8), ha="center", va="center", size=8, parse_math=False
        )
    axes.set(aspect="equal", title=f"the first {count:,} nodes" * (count < len(output)))
    axes.set_axis_off()


def _places(count: int, edges: np.ndarray) -> np.ndarray:
    """(nodes, 2), as far apart as the ways between them are long."""
    from scipy.sparse.csgraph import shortest_path  # both are slow to import
    from sklearn.manifold import smacof

    if count < 2:
        return np.zeros((count, 2))
    joined = np.zeros((count, count))
    joined[edges[:, 0], edges[:, 1]] = 1
    lengths = shortest_path(joined, directed=False, unweighted=True)
    lengths[np.isinf(lengths)] = lengths[np.isfinite(lengths)].max() + 1
    return smacof(lengths, n_init=1, max_iter=100, random_state=0)[0]
