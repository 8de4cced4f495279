"""A reasoner's answers to problems as users write them."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeformer.errors import UsageError
from odeformer.files.report import shortened
from odeformer.tasks.common.checker import Check
from odeformer.tasks.problems.notation.symbols import Encoded, Notation, stacked

_CELLS_AT_ONCE = 8192


class Answer(NamedTuple):
    """`unsure` marks one that the model never became sure of, or that never passed the check."""

    input: Any
    output: Any
    rounds: int
    confidence: float
    unsure: bool


class Reader:
    """Turns the cells of a batch's answers into outputs, and asks a checker about them."""

    def __init__(self, notation: Notation, texts: Sequence[str], check: Check | None) -> None:
        self.notation, self.texts, self.check = notation, texts, check

    def output(self, row: int, cells: Tensor) -> Any:
        return self.notation.written(self.notation.symbols(cells.cpu().numpy()), self.texts[row])

    def passes(self, row: int, cells: Tensor) -> bool:
        assert self.check is not None
        text, output = self.texts[row], self.output(row, cells)
        try:
            return bool(self.check(self.notation.problem(text), output))
        except Exception as error:
            name = getattr(self.check, "__name__", type(self.check).__name__)
            raise UsageError(
                f"Your checker {name} raised {type(error).__name__}: {error}. Its input was "
                f"{shortened(text, 200)!r}, with the output {shortened(str(output), 200)!r}. It "
                "must return false for any output that is wrong, even one that is malformed."
            ) from error


def as_texts(inputs: Any, notation: Notation) -> list[str]:
    """A graph may be a dict."""
    texts: list[Any] = []
    for given in [inputs] if isinstance(inputs, str | dict) else inputs:
        is_graph = isinstance(given, dict) and notation.edge_kinds
        if not is_graph and not isinstance(given, str):
            raise UsageError(f"An input is a text, not a {type(given).__name__}.")
        texts.append(json.dumps(given, default=lambda array: array.tolist()) if is_graph else given)
    return texts


def encoded(texts: list[str], notation: Notation, places: Sequence[str] | None) -> list[Encoded]:
    named = [f"in {place}" for place in places] if places else [repr(shortened(t)) for t in texts]
    return [
        notation.encoded(notation.board(text, f"The input {name}"), f"The input {name}")
        for text, name in zip(texts, named, strict=True)
    ]


def as_batch(inputs: Sequence[Encoded]) -> tuple[Tensor, Tensor | None]:
    """The ids, and the edges of graphs."""
    edges = [one.edges for one in inputs if one.edges is not None]
    ids = torch.from_numpy(stacked([one.ids for one in inputs]))
    return ids, torch.from_numpy(stacked(edges)) if edges else None


def like_sized(inputs: Sequence[Encoded]) -> Iterator[list[int]]:
    """The places of inputs that go into one batch."""
    sizes, rows = [np.prod(one.size) for one in inputs], list[int]()
    for n in sorted(range(len(sizes)), key=sizes.__getitem__):
        if rows and (len(rows) + 1) * sizes[n] > _CELLS_AT_ONCE:
            yield rows
            rows = []
        rows.append(n)
    if rows:
        yield rows
