"""Pictures of an answer as it forms, and of quality against rounds."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure, SubFigure
from torch import Tensor

from odeformer.diagnostics.plots import Rows, finish_against_compute
from odeformer.inputs.report import shortened
from odeformer.models.reasoner import Answer, Reasoner

_PANELS = 5  # rounds that are drawn for a grid; twice as many for a sequence
_LETTERED = 25  # cells a side, beyond which symbols could not be read; three times that in a row
_GIVEN, _WALL = (0.9, 0.9, 0.9), (0.25, 0.25, 0.25)


class Frame(NamedTuple):
    title: str
    symbols: np.ndarray  # (rows, columns) of texts
    colours: np.ndarray  # (rows, columns, 3)


def draw_answer(
    area: SubFigure, model: Reasoner, answer: Answer, confidence: float | None = None
) -> None:
    """The input, then the answer after some of its rounds. A darker blue is a surer cell."""
    config = model.config
    frames = _frames(model, answer, confidence, _PANELS if config.grid else 2 * _PANELS)
    verdict = "UNSURE" if answer.unsure else "sure"
    count = f"{answer.rounds} round{'s' * (answer.rounds > 1)}"
    area.suptitle(f"{verdict} after {count}", color="C3" if answer.unsure else "k", weight="bold")
    if not config.grid:
        titles, symbols, colours = zip(*frames, strict=True)
        axes = area.add_subplot()
        _draw(axes, np.concatenate(symbols), np.concatenate(colours), 3 * _LETTERED, 12)
        axes.set(aspect="auto", yticks=range(len(titles)), yticklabels=titles)
        return
    for n, (title, symbols, colours) in enumerate(frames):
        axes = area.add_subplot(1, _PANELS + 1, n + 1, title=title)
        _draw(axes, symbols, colours, _LETTERED, 2)
        for lines, step, size in zip(
            (axes.axhline, axes.axvline), config.box or (), symbols.shape, strict=False
        ):
            for place in range(step, size, step):
                lines(place - 0.5, color="k", linewidth=0.8)


def answers_figure(model: Reasoner, answers: Sequence[Answer], confidence: float | None) -> Figure:
    figure = Figure(figsize=(13, 2.8 * len(answers)), layout="constrained")
    areas = figure.subfigures(len(answers), squeeze=False)[:, 0]
    for area, answer in zip(areas, answers, strict=True):
        draw_answer(area, model, answer, confidence)
    return figure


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


def _frames(model: Reasoner, answer: Answer, confidence: float | None, most: int) -> list[Frame]:
    notation: Any = model.notation
    ids = model.preprocess([answer.input])
    given = np.array(notation.inputs)[np.atleast_2d(ids[0].cpu().numpy())]
    given = np.where(given == notation.blank, "", given)
    plain = np.where(given[..., None] == "#", _WALL, np.where(given[..., None] == "", 1, _GIVEN))
    frames, made = [Frame("input", given, plain)], 0
    spread = np.geomspace(1, answer.rounds, most).round()
    shown = {*np.maximum(spread, np.arange(1, most + 1)).clip(max=answer.rounds).tolist()}

    def watch(logits: Tensor, _: Tensor) -> None:
        nonlocal made
        made += 1
        if made in shown:
            best = logits[0].float().softmax(-1).max(-1)
            chances, cells = (part.cpu().numpy().reshape(given.shape) for part in best)
            symbols = np.array(notation.outputs)[cells]
            blue = colormaps["Blues"](0.6 * chances**2)[..., :3]
            kept = (symbols == given)[..., None] & notation.grid
            frames.append(Frame(f"round {made}", symbols, np.where(kept, plain, blue)))

    model.think(ids, answer.rounds, confidence, watch)
    return frames


def _draw(axes: Any, symbols: np.ndarray, colours: np.ndarray, most: int, inches: float) -> None:
    axes.imshow(colours, interpolation="nearest")
    axes.set(xticks=[], yticks=[])
    if max(symbols.shape) > most:
        return
    letters = min(8, max(1, *map(len, symbols.flat)))
    size = min(10, 50 * inches / max(symbols.shape) / max(1, 0.7 * letters))
    for (row, column), symbol in np.ndenumerate(symbols):
        text = shortened(str(symbol), 8)
        axes.text(column, row, text, ha="center", va="center", size=size, parse_math=False)
