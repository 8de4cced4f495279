"""How many rounds an input gets, and how far to trust a confidence that nothing has tested."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from odeformer.tasks.problems.config import ReasonerConfig
from odeformer.tasks.problems.notation.layouts import LAYOUTS
from odeformer.tasks.problems.search import SHAKEN_ROUNDS, Search, Thought

USUAL_ROUNDS = 64
_CAUTION_WHEN_MANY = 4  # a further power of the confidence


def judged(
    new_search: Callable[[Tensor, Tensor], Search],
    run: Callable[[Search, Any], Thought],
    config: ReasonerConfig,
    real: Tensor,
    checked: bool,
) -> Thought:
    """`new_search` takes the inputs' cautions and limits, and `run` a search and its rows."""
    sizes, many = real.sum(1), config.answers == "many"
    limits = _most_rounds(config, sizes, checked or config.answers != "one")
    larger = sizes > (config.trained_cells or sizes)
    cautions = config.caution * torch.where(larger, config.caution_when_larger, 1)
    search = new_search(torch.ones_like(cautions) if many else cautions, limits)
    logits, counts, sure = run(search, ...)
    if checked:
        return Thought(logits, counts, sure)
    if many:
        return Thought(logits, counts, sure ** (_CAUTION_WHEN_MANY * cautions))

    # On a larger input, a twin that noise has shaken must come to the same answer.
    if (rows := larger & (sure >= search.bar)).any():
        twin = new_search(cautions[rows], limits[rows] + SHAKEN_ROUNDS)
        halting = replace(config, confidence=search.bar)
        again = run(replace(twin, config=halting, seed=search.seed + 1, watch=None), rows).logits
        answer = LAYOUTS[config.layout].answer
        sure[rows] *= (answer(logits[rows], real[rows]) == answer(again, real[rows])).all(1)
    return Thought(logits, counts, sure)


def _most_rounds(config: ReasonerConfig, sizes: Tensor, tries_again: bool) -> Tensor:
    if config.test_rounds is not None:
        return torch.full_like(sizes, config.test_rounds)
    beyond = (sizes - (config.trained_cells or 0)).clamp(min=0)
    return (USUAL_ROUNDS + beyond // 4) * (4 if tries_again else 1)
