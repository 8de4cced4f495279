"""`odeformer predict` for the models of series."""

from argparse import Namespace
from typing import Any

import numpy as np
import pandas as pd

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.files.frames import read_frame
from odeformer.files.numbers import Numbers
from odeformer.files.output import report
from odeformer.files.report import Report
from odeformer.files.rows import key
from odeformer.files.writing import write_table
from odeformer.tasks.common.inputs import read_given_or_stored, refuse_flags, table_options
from odeformer.tasks.series import questions
from odeformer.tasks.series.columns import USUAL_NAMES

_FOR_OTHERS = ("rounds", "confidence", "check", "samples", "data.input_column", "data.text_column")


def forecast(arguments: Namespace, model: Any) -> None:
    numbers, date_format = _read(arguments, model), arguments.data.get("date_format")
    forecasts = questions.forecast(model, numbers, arguments.horizon, date_format)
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
    numbers, date_format = _read(arguments, model), arguments.data.get("date_format")
    _give(arguments, model.labelled(*questions.outputs_for_series(model, numbers, date_format)))


def _read(arguments: Namespace, model: Any) -> Numbers:
    """Where the flags and the table leave a doubt, the run's own settings decide."""
    refuse_flags(arguments, model, *_FOR_OTHERS)
    if arguments.table is None or arguments.inputs or arguments.file:
        raise UsageError("Give the readings so far as --table FILE, with the columns of training.")
    if (decimal := arguments.data.get("decimal")) is not None:
        checks.one_of("--data.decimal", decimal, (".", ","))
    names = [key(name) for name in (*USUAL_NAMES, model.schema.time_column)]
    frame = read_given_or_stored(
        arguments,
        table_options(arguments),
        lambda options, _: read_frame(arguments.table, options, Report(), names),
    )
    return Numbers(frame, decimal, arguments.stored_data.get("decimal"))


def _rounded(table: pd.DataFrame, model: Any) -> pd.DataFrame:
    """To a millionth of the standard deviation, or of a smaller value: the rest means nothing."""
    schema, table = model.schema, table.copy()
    scales = dict(zip(map(key, schema.targets), schema.scales, strict=False))
    for name in [name for name in table if key(name) in (*scales, "value")]:
        ends = [name, f"{name}_low", f"{name}_high"]
        scale = scales.get(key(name), min(filter(None, scales.values()), default=0))
        if scale and set(ends) <= set(table):
            sizes = table[ends].abs().max(axis=1).clip(upper=scale)
            digits = 7 - np.log10(sizes.where(sizes > 0, scale)).astype(int)
            for count, rows in table[ends].groupby(digits):
                table.loc[rows.index, ends] = rows.round(count)
    return table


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
