"""What a forecast must hold to, however well the model has learned."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import shaken
from measurements import asking, fitted, patients, saved, tank, waves
from sklearn.linear_model import Ridge

import odeformer as of
from odeformer.diagnostics.memory import peak_bytes
from odeformer.errors import UsageError
from odeformer.tasks.series.calibration import Calibration, Misses
from odeformer.tasks.series.charges import RATES, VECTORS, charged_bodies

ENDS = ["a_low", "a", "a_high"]
BODIES = {"object_column": "body", "inputs": ["charge"], "horizon": 0.3}
STATE = [*VECTORS[0], *VECTORS[1]]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    parts = {"valid_from": "2024-01-21", "test_from": "2024-02-10", "horizon": 12}
    return fitted(waves(1500), tmp_path_factory.mktemp("waves"), 20, **parts)


@pytest.fixture(scope="module")
def model(run):
    return of.load(run.path)


@pytest.fixture(scope="module")
def driven(tmp_path_factory):
    run = fitted(
        tank(), tmp_path_factory.mktemp("tank"), 80, {"lr": 0.02}, inputs="pump", horizon=8
    )
    return of.load(run.path)


@pytest.fixture(scope="module")
def bodies(tmp_path_factory):
    law = {"rates": RATES, "vectors": VECTORS}
    table = charged_bodies(20, 3, 5, 0, start=0)
    return shaken(
        of.load(fitted(table, tmp_path_factory.mktemp("bodies"), 1, law, **BODIES).path), 0.03
    )


def test_it_continues_a_season_far_past_its_horizon(model):
    truth = waves(300, noise=0)
    got = model.forecast(waves(300)[:200], horizon="100h")
    assert got["date"].tolist() == truth["date"][200:].tolist()
    assert abs(got[["a", "b"]].to_numpy() - truth[["a", "b"]][200:].to_numpy()).max() < 0.15


def test_intervals_are_ordered_and_widen(model):
    got = model.forecast(waves(), horizon=60)
    assert (np.diff(got[ENDS], axis=1) > 0).all()
    widths = (got["a_high"] - got["a_low"]).to_numpy()
    assert (np.diff(widths) > -1e-9).all()
    assert widths[-1] > 1.5 * widths[0]


def test_every_window_is_scored_as_forecast_would_answer_it(run, model, tmp_path):
    table, stds = waves(1500)[:990], waves(1500)[:480][["a", "b"]].std(ddof=0)
    data = {"path": saved(table, tmp_path / "a.csv"), "batch_size": 7}
    scored = of.Run(run.path, {"data": data})
    scores, errors, inside, naive = scored.score("test"), [], [], []
    for end in range(960, 990 - 11):
        got, truth = (
            model.forecast(table[:end], 12),
            table[end : end + 12].reset_index()[["a", "b"]],
        )
        errors.append((got[["a", "b"]] - truth) / stds)
        naive.append((table.loc[end - 1, ["a", "b"]].astype(float) - truth) / stds)
        inside += [truth[name].between(got[f"{name}_low"], got[f"{name}_high"]) for name in "ab"]
    assert scores["mse"] == pytest.approx(np.square(errors).mean(), rel=1e-3)
    assert scores["mae"] == pytest.approx(np.abs(errors).mean(), rel=1e-3)
    assert scores["coverage"] == pytest.approx(np.mean(inside), abs=0.005)
    assert scored.task.details["baselines"]["last_value"] == pytest.approx(
        np.square(naive).mean(), rel=1e-3
    )


def test_the_intervals_cover_new_readings_at_their_rate(run):
    assert 0.74 < run.score("test")["coverage"] < 0.86


def test_calibration_follows_errors_that_grow():
    lead, target = torch.arange(1.0, 17).repeat(1000), torch.arange(16000) // 8000
    errors = lead * (1 + target) * torch.randn(16000)
    misses = Misses(target, lead, torch.ones(16000), errors, torch.zeros(16000, 3))
    widths = Calibration.fit(misses, 2, False).half_widths(
        torch.tensor([0, 1]), torch.tensor([4.0, 8])
    )
    assert widths.tolist() == pytest.approx([1.2816 * 4, 1.2816 * 16], rel=0.06)


def test_the_linear_forecast_is_ridge_regression(tmp_path, monkeypatch):
    monkeypatch.setattr("odeformer.tasks.series.linear._PENALTIES", (0.1,))
    data = of.Series(
        saved(waves(), tmp_path / "a.csv"), history=6, horizon=2, valid_from="2024-01-07"
    )
    z = waves()[:144][["a", "b"]].to_numpy()
    z = np.pad((z - z.mean(0)) / z.std(0), ((5, 0), (0, 0)), "edge").T
    rows = np.lib.stride_tricks.sliding_window_view(z, 7, 1).reshape(-1, 7)
    wanted = Ridge(0.1 * len(rows)).fit(rows[:, [5, *range(6)]], rows[:, 6])
    assert data.linear.weight[0, 1:, 0].numpy() == pytest.approx(wanted.coef_, abs=1e-4)


def test_an_answer_depends_on_no_other_question_or_series(model):
    table = asking(waves(230), 30, ["a", "b"])
    every = model.forecast(table)
    some = model.forecast(table.drop(range(203, 220)).iloc[::-1])
    assert np.allclose(some[ENDS][::-1], every.drop(range(3, 20))[ENDS], atol=1e-5)


def test_a_missing_reading_or_a_short_history_still_gives_numbers(model):
    table = waves()
    table.loc[[150, 199], "a"] = np.nan
    table.loc[100:, "b"] = np.nan
    for history in (table, waves(1)):
        assert model.forecast(history, 3)[[*ENDS, "b"]].notna().all(axis=None)


def test_a_constant_stays_and_a_large_offset_keeps_its_digits(model, tmp_path):
    table = waves().assign(a=1e12 + waves()["a"], b=7.5)
    got = of.load(fitted(table, tmp_path).path).forecast(table, 6)
    assert abs(got["a"] - 1e12 - waves(206, noise=0)["a"][200:].to_numpy()).max() < 0.15
    assert (got[["b_low", "b", "b_high"]] == 7.5).all(axis=None)


def test_a_trend_is_continued(tmp_path):
    table = pd.DataFrame({"t": np.arange(300) / 10, "y": 3.0 * np.arange(300)})
    got = of.load(fitted(table[:200], tmp_path).path).forecast(table[:280], horizon=2)
    assert got["t"].tolist() == table["t"][280:].tolist()
    assert np.allclose(got["y"], table["y"][280:], rtol=0.01)


def test_a_trend_and_a_season_go_on_for_many_horizons(tmp_path):
    months = np.arange(200)
    truth = 10 + 0.15 * months + 2 * np.sin(months * np.pi / 6)
    noise = np.random.default_rng(0).normal(0, 0.2, 200)
    table = pd.DataFrame({"t": months, "y": truth + noise})[:150]
    got = of.load(fitted(table, tmp_path, horizon=10).path).forecast(table, horizon=50)
    assert abs(got["y"].to_numpy() - truth[150:]).max() < 1  # it rises by 7.5


@pytest.mark.parametrize("freq", ["MS", "ME", "QS", "B"])
def test_added_questions_continue_the_calendar(freq, tmp_path):
    table = waves(80, freq, period=4)
    model = of.load(fitted(table[:74], tmp_path).path)
    texts = table[:74].assign(date=table["date"].dt.strftime("%Y/%m/%d"))
    horizon = "7d" if freq == "B" else 5
    assert model.forecast(table[:74], horizon)["date"].tolist() == table["date"][74:79].tolist()
    assert model.forecast(texts, horizon)["date"][0] == f"{table['date'][74]:%Y/%m/%d}"


def test_answers_are_in_the_tables_zone_across_daylight_saving(model):
    table = waves(60, start=pd.Timestamp("2024-10-25", tz="Europe/Berlin"))
    got = model.forecast(table[:48], 12)["date"]
    assert (got.tolist(), got.dt.tz) == (table["date"][48:].tolist(), table["date"].dt.tz)


def test_inputs_drive_a_forecast_and_later_ones_change_no_earlier(driven):
    table = asking(tank(400)[280:], 100, ["level"])
    got = driven.forecast(table)
    assert np.sqrt(np.mean((got["level"] - tank(400)["level"][300:].to_numpy()) ** 2)) < 0.4
    table.loc[350:, "pump"] += 1
    changed = driven.forecast(table)["level"]
    assert np.allclose(changed[:50], got["level"][:50], atol=1e-6)
    assert changed[55] > got["level"][55] + 0.5


def test_a_question_needs_its_inputs_and_a_time_within_the_limit(driven):
    table = asking(tank(), 5, ["level"])
    with pytest.raises(UsageError, match="row 299 of the frame lacks its input pump"):
        driven.forecast(asking(table, 1, ["pump"]))
    with pytest.raises(UsageError, match="without the input pump"):
        driven.forecast(tank(), horizon=3)
    with pytest.raises(UsageError, match="row 299 .* the most is 1,000 times"):
        driven.forecast(table.replace({"t": {299: 10**9}}))
    with pytest.raises(UsageError, match="asks nothing"):
        driven.forecast(tank())


def test_a_long_table_is_answered_in_the_order_of_its_rows(tmp_path):
    model = of.load(fitted(patients(), tmp_path, 30, {"lr": 0.02}).path)
    table = patients(4, seed=1).sample(frac=1, random_state=0)
    late = table["hours"] > 6
    got = model.forecast(table.assign(value=table["value"].mask(late)))
    assert got[["id", "hours", "variable"]].equals(
        table[late][["id", "hours", "variable"]].reset_index(drop=True)
    )
    assert abs(got["value"] - table["value"][late].to_numpy()).max() < 5
    assert (got["value_low"] < got["value_high"]).all()


def test_the_law_holds_however_the_bodies_are_turned_moved_or_counted(bodies):
    table = charged_bodies(2, 7, 1, 1, start=0)
    turn, shift = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0], [3, -2, 1]

    def moved(table):
        return table.assign(
            **dict(
                zip(
                    STATE,
                    np.hstack([table[VECTORS[0]] @ turn + shift, table[VECTORS[1]] @ turn]).T,
                    strict=True,
                )
            )
        )

    bodies.solver = bodies.solver.replace(atol=1e-6, min_step=None)
    got, turned = bodies.forecast(table, 0.3), bodies.forecast(moved(table), 0.3)
    assert len(got) == 2 * 7 * 3
    assert abs(got["vx"][:7] - table["vx"][:7]).max() > 1e-3
    assert np.allclose(turned[STATE], moved(got)[STATE], atol=1e-3)


def test_every_gradient_mode_serves_the_law(bodies):
    window = bodies.preprocess(charged_bodies(2, 3, 5, 1, start=0))
    solvers = [
        of.Solver("rk4", steps=12, gradient=mode) for mode in ("checkpoint", "adjoint", "backsolve")
    ]
    solvers.append(of.Solver("leapfrog", steps=12, gradient="reversible"))
    rows = of.check_gradients(bodies, lambda: bodies(*window).square().mean(), solvers)
    assert all(row["relative_error"] < 1e-3 for row in rows), rows


def test_without_a_learned_force_the_rates_make_bodies_coast(tmp_path):
    table = charged_bodies(20, 3, 5, 0, start=0)
    data = of.Series(saved(table, tmp_path / "a.csv"), **BODIES)
    model = of.Forecasting(**data.describe(), rates=RATES).model
    got, start = model.forecast(table[:3], 2).tail(3), table[:3]
    assert np.allclose(
        got[VECTORS[0]], start[VECTORS[0]].to_numpy() + 2 * start[VECTORS[1]].to_numpy(), atol=1e-4
    )


@pytest.mark.parametrize("solver", [{}, {"method": "rk4"}])
def test_a_forecast_that_diverges_is_no_number(solver, tmp_path):
    table = pd.DataFrame(
        {"id": np.arange(200) // 10, "t": np.arange(200) % 10, "y": np.arange(200) % 7}
    )
    data = of.Series(saved(table, tmp_path / "a.csv"))
    model = of.Forecasting(**data.describe(), state="observed", solver=solver).model
    model.encoder.blocks[0].layer.forward = lambda x, t, **_: x.clamp(min=0) ** 2
    with pytest.warns(UserWarning, match="diverged for 1 series, such as 'up'"):
        got = model.forecast(pd.DataFrame({"id": ["up", "still"], "t": 0, "y": [9, 0]}), 30)
    assert got.query("t == 30").set_index("id")["y"].to_dict() == pytest.approx(
        {"still": 0, "up": np.nan}, nan_ok=True, abs=1e-5
    )


@pytest.mark.parametrize("state", ["hidden", "observed"])
def test_under_adjoint_memory_is_flat_in_the_steps_of_a_horizon(state, tmp_path):
    data = of.Series(saved(waves(), tmp_path / "a.csv"), horizon=2, history=4)
    batch = data.part("val").batch(list(range(16)))

    def peak(gradient, depth):
        solver = {
            "method": "euler",
            "steps": depth,
            "gradient": gradient,
            "checkpoints": 3 if gradient == "adjoint" else None,
        }
        task = of.Forecasting(**data.describe(), state=state, dim=32, depth=1, solver=solver)
        return peak_bytes(lambda: task.step(batch)["loss"].backward(), torch.device("cpu"))

    assert peak("adjoint", 80) < 1.1 * peak("adjoint", 8) < peak("backprop", 80) / 3
