"""`odeformer predict`."""

import itertools
import warnings
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from odeformer.cli.inputs import in_batches, pictures_of, table_of
from odeformer.cli.output import report
from odeformer.cli.predict_rounds import predict_rounds
from odeformer.cli.using import open_model, texts_of
from odeformer.errors import UsageError
from odeformer.files.columns import Table
from odeformer.files.rows import Row
from odeformer.files.writing import PREDICTION, names_apart, require_table_path, write_table
from odeformer.tasks.images.model import ImageClassifier
from odeformer.tasks.problems.model import Reasoner

_PROBABILITIES = 1000  # classes, up to which each gets a column
Answer = tuple[Any, list[float]]  # a label, and the probabilities that go with it


def run(arguments: Namespace) -> None:
    model, out = open_model(arguments), arguments.out
    if out is not None:
        require_table_path(out)
        if out.resolve() in [path.resolve() for path in (arguments.table, arguments.file) if path]:
            raise UsageError(f"--out would overwrite the input, {out}. Choose another name.")
    if isinstance(model, Reasoner):
        return predict_rounds(arguments, model)
    for flag in ("rounds", "confidence", "check", "samples", "plot", "data.input_column"):
        if getattr(arguments, flag) is not None:
            raise UsageError(f"--{flag} is for a run of Reasoning, not of {model.task}.")
    if isinstance(model, ImageClassifier):
        inputs = pictures_of(arguments)
    elif arguments.table is None:
        inputs = texts_of(arguments, blank=False)
    elif out is None:
        raise UsageError("--table needs --out, the .csv file to write its rows to.")
    else:
        return _write(model, *table_of(arguments, model.spec.labels), out)
    if out is not None:
        rows = [Row(n, [given]) for n, given in enumerate(inputs, 1)]
        return _write(model, Table(out, ["input"], rows, 1), 0, out)
    results = []
    for given, (label, chances) in zip(inputs, _answers(model, inputs, every=False), strict=True):
        results.append({"input": given, "label": label})
        if model.spec.labels != "numbers":
            results[-1]["probability"] = chances if isinstance(label, list) else chances[0]
    return report(arguments, results)


def _names(model: Any) -> list[str]:
    return model.classes or [str(n) for n in range(model.settings["num_classes"])]


def _answers(model: Any, inputs: list[str], every: bool) -> Iterator[Answer]:
    """With the probability of `every` class or tag, or else of those in the answer."""
    names, kind = _names(model), model.spec.labels
    for outputs in itertools.chain.from_iterable(in_batches(model, model, inputs)):
        if kind == "numbers":
            yield float(outputs), []
        elif kind == "tags":
            held = (outputs > 0).nonzero()[:, 0].tolist()
            yield [names[n] for n in held], (outputs if every else outputs[held]).sigmoid().tolist()
        else:
            best, chances = int(outputs.argmax()), outputs.softmax(0)
            yield names[best], (chances if every else chances[[best]]).tolist()


def _write(model: Any, table: Table, column: int, out: Path) -> None:
    names, added = _names(model), [PREDICTION]
    every = len(names) <= _PROBABILITIES
    if model.spec.labels != "numbers":
        added += [f"probability_{name}" for name in names] if every else ["probability"]
    own_names = ["text" if n == column else f"column_{n + 1}" for n in range(table.width)]
    header = names_apart(table.header or own_names, added)
    texts = [text.strip() for text in table.column(column)]
    answers = _answers(model, list(filter(None, texts)), every)
    rows = (
        row.cells + (_cells(next(answers), every) if text else [""] * len(added))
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
