"""`odeformer predict` for a run of `Reasoning`."""

import json
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

from odeformer.errors import UsageError
from odeformer.files.columns import Table
from odeformer.files.output import report
from odeformer.files.report import shortened
from odeformer.files.rows import Row
from odeformer.files.writing import names_apart, write_table
from odeformer.tasks.common.checker import imported_check
from odeformer.tasks.common.inputs import read_like_fit, texts_of
from odeformer.tasks.problems.model import Reasoner
from odeformer.tasks.problems.notation.graphs import graph_lines
from odeformer.tasks.problems.notation.symbols import Notation
from odeformer.tasks.problems.notation.table import read_inputs

_DRAWN = 6  # inputs
Result = dict[str, Any]


def predict(arguments: Namespace, model: Reasoner) -> None:
    plot, out = arguments.plot, arguments.out
    table, column, places = _read(arguments, notation := model.notation or Notation())
    inputs = [text for text in table.column(column) if not notation.is_blank(text)]
    if not inputs:
        raise UsageError("There is no input to predict from.")
    check = imported_check(arguments.check) if arguments.check else None
    how = {"confidence": arguments.confidence, "check": check}
    count = 1 if arguments.samples is None else arguments.samples
    samples = model.samples(inputs, count, rounds=arguments.rounds, places=places, **how)
    answers, rows = [own[0] for own in samples], [own[0]._asdict() for own in samples]
    for row, own in zip(rows, samples if arguments.samples else (), strict=False):
        row["outputs"] = [answer.output for answer in own]
    if out is not None:
        _write(out, table, column, rows, notation)
    else:
        report(arguments, rows if arguments.json else list(map(_printed, rows)))
    if unsure := sum(answer.unsure for answer in answers):
        warnings.warn(
            f"The model is unsure of {unsure:,} of {len(answers):,} outputs, which are marked so.",
            stacklevel=1,
        )
    if plot is not None:
        from odeformer.diagnostics.plots import save_figure
        from odeformer.tasks.problems.drawings import answers_figure  # matplotlib is slow to import

        save_figure(answers_figure(model, answers[:_DRAWN], **how), plot)
        print(f"{plot} draws {min(_DRAWN, len(answers))} of {len(answers):,} input(s).")


def _read(arguments: Namespace, notation: Notation) -> tuple[Table, int, list[str]]:
    """The inputs as a table, their column, and where each that is not blank comes from."""
    if arguments.table is not None and notation.edge_kinds:
        if arguments.inputs or arguments.file is not None:
            raise UsageError("Give either --table, or graphs and --file.")
        graphs = graph_lines(arguments.table, arguments.encoding)
        rows = [Row(n, [text]) for n, (_, text) in enumerate(graphs, 1)]
        return Table(arguments.table, ["input"], rows, 1), 0, [place for place, _ in graphs]
    if arguments.table is not None:
        table, column = read_like_fit(arguments, "input", read_inputs)
        lines = [row.line for row in table.rows if not notation.is_blank(row.cells[column])]
        return table, column, [f"line {line} of {arguments.table}" for line in lines]
    texts, typed = (
        texts_of(arguments, trim=False, json=bool(notation.edge_kinds)),
        len(arguments.inputs),
    )
    source = arguments.file or "standard input"
    rows = [
        Row(n - typed, [text]) for n, text in enumerate(texts, 1) if not notation.is_blank(text)
    ]
    places = [f"line {n} of {source}" if n > 0 else f"argument {n + typed}" for n, _ in rows]
    return Table(arguments.run, ["input"], rows, 1), 0, places


def _write(out: Path, table: Table, column: int, rows: list[Result], notation: Notation) -> None:
    added = ["prediction", *list(rows[0])[2:]]
    names = ["input" if n == column else f"column_{n + 1}" for n in range(table.width)]
    lines, found = [names_apart(table.header or names, added) + added], iter(rows)
    for _, cells in table.rows:
        blank = notation.is_blank(cells[column])
        lines.append(cells + ([""] * len(added) if blank else _cells(next(found))))
    write_table(out, lines, marked=not all(cell.isascii() for line in lines for cell in line))
    print(f"Wrote {len(table.rows):,} row(s) to {out}.")


def _as_texts(row: Result) -> Result:
    """A graph, its answer and a list of answers are written as JSON."""
    nested = {name: value for name, value in row.items() if isinstance(value, list | dict)}
    return row | {name: json.dumps(value, ensure_ascii=False) for name, value in nested.items()}


def _printed(row: Result) -> Result:
    shown = _as_texts(row) | {"unsure": None}
    is_graph = isinstance(row["input"], dict)
    return shown | {"input": shortened(str(shown["input"]))} if is_graph else shown


def _cells(row: Result) -> list[str]:
    _, output, rounds, confidence, unsure, *others = _as_texts(row).values()
    return [output, str(rounds), f"{confidence:.6g}", str(unsure).lower(), *others]
