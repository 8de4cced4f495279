"""The trials of `auto`: every layout under the first reach, and the best under the other."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from odeformer.training.trials import Settings, Trial, Trials

_CHEAP_ATTENTION = 200  # cells, up to which `all` costs no more than `near`
_LEARNED = 0.05  # the accuracy below which only the loss can tell two trials apart
_LOSS_MARGIN = 0.8
_SOLVED = 0.9


@dataclass(kw_only=True)
class LayoutTrials(Trials):
    """On grids of a `free_size` and graphs, `near` starts slowly, and it alone carries over."""

    data: Any
    free_size: bool
    metric: str = "accuracy"

    @property
    def count(self) -> int:
        layouts = self._layouts
        return layouts + (layouts < len(self.candidates))

    @property
    def _layouts(self) -> int:
        return sum(one["reach"] == self.candidates[0]["reach"] for one in self.candidates)

    def next(self, done: list[Trial]) -> Settings:
        if len(done) < self._layouts:
            return self.candidates[len(done)]
        others = self.candidates[self._layouts :]  # which lack a layout with too many cells
        same = self.candidates[winner(done)] | {"reach": others[0]["reach"]}
        return same if same in others else others[0]

    def pick(self, done: list[Trial]) -> Trial:
        best = done[winner(done)]
        far_ahead = best["accuracy"] >= max(_SOLVED, 4 * done[0]["accuracy"])
        return done[0] if self.free_size and best["reach"] == "all" and not far_ahead else best

    def prepare_data(self, candidate: Settings) -> None:
        self.data.use_layout(candidate["layout"], candidate["backwards"])

    def prepare_trial(self, task: Any, candidate: Settings, limit: Settings) -> Settings:
        task.test_rounds = task.rounds * (1 if task.model.way.one_answer else 4)
        if candidate["reach"] != "all" or "max_steps" not in limit:
            return limit
        cells = np.array(self.data.part("train").lengths)
        cost = max(1.0, np.average(cells, weights=cells) / _CHEAP_ATTENTION)
        return {"max_steps": math.ceil(limit["max_steps"] / cost)}

    def flags(self, candidate: Settings) -> str:
        shown = {name: candidate[name] for name in ("layout", "backwards", "reach", "answers")}
        return super().flags({name: v for name, v in shown.items() if v not in (False, "one")})


def winner(trials: list[Trial]) -> int:
    """The first that chance could not have put behind the best. Those under `near` come first."""
    best = max(trials, key=lambda trial: trial["accuracy"])
    if (top := best["accuracy"]) < _LEARNED:  # and the losses of two layouts do not compare
        layout = [(trial["layout"], trial["backwards"]) for trial in trials]
        own = layout[trials.index(best)]
        losses = {n: trial["loss"] for n, trial in enumerate(trials) if layout[n] == own}
        lowest = min(losses.values())
        return next((n for n, loss in losses.items() if _LOSS_MARGIN * loss <= lowest), 0)
    margin = 2 * math.sqrt(2 * max(top * (1 - top), 0.02) / best["count"])
    return next(n for n, trial in enumerate(trials) if trial["accuracy"] >= top - margin)
