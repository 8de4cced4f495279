"""Plots. They are drawn without pyplot, so they need no display and leave no global state."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.text import Text
from matplotlib.ticker import NullFormatter

from odeformer.files.safe import replacing
from odeformer.printing import printable

Rows = Sequence[Mapping[str, Any]]


def save_figure(figure: Figure, path: Path) -> None:
    for text in figure.findobj(Text):  # an SVG with a control character is no XML
        text.set_text(printable(text.get_text()))
    with replacing(path) as scratch:
        figure.savefig(scratch, dpi=110)


def sweep_figure(rows: Rows, metric: str) -> Figure:
    """Quality against NFE, a line for each method, with a ring around each best trade-off."""
    rows = [row for row in rows if metric in row]
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="evaluations of the field (NFE)")
    axes.set_ylabel(metric, parse_math=False)
    for method in dict.fromkeys(row["method"] for row in rows):
        points = sorted((row["nfe"], row[metric]) for row in rows if row["method"] == method)
        axes.plot(*zip(*points, strict=True), "o-", markersize=4, label=method)
    if best := [(row["nfe"], row[metric]) for row in rows if row.get("best")]:
        nfe, quality = zip(*best, strict=True)
        axes.scatter(nfe, quality, 160, facecolors="none", edgecolors="k", label="best trade-off")
    finish_against_compute(axes)
    return figure


def finish_against_compute(axes: Axes) -> None:
    """Compute doubles along x, and is labelled in plain numbers."""
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    axes.legend()


def draw_rounds(area: Figure | SubFigure, curves: dict[str, Rows], metric: str) -> Any:
    """A line for each name, of the metric against the most `rounds`."""
    axes = area.add_subplot(xlabel="most rounds")
    axes.set_ylabel(metric, parse_math=False)
    for name, rows in curves.items():
        if points := sorted((row["rounds"], row[metric]) for row in rows if metric in row):
            axes.plot(*zip(*points, strict=True), "o-", markersize=4, label=name)
    finish_against_compute(axes)
    return axes


def rounds_figure(curves: dict[str, Rows], metric: str) -> Figure:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    draw_rounds(figure, curves, metric)
    return figure
