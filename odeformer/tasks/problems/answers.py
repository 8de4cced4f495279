"""A reasoner's answers to problems as users write them."""

import json
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.files.report import shortened
from odeformer.tasks.common.checker import Check
from odeformer.tasks.problems.batches import CELLS_AT_ONCE, collated
from odeformer.tasks.problems.notation.symbols import Encoded, Notation
from odeformer.tasks.problems.shapes import like_shaped

_TRIES_PER_SAMPLE = 4


class Answer(NamedTuple):
    """`verdict` is sure, likely or unsure. Likely is confident at an untested size."""

    input: Any
    output: Any
    rounds: int
    confidence: float
    unsure: bool
    verdict: str


class Reader(NamedTuple):
    """Turns the cells of a batch's answers into outputs, and asks a checker about them."""

    notation: Any
    texts: Sequence[str]
    check: Any

    def output(self, row: int, cells: Tensor) -> Any:
        return self.notation.written(self.notation.symbols(cells.cpu().numpy()), self.texts[row])

    def is_among(self, row: int, cells: Tensor, boards: list[Any]) -> bool:
        outputs = [self.notation.written(board, self.texts[row]) for board in boards]
        return self.output(row, cells) in outputs

    def passes(self, row: int, cells: Tensor) -> bool:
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


class Answering:
    """The methods of a `Reasoner` that take texts, or the dicts of graphs."""

    def preprocess(self: Any, inputs: Sequence[Any], places: Sequence[str] | None = None) -> Any:
        """Texts as a batch of ids, read as they were in training. Graphs give (ids, edges)."""
        problems = _encoded(_as_texts(inputs, self.notation), self.notation, places)
        ids, edges = _as_batch(problems, self.head.weight.device)
        return ids if edges is None else (ids, edges)

    def answers(
        self: Any,
        inputs: Sequence[Any],
        rounds: int | None = None,
        confidence: float | None = None,
        places: Sequence[str] | None = None,
        *,
        check: Check | None = None,
        **how: Any,
    ) -> list[Answer]:
        """For each input its `input`, `output`, `rounds`, `confidence`, `unsure` and `verdict`.

        `places` name the inputs in messages. `check(problem, output)` says whether an answer is
        right; one that fails tries again. `how` is the `solver` and the `seed` of `think`.
        """
        notation, bar = self.notation, self.bar(confidence, check is not None)
        texts, found = _as_texts(inputs, notation), {}
        problems = _encoded(texts, notation, places)
        for rows in like_shaped([one.shape for one in problems], CELLS_AT_ONCE):
            reader = Reader(notation, [texts[n] for n in rows], check)
            ids, edges = _as_batch([problems[n] for n in rows], self.head.weight.device)
            how |= {"edges": edges, "passes": reader.passes if check else None}
            logits, counts, chances = self.think(ids, rounds, confidence, **how)
            for row, cells in enumerate(self.answer_cells(logits, ids)):
                given, output = notation.problem(reader.texts[row]), reader.output(row, cells)
                chance, confident = float(chances[row]), bool(chances[row] >= bar)
                tested = bool(check) or int((cells >= 0).sum()) <= self.calibration.tested_cells
                if check is None and (passed := notation.keeps_rules(given, output)) is not None:
                    chance, confident, tested = float(passed), passed, True
                verdict = ("sure" if tested else "likely") if confident else "unsure"
                facts = int(counts[row]), chance, not confident, verdict
                found[rows[row]] = Answer(given, output, *facts)
        return [found[n] for n in range(len(texts))]

    def samples(
        self: Any, inputs: Sequence[Any], count: int, *, seed: int = 0, **settings: Any
    ) -> list[list[Answer]]:
        """For each input up to `count` different sure answers, or else as many guesses.

        `settings` are those of `answers`.
        """
        checks.whole("samples", count)
        texts = _as_texts(inputs, self.notation)
        found = [[answer] for answer in self.answers(texts, seed=seed, **settings)]
        settings.pop("places", None)
        for step in range(1, _TRIES_PER_SAMPLE * (count - 1) + 1):
            short = [n for n, own in enumerate(found) if len(own) < count]
            answers = self.answers([texts[n] for n in short], seed=seed + step, **settings)
            for n, answer in zip(short, answers, strict=True):
                if found[n][0].unsure and not answer.unsure:
                    found[n] = [answer]
                is_new = all(one.output != answer.output for one in found[n])
                if is_new and answer.unsure == found[n][0].unsure:
                    found[n].append(answer)
        return found

    def predict(self, inputs: Sequence[Any], *limits: Any, **settings: Any) -> list[Any]:
        """The outputs of `answers`, written as the targets were. It warns if any is unsure."""
        answers = self.answers(inputs, *limits, **settings)
        if unsure := [n for n, answer in enumerate(answers) if answer.unsure]:
            warnings.warn(
                f"The model is unsure of {len(unsure)} of {len(answers)} outputs, such as the one "
                f"at index {unsure[0]}. model.answers marks each.",
                stacklevel=2,
            )
        return [answer.output for answer in answers]


def _as_texts(inputs: Any, notation: Notation | None) -> list[str]:
    if notation is None:
        raise UsageError("This model was trained on ids and knows no symbols. Give it ids.")
    texts: list[Any] = []
    for given in [inputs] if isinstance(inputs, str | dict) else inputs:
        is_graph = isinstance(given, dict) and notation.edge_kinds
        if not is_graph and not isinstance(given, str):
            raise UsageError(f"An input is a text, not a {type(given).__name__}.")
        texts.append(json.dumps(given, default=lambda array: array.tolist()) if is_graph else given)
    return texts


def _encoded(texts: list[str], notation: Notation, places: Sequence[str] | None) -> list[Encoded]:
    named = [f"in {place}" for place in places] if places else [repr(shortened(t)) for t in texts]
    return [
        notation.encoded(notation.board(text, f"The input {name}"), f"The input {name}")
        for text, name in zip(texts, named, strict=True)
    ]


def _as_batch(problems: Sequence[Encoded], device: Any) -> tuple[Tensor, Tensor | None]:
    ids, *edges = collated([(one.ids, one.edges) for one in problems])
    return ids.to(device), edges[0].to(device) if edges else None
