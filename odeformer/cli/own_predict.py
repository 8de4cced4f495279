"""`odeformer predict` for a task of the user's own."""

import json
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

import lightning
import torch
from lightning.pytorch.utilities.model_helpers import is_overridden

from odeformer import internals
from odeformer.cli.opening import open_run
from odeformer.errors import UsageError
from odeformer.files.columns import read_named_table
from odeformer.files.output import report
from odeformer.files.report import Report
from odeformer.files.rows import TableOptions
from odeformer.files.writing import PREDICTION, names_apart, write_table
from odeformer.runs.run import Run
from odeformer.tasks.common.inputs import texts_of

Row = dict[str, Any]


def predict(arguments: Namespace) -> None:
    """New inputs go to the task's `predict`. Without any, `predict_step` gets the data's."""
    opened = open_run(arguments)
    given = arguments.inputs or arguments.file or arguments.table
    if not given and is_overridden("predict_dataloader", opened.data or opened.task):
        rows = [_as_row(output) for batch in _batches(opened) for output in _examples_of(batch)]
    elif hasattr(opened.task, "predict"):
        rows = _predictions(arguments, opened.task)
    else:
        raise UsageError(
            f"To predict, {type(opened.task).__name__} needs a method predict(self, inputs) that "
            "gives an output for each, or its data a predict_dataloader."
        )
    if arguments.out is None:
        return report(arguments, rows)
    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, *[[_as_text(row.get(name, "")) for name in names] for row in rows]]
    write_table(arguments.out, lines, marked=not all(c.isascii() for line in lines for c in line))
    return print(f"Wrote {len(rows):,} row(s) to {arguments.out}.")


def _predictions(arguments: Namespace, task: Any) -> list[Row]:
    """An input is a text, or a table's row as a dict of texts."""
    inputs: list[Any]
    if arguments.table is None:
        inputs = texts_of(arguments, blank=False)
    else:
        table = read_named_table(arguments.table, TableOptions(arguments.encoding), Report())
        inputs = [dict(zip(table.header, row.cells, strict=False)) for row in table.rows]
    with torch.no_grad():
        outputs = list(map(_as_row, task.predict(inputs)))
    if len(outputs) != len(inputs):
        raise UsageError(f"predict gave {len(outputs):,} output(s) for {len(inputs):,} input(s).")
    rows = []
    for one, output in zip(inputs, outputs, strict=True):
        one = one if isinstance(one, dict) else {"input": one}
        rows.append(dict(zip(names_apart([*one], [*output]), one.values(), strict=True)) | output)
    return rows


def _batches(opened: Run) -> list[Any]:
    trainer: lightning.Trainer = opened.trainer()
    return trainer.predict(opened.task, datamodule=opened.data) or []


def _examples_of(batch: Any) -> list[Any]:
    """A batch's outputs may be several, each with a row for each example."""
    if isinstance(batch, tuple):
        batch = {f"{PREDICTION}_{n}": part for n, part in enumerate(batch)}
    if not isinstance(batch, Mapping):
        return list(batch)
    return [dict(zip(batch, parts, strict=True)) for parts in zip(*batch.values(), strict=True)]


def _as_row(output: Any) -> Row:
    row = dict(output) if isinstance(output, Mapping) else {PREDICTION: output}
    row = internals.map_tensors(torch.Tensor.tolist, row)
    return {name: v.tolist() if hasattr(v, "tolist") else v for name, v in row.items()}


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
