"""A new table is answered at the right times, or refused, however it differs from training's."""

import numpy as np
import pandas as pd
import pytest
from helpers import command, refusal
from measurements import fitted, saved, waves

import odeformer as of
from odeformer.errors import UsageError
from odeformer.tasks.series import questions
from odeformer.tasks.series.drawing import forecast_figure

HIDDEN = {"state": "hidden"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return fitted(waves().assign(c=7.5), tmp_path_factory.mktemp("hours"), 1, HIDDEN).path


@pytest.fixture(scope="module")
def model(run):
    return of.load(run)


@pytest.fixture(scope="module")
def monthly(tmp_path_factory):
    table, folder = waves(120, "MS", period=12), tmp_path_factory.mktemp("months")
    table[["a", "b"]] = (1000 * table[["a", "b"]]).round().astype(int)
    return fitted(table, folder, 1, HIDDEN, scaling="window", decimal=",").path


def at(dates):
    return waves(len(dates)).assign(date=dates, c=7.5)


HALF_HOURS = pd.date_range("2024-01-01", "2024-01-27", freq="30min")
CALENDARS = {
    "business days": pd.bdate_range("2024-01-01", periods=60).delete(37),
    "sunday to thursday": pd.bdate_range("2024", periods=60, freq="C", weekmask="1111001"),
    "trading hours": HALF_HOURS[HALF_HOURS.indexer_between_time("9:30", "16:00")][:-14],
    "a zone's days": pd.date_range(end="2024-11-05", periods=40, tz="Europe/Berlin").delete(15),
    "last business days": pd.date_range("2020", periods=40, freq="BME"),
    "quarters of a second": pd.date_range("2024", periods=40, freq="250ms"),
    "weeks": pd.date_range("2024", periods=40, freq="W"),
}


@pytest.mark.parametrize("name", CALENDARS)
def test_a_bare_horizon_counts_the_readings_of_the_series_own_calendar(model, name):
    dates = CALENDARS[name]
    assert model.forecast(at(dates[:-16]), 16)["date"].tolist() == dates[-16:].tolist()


def test_irregular_days_go_on_in_whole_days(model):
    dates = pd.Timestamp("2024") + pd.to_timedelta(np.cumsum([1, 2, 3, 3, 2]), "D")
    texts = model.forecast(at(dates.strftime("%Y-%m-%d")), 3)
    asked = pd.concat([at(dates.strftime("%Y-%m-%d")), texts[["date"]]])
    assert np.allclose(model.forecast(asked)["a"], texts["a"])


def test_months_may_be_dated_by_another_day_or_spelling(monthly):
    model, table = of.load(monthly), waves(64, "ME", period=12)
    wanted, got = (model.forecast(t, 4) for t in (waves(60, "MS", period=12), table[:60]))
    assert got["date"].tolist() == table["date"][60:].tolist()
    assert np.allclose(got["a"], wanted["a"])
    digits = table[:60].assign(date=table["date"].dt.strftime("%Y%m").astype(int))
    assert model.forecast(digits, "30d")["date"].tolist() == [202901]
    with pytest.raises(UsageError, match="ends before the next reading"):
        model.forecast(digits, "7d")


def test_a_horizon_adds_what_a_long_table_does_not_ask_yet(model):
    table = at(waves()["date"]).melt("date")
    table.loc[len(table)] = waves(201)["date"][200], "b", np.nan
    assert model.forecast(table, 2)["variable"].tolist() == list("bacabc")


def test_a_model_of_one_series_answers_several_and_an_unnamed_index(model):
    one = at(waves()["date"])
    other = one.assign(a=one["a"] + 1, date=one["date"] + pd.Timedelta("10min"))
    got = model.forecast(pd.concat([one.assign(id="x"), other.assign(id="y")]), 2)
    alone = [model.forecast(t.set_index("date").rename_axis(None), 2) for t in (one, other)]
    assert got["id"].tolist() == list("xxyy")
    assert np.allclose(got["a"], pd.concat(alone)["a"])


def test_readings_that_the_model_would_clip_are_not_answered_in_silence(model):
    table = at(waves()["date"])
    with pytest.raises(UsageError, match="readings of a lie .* standard deviations"):
        model.forecast(table.assign(a=1000 * table["a"]), 1)
    with pytest.warns(UserWarning, match="readings of a in 'y' lie"):
        model.forecast(pd.concat([table.assign(id="x"), table.assign(id="y", a=99)]), 1)
    table.loc[199, "a"] = 999  # a slip
    assert model.forecast(table, 1)["a"][0] < 10


def test_a_constant_of_training_may_be_another(model):
    assert model.forecast(at(waves()["date"]).assign(c=9.25), 2)["c"].tolist() == [9.25, 9.25]


def test_a_target_without_readings_has_an_interval_as_wide_as_its_range(model):
    got, truth = model.forecast(at(waves()["date"]).assign(b=np.nan), 24), waves(224)["b"][200:]
    assert np.mean((got["b_low"] < truth.to_numpy()) & (truth.to_numpy() < got["b_high"])) > 0.6
    assert (got["a_high"] - got["a_low"]).max() < 0.5


def test_a_single_reading_gives_no_certainty(monthly):
    model, table = of.load(monthly), waves(60, "MS", period=12)
    one, many = (model.forecast(t, 1).eval("a_high - a_low")[0] for t in (table[-1:], table))
    assert one > many / 2


def test_predict_keeps_the_runs_decimal_mark_and_the_digits_of_small_values(monthly, tmp_path):
    def answer(cells):
        table = saved(waves(30, "MS").assign(a=cells, b=cells), tmp_path / "a.csv")
        return command("predict", monthly, "--table", table, "--horizon", 1, "--json").json[0]["a"]

    assert answer("1.234") == pytest.approx(1234)
    exact = of.load(monthly).forecast(waves(30, "MS").assign(a=1.23e-6, b=1.23e-6), 1)["a"][0]
    assert answer("0.00000123") == pytest.approx(exact, rel=1e-5)


def test_a_flag_that_the_model_cannot_follow_is_refused_and_a_new_name_is_taken(run, tmp_path):
    assert "Leave --data.targets out" in refusal("test", run, "--data.targets", "a")
    assert "Leave --data.scaling out" in refusal("test", run, "--data.scaling", "window")
    table = saved(at(waves()["date"]).rename(columns={"date": "when"}), tmp_path / "a.csv")
    assert "lacks the column(s) 'date'" in refusal("predict", run, "--table", table)
    renamed = command("test", run, "--data.path", table, "--data.time_column", "when", "--json")
    assert renamed.json == command("test", run, "--json").json


def test_a_plot_shows_the_tables_own_clock(model):
    table = at(pd.date_range("2024-01-01", periods=30, freq="h", tz="Asia/Tokyo"))
    forecasts = questions.forecast(model, questions.numbers_of(table, model.schema), 2)
    forecast = forecast_figure(model, forecasts).axes[0].lines[1]
    assert forecast.get_xdata()[0] == np.datetime64("2024-01-02T06:00")
