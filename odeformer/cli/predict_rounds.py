"""`odeformer predict` for a run of `Reasoning`."""

import warnings
from argparse import Namespace

from odeformer.cli.inputs import read_like_fit
from odeformer.cli.output import report
from odeformer.cli.using import texts_of
from odeformer.errors import UsageError
from odeformer.inputs.columns import Table
from odeformer.inputs.notation import Notation
from odeformer.inputs.puzzles import read_inputs
from odeformer.inputs.rows import Row
from odeformer.inputs.writing import names_apart, write_table
from odeformer.models.reasoner import Answer, Reasoner

_DRAWN = 6  # inputs
_ADDED = ["prediction", "rounds", "confidence", "unsure"]


def predict_rounds(arguments: Namespace, model: Reasoner) -> None:
    plot, out = arguments.plot, arguments.out
    table, column, places = _read(arguments, notation := model.notation or Notation())
    inputs = [text for text in table.column(column) if not notation.is_blank(text)]
    if not inputs:
        raise UsageError("There is no input to predict from.")
    answers = model.answers(inputs, arguments.rounds, arguments.confidence, places)
    if out is None:
        rows = [answer._asdict() for answer in answers]
        marked = [row | {"unsure": "unsure" if row["unsure"] else None} for row in rows]
        report(arguments, rows if arguments.json else marked)
    else:
        found, header = iter(answers), table.header
        header = header or [
            "input" if n == column else f"column_{n + 1}" for n in range(table.width)
        ]
        lines = [names_apart(header, _ADDED) + _ADDED]
        lines += [
            cells + ([""] * 4 if notation.is_blank(cells[column]) else _cells(next(found)))
            for _, cells in table.rows
        ]
        write_table(out, lines, marked=not all(cell.isascii() for line in lines for cell in line))
        print(f"Wrote {len(table.rows):,} row(s) to {out}.")
    if unsure := sum(answer.unsure for answer in answers):
        warnings.warn(
            f"The model is unsure of {unsure:,} of {len(answers):,} outputs, which are marked so. "
            "More --rounds may settle them.",
            stacklevel=1,
        )
    if plot is not None:
        from odeformer.diagnostics.drawings import answers_figure  # matplotlib is slow to import
        from odeformer.diagnostics.plots import save_figure

        save_figure(answers_figure(model, answers[:_DRAWN], arguments.confidence), plot)
        print(f"{plot} draws {min(_DRAWN, len(answers))} of {len(answers):,} input(s).")


def _read(arguments: Namespace, notation: Notation) -> tuple[Table, int, list[str]]:
    """The inputs as a table, their column, and where each that is not blank comes from."""
    if arguments.table is not None:
        table, column = read_like_fit(arguments, "input", read_inputs)
        lines = [row.line for row in table.rows if not notation.is_blank(row.cells[column])]
        return table, column, [f"line {line} of {arguments.table}" for line in lines]
    texts, typed = texts_of(arguments, trim=False), len(arguments.inputs)
    source = arguments.file or "standard input"
    rows = [
        Row(n - typed, [text]) for n, text in enumerate(texts, 1) if not notation.is_blank(text)
    ]
    places = [f"line {n} of {source}" if n > 0 else f"argument {n + typed}" for n, _ in rows]
    return Table(arguments.run, ["input"], rows, 1), 0, places


def _cells(answer: Answer) -> list[str]:
    return [
        answer.output,
        str(answer.rounds),
        f"{answer.confidence:.6g}",
        str(answer.unsure).lower(),
    ]
