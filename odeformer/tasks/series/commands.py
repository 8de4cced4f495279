"""`odeformer predict` for the models of series."""

from argparse import Namespace
from typing import Any

import numpy as np
import pandas as pd

from odeformer.errors import UsageError
from odeformer.files.frames import Frame, read_frame
from odeformer.files.output import report
from odeformer.files.report import Report
from odeformer.files.rows import TableOptions
from odeformer.files.writing import write_table
from odeformer.tasks.common.inputs import refuse_flags, table_options
from odeformer.tasks.series import questions
from odeformer.tasks.series.columns import USUAL_NAMES

_FOR_OTHERS = ("rounds", "confidence", "check", "samples", "data.input_column", "data.text_column")


def forecast(arguments: Namespace, model: Any) -> None:
    frame, marks = _read(arguments, model)
    forecasts = questions.forecast(model, frame, arguments.horizon, **marks)
    if model.calibration is None:
        print("This run had no validation, so its forecasts have no intervals.")
    _give(arguments, _rounded(forecasts.table, model))
    if arguments.plot is not None:
        from odeformer.diagnostics.plots import save_figure  # matplotlib is slow to import
        from odeformer.tasks.series.drawing import forecast_figure

        save_figure(forecast_figure(model, forecasts), arguments.plot)
        print(f"The plot is {arguments.plot}.")


def label(arguments: Namespace, model: Any) -> None:
    refuse_flags(arguments, model, "horizon", "plot")
    frame, marks = _read(arguments, model)
    _give(arguments, model.labelled(*questions.outputs_for_series(model, frame, **marks)))


def _read(arguments: Namespace, model: Any) -> tuple[Frame, dict[str, Any]]:
    """The table, and how its numbers and dates are written if the flags say."""
    refuse_flags(arguments, model, *_FOR_OTHERS)
    if arguments.table is None or arguments.inputs or arguments.file:
        raise UsageError("Give the readings so far as --table FILE, with the columns of training.")
    if not arguments.table.is_file():
        raise FileNotFoundError(f"{arguments.table} is not a file. Check --table.")
    frame = read_frame(
        arguments.table, TableOptions(**table_options(arguments)), Report(), USUAL_NAMES
    )
    return frame, {name: arguments.data.get(name) for name in ("decimal", "date_format")}


def _rounded(table: pd.DataFrame, model: Any) -> pd.DataFrame:
    """To a millionth of each target's standard deviation, past which the digits mean nothing."""
    schema = model.schema
    scales = dict(zip(map(str.casefold, schema.targets), schema.scales, strict=False))
    digits: dict[str, int] = {}
    for name in (name for name in table if f"{name}_low" in table):
        if scale := scales.get(name.casefold(), min(filter(None, scales.values()), default=0)):
            digits |= dict.fromkeys((name, f"{name}_low", f"{name}_high"), 7 - int(np.log10(scale)))
    return table.round(digits)


def _give(arguments: Namespace, table: pd.DataFrame) -> None:
    if arguments.out is None:
        plain = table.astype(object).map(_plain if arguments.json else _text)
        return report(arguments, plain.to_dict("records"))
    texts = table.astype(object).map(_text)
    rows = [list(table.columns), *texts.to_numpy().tolist()]
    write_table(arguments.out, rows, marked=not all("".join(row).isascii() for row in rows))
    return print(f"Wrote {len(table):,} row(s) to {arguments.out}.")


def _plain(cell: Any) -> Any:
    return cell if isinstance(cell, int | float | str) else _text(cell) or None


def _text(cell: Any) -> str:
    if pd.isna(cell):
        return ""
    return repr(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)
