"""The plot of a confusion matrix."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from odeformer.files.report import shortened
from odeformer.printing import printable

_NAMED, _COUNTED = 60, 20  # classes, up to which their names and the counts fit


def confusion_figure(confusion: Sequence[Sequence[int]], names: Sequence[str]) -> Figure:
    """Coloured by the share of each row, so that a rare class shows as well as a common one."""
    counts = np.array(confusion)
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    side = min(12, 3.5 + 0.3 * len(names))
    figure = Figure(figsize=(side + 1.2, side), layout="constrained")
    axes = figure.add_subplot(xlabel="predicted class", ylabel="true class")
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    figure.colorbar(image, label="share of the true class", shrink=0.8)
    if len(names) <= _NAMED:
        shown = [shortened(printable(" ".join(name.split())), 20) for name in names]
        slanted: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        axes.set_xticks(range(len(names)), shown, parse_math=False, **slanted)
        axes.set_yticks(range(len(names)), shown, parse_math=False)
    if len(names) <= _COUNTED:
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, str(count), ha="center", va="center", color=colour)
    return figure
