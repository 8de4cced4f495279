"""Pictures of an answer as it forms."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure, SubFigure
from torch import Tensor

from odeformer.files.report import shortened
from odeformer.tasks.common.checker import Check
from odeformer.tasks.problems.answers import Answer, Reader
from odeformer.tasks.problems.graph_drawing import draw_graph
from odeformer.tasks.problems.model import Reasoner

_PANELS = 5  # rounds that are drawn for a grid; twice as many for a sequence
_LETTERED = 25  # cells a side, beyond which symbols could not be read; three times that in a row
_GIVEN, _WALL = (0.9, 0.9, 0.9), (0.25, 0.25, 0.25)


class Frame(NamedTuple):
    title: str
    symbols: np.ndarray  # (rows, columns) of texts
    colours: np.ndarray  # (rows, columns, 3)


def draw_answer(area: SubFigure, model: Reasoner, answer: Answer, **how: Any) -> None:
    """The input, then the answer after some of its rounds. A darker blue is a surer cell."""
    config = model.config
    verdict = "UNSURE" if answer.unsure else answer.verdict
    count = f"{answer.rounds} round{'s' * (answer.rounds > 1)}"
    area.suptitle(f"{verdict} after {count}", color="C3" if answer.unsure else "k", weight="bold")
    if config.graph:
        draw_graph(area.add_subplot(), answer.input, answer.output)
        return
    frames = _frames(model, answer, **how)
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


def answers_figure(model: Reasoner, answers: Sequence[Answer], **how: Any) -> Figure:
    """`how` is the `confidence` and the `check` that led to them."""
    width, height = (7, 6) if model.config.graph else (13, 2.8)
    figure = Figure(figsize=(width, height * len(answers)), layout="constrained")
    areas = figure.subfigures(len(answers), squeeze=False)[:, 0]
    for area, answer in zip(areas, answers, strict=True):
        draw_answer(area, model, answer, **how)
    return figure


def _frames(
    model: Reasoner, answer: Answer, confidence: float | None = None, check: Check | None = None
) -> list[Frame]:
    notation: Any = model.notation
    most = _PANELS if notation.grid else 2 * _PANELS
    given = np.array(notation.board(answer.input, "The input"))
    given = np.where(given == notation.blank, "", given)
    frames, made = [Frame("input", given, _plain(given))], 0
    spread = np.geomspace(1, answer.rounds, most).round()
    shown = {*np.maximum(spread, np.arange(1, most + 1)).clip(max=answer.rounds).tolist()}

    def watch(logits: Tensor, _: Tensor) -> None:
        nonlocal made
        made += 1
        if made in shown:
            best = logits[0].float().softmax(-1).max(-1)
            order = -1 if model.config.backwards else 1
            chances, cells = (np.atleast_2d(part.cpu().numpy())[:, ::order] for part in best)
            symbols = np.array(notation.outputs)[cells]
            blue = colormaps["Blues"](0.6 * chances**2)[..., :3]
            kept = (symbols == _padded(given, symbols.shape, ""))[..., None] & notation.grid
            frames.append(Frame(f"round {made}", symbols, np.where(kept, _plain(symbols), blue)))

    passes = Reader(notation, [answer.input], check).passes if check else None
    model.think(model.preprocess([answer.input]), answer.rounds, confidence, watch, passes=passes)
    size = np.max([frame.symbols.shape for frame in frames], 0)
    return [Frame(name, _padded(own, size, ""), _padded(rgb, size, 1)) for name, own, rgb in frames]


def _plain(symbols: np.ndarray) -> np.ndarray:
    """The colours of cells that are given."""
    return np.where(symbols[..., None] == "#", _WALL, np.where(symbols[..., None] == "", 1, _GIVEN))


def _padded(cells: np.ndarray, size: Sequence[int], fill: Any) -> np.ndarray:
    """Cut or filled to so many rows and columns."""
    padded = np.full((*size, *cells.shape[2:]), fill, cells.dtype)
    padded[: cells.shape[0], : cells.shape[1]] = cells[: size[0], : size[1]]
    return padded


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
