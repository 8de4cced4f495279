"""What `odeformer predict` prints and writes for a model that labels its inputs."""

import itertools
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator, Set
from pathlib import Path
from typing import Any

from torch import Tensor

from odeformer.files.columns import Table
from odeformer.files.output import report
from odeformer.files.rows import Row
from odeformer.files.writing import PREDICTION, names_apart, write_table

CUT = "cut"
_PROBABILITIES = 1000  # classes, up to which each gets a column
Answer = tuple[Any, list[float]]  # a label, and the probabilities that go with it


# From some inputs, a row of the model's outputs for each.
Outputs = Callable[[list[str]], Iterator[Tensor]]
FOR_OTHERS = ("rounds", "confidence", "check", "samples", "plot", "horizon", "data.input_column")


def label_inputs(
    arguments: Namespace,
    model: Any,
    outputs_of: Outputs,
    inputs: list[str],
    cut: Set[str] = frozenset(),
) -> None:
    """`cut` has the inputs of which the model reads only a part."""
    if (out := arguments.out) is not None:
        rows = [Row(n, [given]) for n, given in enumerate(inputs, 1)]
        return label_table(model, outputs_of, Table(out, ["input"], rows, 1), 0, out, cut)
    results, answers = [], _answers(model, outputs_of(inputs), every=False)
    for given, (label, chances) in zip(inputs, answers, strict=True):
        results.append({"input": given, "label": label})
        if model.spec.labels != "numbers":
            results[-1]["probability"] = chances if isinstance(label, list) else chances[0]
    return report(arguments, with_cuts(results, cut))


def with_cuts(
    rows: list[dict[str, Any]], cut: Set[str], text: str = "input"
) -> list[dict[str, Any]]:
    """If any input was cut, each row says whether its own `text` was."""
    return [row | {CUT: row[text] in cut} for row in rows] if cut else rows


def _names(model: Any) -> list[str]:
    return model.classes or [str(n) for n in range(model.settings["num_classes"])]


def _answers(model: Any, rows: Iterator[Tensor], every: bool) -> Iterator[Answer]:
    """With the probability of `every` class or tag, or else of those in the answer."""
    names, kind = _names(model), model.spec.labels
    for outputs in rows:
        if kind == "numbers":
            yield float(outputs), []
        elif kind == "tags":
            held = (outputs > 0).nonzero()[:, 0].tolist()
            yield [names[n] for n in held], (outputs if every else outputs[held]).sigmoid().tolist()
        else:
            best, chances = int(outputs.argmax()), outputs.softmax(0)
            yield names[best], (chances if every else chances[[best]]).tolist()


def label_table(
    model: Any,
    outputs_of: Outputs,
    table: Table,
    column: int,
    out: Path,
    cut: Set[str] = frozenset(),
) -> None:
    names, added = _names(model), [PREDICTION]
    every = len(names) <= _PROBABILITIES
    if model.spec.labels != "numbers":
        added += [f"probability_{name}" for name in names] if every else ["probability"]
    blank_cells = [""] * len(added)
    added += [CUT] if cut else []
    own_names = ["text" if n == column else f"column_{n + 1}" for n in range(table.width)]
    header = names_apart(table.header or own_names, added)
    texts = [text.strip() for text in table.column(column)]
    answers = _answers(model, outputs_of(list(filter(None, texts))), every)
    rows = (
        row.cells
        + (_cells(next(answers), every) if text else blank_cells)
        + ([str(text in cut).lower()] if cut else [])
        for row, text in zip(table.rows, texts, strict=True)
    )
    given = itertools.chain(header, names, *[row.cells for row in table.rows])
    write_table(
        out, itertools.chain([header + added], rows), marked=not all(map(str.isascii, given))
    )
    if blank := [row.line for row in table.rows if not row.cells[column].strip()]:
        warnings.warn(
            f"{len(blank):,} row(s) have no text, such as line {blank[0]}, and got no prediction.",
            stacklevel=2,
        )
    print(f"Wrote {len(texts):,} row(s) to {out}.")


def _cells(answer: Answer, every: bool) -> list[str]:
    label, chances = answer
    if isinstance(label, float):
        return [f"{label:.7g}"]
    shown = [f"{chance:.6g}" for chance in chances]
    name = ";".join(label) if isinstance(label, list) else label
    return [name, *shown] if every else [name, ";".join(shown)]
