"""A table as users save it gives the same readings, or a message that names the cause."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from measurements import patients, saved, tank, waves

import odeformer as of
from odeformer.errors import UsageError
from odeformer.tasks.series.readings import TEST, TRAIN, VAL

CLEAN = waves(400)


def read(path, **settings):
    return of.Series(str(path), **settings).readings


def with_dates(form):
    return CLEAN.assign(date=CLEAN["date"].dt.strftime(form))


def as_long(table):
    return table.melt("date")


SAVED = {
    "shuffled": lambda: CLEAN.sample(frac=1, random_state=0).to_csv(index=False),
    "semicolons and commas": lambda: CLEAN.to_csv(index=False, sep=";", decimal=","),
    "quoted commas": lambda: CLEAN.to_csv(index=False, decimal=","),
    "tabs": lambda: CLEAN.to_csv(index=False, sep="\t"),
    "windows": lambda: "\ufeff" + CLEAN.to_csv(index=False, lineterminator="\r\n"),
    "a title and empty rows": lambda: "Sensor log,2024\n\n" + CLEAN.to_csv(index=False) + ",,\n\n",
    "an index": lambda: CLEAN.to_csv(),
    "joined files": lambda: CLEAN[:9].to_csv(index=False) + CLEAN[9:].to_csv(index=False),
    "repeated rows": lambda: pd.concat([CLEAN, CLEAN[:5]]).to_csv(index=False),
    "spaces": lambda: CLEAN.to_csv(index=False).replace(",", ", "),
    "capitals": lambda: CLEAN.rename(columns={"date": "DATE"}).to_csv(index=False),
    "day first": lambda: with_dates("%d.%m.%Y %H:%M").to_csv(index=False),
    "month first": lambda: with_dates("%m/%d/%y %I:%M %p").to_csv(index=False),
    "named months": lambda: with_dates("%d %b %Y %H:%M").to_csv(index=False),
    "utc": lambda: with_dates("%Y-%m-%dT%H:%M:%SZ").to_csv(index=False),
    "digits only": lambda: with_dates("%Y%m%d%H").to_csv(index=False),
    "an id for each row": lambda: CLEAN.rename_axis("id").to_csv(),
    "long": lambda: as_long(CLEAN).to_csv(index=False),
}


@pytest.mark.parametrize("way", SAVED)
def test_however_it_is_saved_it_gives_the_same_readings(way, tmp_path):
    (tmp_path / "a.csv").write_text(SAVED[way](), "utf-8", newline="")
    readings = read(tmp_path / "a.csv")
    assert np.array_equal(readings.values, CLEAN[["a", "b"]])
    assert np.array_equal(readings.times, 1704067200 + 3600 * np.arange(400))


@pytest.mark.parametrize("suffix", ["parquet", "xlsx", "jsonl"])
def test_other_formats_give_the_same_readings(suffix, tmp_path):
    path = tmp_path / f"a.{suffix}"
    {
        "parquet": lambda: CLEAN.set_index("date").to_parquet(path),
        "xlsx": lambda: CLEAN.to_excel(path, index=False),
        "jsonl": lambda: CLEAN.to_json(path, orient="records", lines=True, date_format="iso"),
    }[suffix]()
    wanted, got = read(saved(CLEAN, tmp_path / "a.csv")), read(path)
    assert np.array_equal(got.values, wanted.values)
    assert np.array_equal(got.times, wanted.times)


def spoiled(row, column, value, table=CLEAN):
    table = table.astype({column: object})
    table.loc[row, column] = value
    return table


DAYS = pd.DataFrame({"date": [f"0{n}/03/2024" for n in range(1, 10)], "y": range(9)})
NOT_READ = [
    (spoiled(7, "a", "high"), {}, "a is 'high' in line 9 of .*, which is not a number"),
    (spoiled(7, "b", "inf"), {}, "b is 'inf' in line 9 of .*, which is infinite"),
    (spoiled(7, "date", "soon"), {}, "date is 'soon' in line 9"),
    (spoiled(7, "date", ""), {}, "date is blank in line 9"),
    (
        spoiled(7, "date", CLEAN["date"][3]),
        {},
        "a has two readings at one time: .* line 5 .* line 9",
    ),
    (DAYS, {}, "--data.date_format '%d/%m/%Y' or '%m/%d/%Y'"),
    (spoiled(1, "date", "03/25/2024", spoiled(0, "date", "25/03/2024", DAYS)), {}, "in line 3"),
    (pd.DataFrame({"t": range(30), "y": ["1,234", "2,345"] * 15}), {}, "--data.decimal"),
    (pd.DataFrame({"t": range(30), "y": ["987", "1.234"] * 15}), {}, "--data.decimal"),
    (spoiled(7, "b", "1e200"), {}, "in line 9 of .*, which is too large"),
    (spoiled(7, "date", "01/02/2025"), {}, "date is '01/02/2025' in line 9"),
    (with_dates("%y-%m-%d %H:%M"), {}, "--data.date_format .* or '%y-%m-%d %H:%M'"),
    (with_dates("day %j at %H"), {}, "neither numbers nor dates .*--data.date_format"),
    (patients().rename(columns={"id": "patient_id"}), {}, "If patient_id tells several series"),
    (spoiled(7, "variable", "PULSE", patients()), {}, "'PULSE' and 'pulse', as in line 9"),
    (
        spoiled(slice(72, 95), "sick", "tall", patients().assign(sick=lambda t: t["id"].str[1:])),
        {"label_column": "sick"},
        "the label 'tall' of 'p3' is not a plain number",
    ),
    (CLEAN.drop(columns="date"), {}, "--data.time_column"),
    (CLEAN, {"inputs": ["c"]}, "no variable 'c'.*--data.inputs"),
    (CLEAN, {"history": "30d"}, "--data.history 30d is longer than all the training data"),
    (CLEAN, {"horizon": "3 lunches"}, "--data.horizon must be"),
    (CLEAN, {"horizon": 20_000}, "--data.horizon 20000.* the most is 10,000"),
    (CLEAN, {"valid_from": "2030-01-01"}, "--data.valid_from 2030-01-01 is after"),
    (tank(), {"horizon": "3h"}, "The unit of t is not known"),
    (pd.DataFrame({"t": 0, "variable": range(1001), "value": 1}), {}, "the most is 1,000"),
    (pd.DataFrame({"t": 0, "who": range(501), "x": 1}), {"object_column": "who"}, "most is 500"),
]


@pytest.mark.parametrize(("table", "settings", "message"), NOT_READ)
def test_what_cannot_be_read_is_named_by_its_line_or_flag(table, settings, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        of.Series(saved(table, tmp_path / "a.csv"), **settings).describe()


@pytest.mark.parametrize(
    ("form", "months"),
    [("%Y%m", 1), ("%m.%Y", 1), ("%Y.%m", 1), ("%YM%m", 1), ("%b-%y", 1), ("Q%q %Y", 3)],
)
def test_months_and_quarters_are_read_however_they_are_spelled(form, months, tmp_path):
    periods = pd.period_range("1965-01", periods=80, freq="M" if months == 1 else "Q")
    table = pd.DataFrame({"date": periods.strftime(form), "y": range(80)})
    times = read(saved(table, tmp_path / "a.csv")).times
    assert times.tolist() == (12 * 1965 + 1 + months * np.arange(80)).tolist()


@pytest.mark.parametrize("times", ["hours", "Time (s)"])
def test_a_temperature_is_not_the_time_and_prices_are_no_row_numbers(times, tmp_path):
    table = pd.DataFrame({times: range(400), "T": CLEAN["a"], "index": CLEAN["b"]})
    schema = of.Series(saved(table, tmp_path / "a.csv")).describe()["schema"]
    assert (schema["time_column"], schema["targets"]) == (times, ["T", "index"])


def test_names_are_the_same_whatever_their_accents_but_symbols_keep_their_case(tmp_path):
    rows = [(["Zoë", "Zoe\u0308"][n % 2], n, "tT"[n % 3 > 0], n) for n in range(30)]
    path = saved(
        pd.DataFrame(rows, columns=["id", "time", "variable", "value"]), tmp_path / "a.csv"
    )
    readings = read(path, targets="T")
    assert readings.names == ["Zoë"]
    assert np.isnan(readings.values[:, 0]).tolist() == [n % 3 == 0 for n in range(30)]


def test_a_missing_label_makes_no_classes_of_numbers(tmp_path):
    table = patients().assign(sick=lambda table: table["id"].str[1:] + ".5")
    table.loc[table["id"] == "p3", "sick"] = "NA"
    with pytest.warns(UserWarning, match="without a label, such as 'p3'"):
        labels = of.Series(saved(table, tmp_path / "a.csv"), label_column="sick").labels
    assert (labels.kind, labels.values[0]) == ("numbers", 0.5)


def test_a_part_begins_by_the_tables_own_clocks(tmp_path):
    table = waves(300, "D", pd.Timestamp("2024-03-01", tz="Europe/Berlin"))
    readings = read(saved(table, tmp_path / "a.csv"), valid_from="2024-07-01")
    assert (readings.parts == TRAIN).sum() == 31 + 30 + 31 + 30
    readings = read(saved(waves(60, "MS"), tmp_path / "b.csv"), valid_from=2027.0)
    assert (readings.parts == TRAIN).sum() == 36


def test_a_worker_maps_the_readings_and_makes_the_same_batches(tmp_path):
    data = of.Series(saved(tank(5000), tmp_path / "a.csv"), inputs="pump", history=4, horizon=2)
    for examples in (data.train_dataloader().dataset, data.part("val")):
        pickled = pickle.dumps(examples)
        assert len(pickled) < data.readings.values.nbytes / 5
        batches = []
        for one in (examples, pickle.loads(pickled)):
            np.random.seed(0)
            batches.append(one.batch([0, 1]))
        torch.testing.assert_close(*batches, rtol=0, atol=0, equal_nan=True)


def test_a_flag_settles_which_comes_first_in_a_date(tmp_path):
    times = read(saved(DAYS, tmp_path / "a.csv"), date_format="%d/%m/%Y").times
    assert set(np.diff(times)) == {86400}


def test_an_hour_that_daylight_saving_repeats_is_two_times(tmp_path):
    table = waves(100, start=pd.Timestamp("2024-10-25", tz="Europe/Berlin"))
    assert set(np.diff(read(saved(table, tmp_path / "a.csv")).times)) == {3600}


def test_the_defaults_follow_the_season(tmp_path):
    monthly = of.Series(saved(waves(144, "ME", period=12), tmp_path / "a.csv")).describe()["schema"]
    assert (monthly["season"], monthly["horizon"], monthly["scaling"]) == (12, 12, "global")
    trend = pd.DataFrame(
        {"t": range(400), "y": np.arange(400) + 9 * np.sin(np.arange(400) * 0.3 * np.pi)}
    )
    assert of.Series(saved(trend, tmp_path / "a.csv")).describe()["schema"]["scaling"] == "window"


def test_the_scales_are_those_of_training_whatever_comes_later(tmp_path):
    parts = {"valid_from": "2024-01-11", "test_from": "2024-01-14"}
    later = CLEAN.assign(a=CLEAN["a"] + 50 * (CLEAN["date"] >= "2024-01-14"))
    one, other = (
        of.Series(saved(t, tmp_path / f"{n}.csv"), **parts) for n, t in enumerate((CLEAN, later))
    )
    assert one.describe() == other.describe()
    assert one.describe()["schema"]["means"] == pytest.approx(CLEAN[:240][["a", "b"]].mean())
    assert torch.equal(one.linear.weight, other.linear.weight)
    assert np.bincount(one.readings.parts).tolist() == [240, 72, 88]


def test_a_window_is_the_tables_own_rows_and_trains_on_no_held_out_one(tmp_path):
    data = of.Series(
        saved(CLEAN, tmp_path / "a.csv"), history=30, horizon=5, valid_from="2024-01-11"
    )
    values = torch.tensor(CLEAN[["a", "b"]].to_numpy())
    values = ((values - values[:240].mean(0)) / values[:240].std(0, correction=0)).float()
    history, *_, targets = data.part("val").batch([0])
    assert torch.allclose(history[0, 0].T, values[210:240], atol=1e-5)
    assert torch.allclose(targets[0, :, 0], values[240:245], atol=1e-5)
    *_, targets = data.part("train").batch([len(data.part("train")) - 1])
    assert torch.allclose(targets[0, :, 0], values[239:240], atol=1e-5)


def test_many_series_are_held_out_whole(tmp_path):
    readings = read(saved(patients(), tmp_path / "a.csv"))
    parts = pd.Series(readings.parts).groupby(readings.series)
    assert (parts.nunique() == 1).all()
    assert set(parts.first()) == {TRAIN, VAL}


def test_a_later_file_continues_a_series_or_is_another(tmp_path):
    saved(tank()[:200], tmp_path / "train.csv")
    saved(tank()[200:], tmp_path / "valid.csv")
    saved(tank().assign(level=tank()["level"] + 1), tmp_path / "test.csv")
    readings = read(tmp_path, inputs="pump")
    assert readings.series.tolist() == [0] * 300 + [1] * 300
    assert readings.parts.tolist() == [TRAIN] * 200 + [VAL] * 100 + [TEST] * 300


def test_a_copy_of_training_readings_is_not_scored(tmp_path):
    saved(tank(), tmp_path / "train.csv")
    saved(tank()[:100], tmp_path / "test.csv")
    with pytest.warns(UserWarning, match="Left out 100 held-out time"):
        assert not of.Series(str(tmp_path), inputs="pump").has_test
