"""The law of charged bodies, learned from five and drawn for twenty."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from odeformer.cli.demos.training import trained
from odeformer.diagnostics.plots import save_figure
from odeformer.files.output import report
from odeformer.files.safe import outputs, write_text
from odeformer.tasks.series.charges import VECTORS, charged_bodies

_ORBITS = """
--model Forecasting --model.rates.x vx --model.rates.y vy --model.rates.z vz
--model.vectors [[x,y,z],[vx,vy,vz]] --data Series --data.object_column body --data.inputs charge
--data.horizon 1 --trainer.max_steps 500 --trainer.devices 1
"""
_SYSTEMS, _READINGS = 300, 21
_NEW = {5: 200, 20: 10}  # by their bodies, the systems that are scored
PICTURE = "orbits.png"


def show(arguments: Namespace, out: Path) -> None:
    print(f"Learning the law of motion from {_SYSTEMS} simulated systems of five charged bodies.")
    table, twenty = out / "bodies.csv", out / "twenty.csv"
    new = {bodies: charged_bodies(count, bodies, _READINGS, 1) for bodies, count in _NEW.items()}
    truth = new[20].query("id == 0")
    with outputs([table, twenty], "demo", arguments.overwrite):
        write_text(table, charged_bodies(_SYSTEMS, 5, _READINGS, 0).round(6).to_csv(index=False))
        write_text(twenty, truth.query("t == 0").round(6).to_csv(index=False))
    model = trained(arguments, _ORBITS, out, f"--data.path={table}").task.model

    print("\nThe squared error of position after a time of 1, on new systems:")
    report(arguments, [{"bodies": bodies} | _errors(model, one) for bodies, one in new.items()])
    save_figure(_figure(model, truth), out / PICTURE)
    print(f"\nThe picture is {out / PICTURE}. Next, try a longer forecast:")
    print(f"odeformer predict {out} --table {twenty} --horizon 5 --out paths.csv --plot paths.png")


def _errors(model: Any, table: pd.DataFrame) -> dict[str, float]:
    start, end = table.query("t == 0"), table.query("t == 1")
    wanted = end[VECTORS[0]].to_numpy()
    forecast = model.forecast(start, horizon=1).query("t == 1")[VECTORS[0]].to_numpy()
    coasting = start[VECTORS[0]].to_numpy() + start[VECTORS[1]].to_numpy()
    errors, simple = (
        np.square(guess - wanted).reshape(start["id"].nunique(), -1).mean(1)
        for guess in (forecast, coasting)
    )
    return {
        "mean": errors.mean(),
        "median": np.median(errors),
        "median if they coasted": np.median(simple),
    }


def _figure(model: Any, truth: pd.DataFrame) -> Figure:
    """The paths, and when the solver evaluated the law."""
    start, end, evaluations = truth.query("t == 0"), truth["t"].max(), []
    later = pd.DataFrame({"t": np.linspace(0, end, 401)[1:]})
    questions = later.merge(start[["id", "body", "charge"]], how="cross")
    law = model.encoder.blocks[0].layer
    with law.register_forward_hook(
        lambda _law, inputs, _slope: evaluations.append(float(inputs[1]))
    ):
        paths = model.forecast(pd.concat([start, questions]))

    figure = Figure(figsize=(12, 5.4), layout="constrained")
    panels = figure.subplot_mosaic("AB;AC")
    for (_, true), (_, learned) in zip(truth.groupby("body"), paths.groupby("body"), strict=True):
        colour = "C3" if true["charge"].iloc[0] > 0 else "C0"
        panels["A"].plot(learned["x"], learned["y"], color=colour, linewidth=1.8)
        panels["A"].plot(true["x"][::4], true["y"][::4], ".", color="k", markersize=3)
    title = "Twenty bodies under the law of five\nDots are the truth; colour is charge."
    panels["A"].set(xlabel="x", ylabel="y", title=title)

    places = paths[VECTORS[0]].to_numpy().reshape(len(later), -1, 3)
    one, other = np.triu_indices(places.shape[1], 1)
    panels["B"].semilogy(
        later["t"], np.linalg.norm(places[:, one] - places[:, other], axis=-1).min(1)
    )
    panels["B"].set(
        xlim=(0, end),
        ylabel="distance of the closest pair",
        title="Close encounters take short steps",
    )
    panels["C"].hist(
        np.array(evaluations) * model.schema.horizon / model.encoder.depth, bins=50, range=(0, end)
    )
    panels["C"].set(xlim=(0, end), xlabel="time", ylabel="evaluations of the law")
    return figure
