"""The tables of the study: the flags that describe each, and how its own field scores a model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from odeformer.tasks.series.charges import RATES, VECTORS, charged_bodies

Settings = dict[str, Any]


@dataclass(frozen=True)
class Case:
    """`data` gives the settings of `Series`, from the data's folder and a scratch one."""

    data: Callable[[Path, Path], Settings]
    task: str = "Forecasting"
    model: Settings = field(default_factory=dict)
    score: Callable[[Any, Path], dict[str, float]] = lambda _model, _folder: {}
    control: str | None = None
    control_model: Settings = field(default_factory=dict)


def _copy(table: pd.DataFrame, scratch: Path) -> str:
    table.to_csv(scratch / "table.csv", index=False)
    return str(scratch / "table.csv")


def _ett(folder: Path, scratch: Path) -> Settings:
    path = _copy(pd.read_csv(folder / "ett/ETTh1.csv", nrows=14_400), scratch)
    return {"path": path, "horizon": "96h", "valid_from": "2017-06-26", "test_from": "2017-10-24"}


def _charges(_folder: Path, scratch: Path) -> Settings:
    path = _copy(charged_bodies(1000, 5, 31, seed=0), scratch)
    return {"path": path, "object_column": "body", "inputs": ["charge"], "horizon": 1}


def _furnace(folder: Path, scratch: Path) -> Settings:
    table = pd.read_csv(folder / "darts/gasrate_co2.csv").rename_axis("step").reset_index()
    return {"path": _copy(table, scratch), "inputs": ["GasRate(ft3/min)"], "test_from": 236}


def as_t_patchgnn(model: Any, folder: Path) -> dict[str, float]:
    """MSE × 1,000 of the second day. Each variable is scaled by its range, and weighs the same."""
    train, valid, test = (
        pd.read_parquet(folder / f"icu/{part}.parquet").astype({"variable": str})
        for part in ("train", "valid", "test")
    )
    known = pd.concat([train, valid]).groupby("variable")["value"]
    ranges = (known.max() - known.min()).astype(float).clip(lower=1e-8)
    test = test[test["id"].isin(test["id"][test["hours"] < 24])]
    later = test[test["hours"] >= 24]
    forecast = model.forecast(test.assign(value=test["value"].where(test["hours"] < 24)))
    errors = (forecast["value"].to_numpy() - later["value"]) / later["variable"].map(ranges)
    return {"score": 1000 * (errors**2).groupby(later["variable"]).mean(skipna=False).mean()}


def running_free(model: Any, folder: Path) -> dict[str, float]:
    """The root mean square error in volts, from 48 readings of the level and all of the pump."""
    test = pd.read_csv(folder / "tanks/test.csv")
    forecast = model.forecast(test.assign(level=test["level"][:48]))
    errors = forecast["level"].to_numpy() - test["level"].to_numpy()[48:]
    return {"score": float(np.sqrt(np.mean(errors**2)))}


def on_new_systems(model: Any, _folder: Path) -> dict[str, float]:
    """The mean squared error of position after a time of 1: its mean and median over systems."""
    found = {}
    for bodies, systems in (5, 2000), (20, 200):
        table = charged_bodies(systems, bodies, 11, seed=100)
        start, end = table.query("t == 0"), table.query("t == 1")
        forecast = model.forecast(pd.concat([start, end[["id", "t", "body", "charge"]]]))
        gaps = forecast[VECTORS[0]].to_numpy() - end[VECTORS[0]].to_numpy()
        errors = np.square(gaps).reshape(systems, -1).mean(1)
        found |= {f"mean_{bodies}": errors.mean(), f"median_{bodies}": np.median(errors)}
    return found


_HIDDEN = {"state": "hidden"}
CASES = {
    "icu": Case(
        lambda folder, _: {"path": str(folder / "icu"), "history": 24, "horizon": 24},
        score=as_t_patchgnn,
        control="Layers",
        control_model=_HIDDEN,
    ),
    "died": Case(
        lambda folder, _: {"path": str(folder / "icu"), "label_column": "died"},
        task="SeriesClassification",
        control="LayersClassifier",
    ),
    "ett": Case(_ett, control="Layers", control_model=_HIDDEN),
    "tanks": Case(
        lambda folder, _: {"path": str(folder / "tanks"), "inputs": ["pump"]},
        score=running_free,
        control="GRU",
        control_model=_HIDDEN,
    ),
    "charges": Case(
        _charges,
        model={"rates": RATES, "vectors": VECTORS},
        score=on_new_systems,
        control="Layers",
        control_model={"state": "observed", "dim": 64},
    ),
    "milk": Case(
        lambda folder, _: {"path": str(folder / "darts/monthly-milk.csv"), "test_from": "1974-01"}
    ),
    "gasoline": Case(
        lambda folder, _: {"path": str(folder / "darts/us_gasoline.csv"), "test_from": "2015-01-01"}
    ),
    "furnace": Case(_furnace),
}
