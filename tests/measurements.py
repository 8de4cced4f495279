"""Small tables of measurements, and models of them."""

import numpy as np
import pandas as pd

import odeformer as of

QUICK = {"enable_progress_bar": False, "accelerator": "cpu"}


def waves(count=200, freq="h", start="2024-01-01", period=24, noise=0.05):
    """Two variables with one season."""
    rng, angle = np.random.default_rng(0), 2 * np.pi * np.arange(count) / period
    values = np.stack([5 + np.sin(angle), -2 * np.cos(angle)], 1) + noise * rng.normal(
        size=(count, 2)
    )
    dates = pd.date_range(start, periods=count, freq=freq)
    return pd.DataFrame({"date": dates, "a": values[:, 0].round(3), "b": values[:, 1].round(3)})


def tank(count=300):
    """A level that leaks, and the pump that fills it."""
    pump, level = np.random.default_rng(0).random(count).round(1).repeat(5)[:count], [0.0]
    for flow in pump[:-1]:
        level.append(0.8 * level[-1] + flow)
    return pd.DataFrame({"t": np.arange(count), "pump": pump, "level": level})


def patients(count=60, seed=0):
    """A long table at irregular times, in which `sick` ones have a higher pulse."""
    rng, rows = np.random.default_rng(seed), []
    for n in range(count):
        for hours in np.sort(rng.uniform(0, 10, 24)).round(3):
            name = "pulse" if rng.random() < 0.7 else "fever"
            value = {"pulse": 70 + 20 * (n % 2), "fever": 37}[name] + rng.normal()
            rows.append((f"p{n}", hours, name, round(value, 2), n % 2))
    table = pd.DataFrame(rows, columns=["id", "hours", "variable", "value", "sick"])
    return table.drop_duplicates(["id", "hours", "variable"], ignore_index=True)


def saved(table, path):
    table.to_csv(path, index=False)
    return str(path)


def fitted(table, folder, steps=1, model=None, **data):
    """The run, after so many updates."""
    task = "SeriesClassification" if "label_column" in data else "Forecasting"
    config = {
        "model": {"class_path": task, "dim": 8, "heads": 1, **(model or {})},
        "data": {"class_path": "Series", "path": saved(table, folder / "table.csv"), **data},
        "trainer": {"max_steps": steps, **QUICK},
    }
    return of.fit(config, folder / "run", overwrite=True)


def asking(table, count, columns):
    """With those columns blank in the last rows."""
    table = table.copy()
    table.loc[table.index[-count:], columns] = np.nan
    return table
