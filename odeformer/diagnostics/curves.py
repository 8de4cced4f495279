"""`training.png`: the curves of a run's `metrics.csv`."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from odeformer.diagnostics.plots import Rows

Curve = dict[float, float]  # by update
_COLUMNS = 3
_WINDOW = 0.04  # the share of a training curve that is averaged on each side of a point
_FROM_LOSS = ("perplexity", "word_perplexity")  # they would draw the loss again


def training_figure(rows: Rows, title: str, kept: int | None) -> Figure:
    """A panel for the loss, and for each other metric that moves.

    Args:
        kept: The update after which the run's model was stored.
    """
    panels = _panels(rows)
    names = [name for name in panels if name == "loss" or _is_telling(name, panels[name])]
    names.sort(key=lambda name: (name != "loss", "val" not in panels[name], name))
    lines = max(1, math.ceil(len(names) / _COLUMNS))
    columns = math.ceil(len(names) / lines)
    figure = Figure(figsize=(max(6.4, 4 * columns), 0.6 + 3.2 * lines), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for n, name in enumerate(names):
        axes = figure.add_subplot(lines, columns, n + 1, xlabel="update")
        axes.set_title(name, parse_math=False)
        _draw(axes, panels[name], kept)
    return figure


def _panels(rows: Rows) -> dict[str, dict[str, Curve]]:
    panels: dict[str, dict[str, Curve]] = {}
    for row in rows:  # after a resume, the later row of a step wins
        for key, value in row.items():
            part, _, name = key.partition("/")
            if name and value != "" and math.isfinite(float(value)):
                panels.setdefault(name, {}).setdefault(part, {})[float(row["step"])] = float(value)
    return panels


def _is_telling(name: str, curves: dict[str, Curve]) -> bool:
    ranges = [(min(curve.values()), max(curve.values())) for curve in curves.values()]
    moves = not all(math.isclose(low, high, rel_tol=1e-5) for low, high in ranges)
    return moves and name.partition("/")[0] not in _FROM_LOSS


def _draw(axes: Axes, curves: dict[str, Curve], kept: int | None) -> None:
    for part, curve in sorted(curves.items()):
        steps, values = np.array(sorted(curve.items())).T
        if part == "val":
            axes.plot(steps, values, "o-C1", markersize=3, label="validation")
        elif reach := int(_WINDOW * len(steps)):
            color = axes.plot(steps, values, alpha=0.2, linewidth=0.8)[0].get_color()
            axes.plot(steps, _smoothed(values, reach), color=color, label=f"{part}, smoothed")
        else:
            axes.plot(steps, values, ".-", label=part)
    if kept is not None:
        axes.axvline(kept, color="k", linestyle=":", linewidth=1, label="the kept model")
        if kept in curves.get("val", {}):
            axes.plot(kept, curves["val"][kept], "*k", markersize=11)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axes.grid(alpha=0.3)
    axes.legend()


def _smoothed(values: np.ndarray, reach: int) -> np.ndarray:
    """A centred mean, which does not lag. It narrows at the start, where curves are steep."""
    places, sums = np.arange(len(values)), np.concatenate([[0], values.cumsum()])
    reaches = np.minimum(places, reach)
    low, high = places - reaches, np.minimum(places + reaches + 1, len(values))
    return (sums[high] - sums[low]) / (high - low)
