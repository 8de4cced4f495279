import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import command, refusal
from measurements import asking, fitted, patients, saved, tank, waves
from sklearn.metrics import roc_auc_score

import odeformer as of
from odeformer.cli.demos import orbits
from odeformer.tasks.series.charges import charged_bodies

FIT = ["fit", "--model", "Forecasting", "--data", "Series", "--model.dim", 8, "--model.heads", 1]
LAW = ["--model.rates", "{x: vx, y: vy, z: vz}", "--model.vectors", "[[x,y,z],[vx,vy,vz]]"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("series")
    saved(waves(), folder / "a.csv")
    saved(charged_bodies(20, 3, 5, 0, start=0), folder / "bodies.csv")
    short = ["--trainer.max_steps", 2, "--data.batch_size", 8]
    command(*FIT, "--data.path", folder / "a.csv", *short, "--out", folder / "hidden")
    bodies = ["--data.path", folder / "bodies.csv", "--data.object_column", "body", *LAW]
    command(*FIT, *bodies, "--data.inputs", "[charge]", *short, "--out", folder / "observed")
    return folder


def test_init_refuses_another_horizon_or_unit(folder, tmp_path):
    further = ["fit", "--init", folder / "hidden", "--trainer.max_steps", 1, "--data.path"]
    later = waves(start="2025-01-01")
    same = [*further, saved(later, tmp_path / "same.csv"), "--out", tmp_path / "run"]
    assert "built for a horizon of" in refusal(*same, "--data.horizon", "12h")
    larger = saved(later.assign(b=1000 * later["b"]), tmp_path / "larger.csv")
    assert "The usual b lies" in refusal(*further, larger, "--out", tmp_path / "run")
    command(*same)


def test_fit_sets_the_model_beside_simple_forecasts(folder, tmp_path):
    untrained = ["--model.lr", 1e-9, "--trainer.max_steps", 1, "--out", tmp_path]
    said = command(*FIT, "--data.path", folder / "a.csv", *untrained).err
    assert "a season of 24h" in said
    assert "the last value" in said
    assert "the last season" in said
    assert "no better than a linear model" in said
    scores = command("test", folder / "hidden", "--json").json
    assert {"mse", "mae", "coverage", "count"} <= scores.keys()
    assert scores["baselines"]["last_season"] < scores["baselines"]["last_value"]


@pytest.mark.parametrize(("run", "table"), [("hidden", "a.csv"), ("observed", "bodies.csv")])
def test_predict_writes_and_draws_what_forecast_gives(folder, run, table, tmp_path):
    files = ["--out", tmp_path / "o.csv", "--plot", tmp_path / "o.png"]
    horizon = "5h" if run == "hidden" else 0.2
    command("predict", folder / run, "--table", folder / table, "--horizon", horizon, *files)
    wanted = of.load(folder / run).forecast(pd.read_csv(folder / table), horizon)
    pd.testing.assert_frame_equal(
        pd.read_csv(tmp_path / "o.csv"), wanted, check_dtype=False, atol=1e-5
    )
    assert (tmp_path / "o.png").stat().st_size > 10_000


def test_a_question_cannot_change_an_input_that_was_constant_in_training(folder):
    table = pd.read_csv(folder / "bodies.csv").query("id == 0 and t <= 0.1")
    table.loc[table["t"] > 0, ["x", "y", "z", "vx", "vy", "vz"]] = None
    model = of.load(folder / "observed")
    assert len(model.forecast(table)) == 3
    with pytest.raises(ValueError, match="charge never changed within a series"):
        model.forecast(table.assign(charge=table["charge"].where(table["t"] == 0, 2)))


def test_a_question_without_its_input_is_named_by_its_line(tmp_path):
    run = fitted(tank(), tmp_path, inputs="pump")
    table = saved(asking(asking(tank(), 4, ["level"]), 1, ["pump"]), tmp_path / "q.csv")
    assert "line 301 of" in refusal("predict", run.path, "--table", table)


@pytest.mark.parametrize("run", ["hidden", "observed"])
def test_sweep_gradcheck_and_the_hub_work_as_for_any_task(folder, run, tmp_path):
    rows = command("sweep", folder / run, "--methods", "euler", "--steps", 8, 32, "--json").json
    assert rows[1]["distance"] == pytest.approx(rows[0]["distance"] / 4, rel=0.2)  # first order
    rows = command("gradcheck", folder / run, "--samples", 2, "--json").json
    assert max(row["relative_error"] for row in rows if row["gradient"] == "adjoint") < 0.02
    model = of.load(folder / run)
    model.save_pretrained(tmp_path)
    assert of.from_pretrained(tmp_path).description() == model.description()


@pytest.mark.parametrize("run", ["hidden", "observed"])
def test_an_exported_graph_gives_the_models_forecast(folder, run, tmp_path):
    command("export", folder / run, "--out", tmp_path / "a.onnx", "--solver.method", "euler")
    model = of.load(folder / run)
    model.solver = of.Solver()
    window = model.preprocess(pd.read_csv(folder / ("a.csv" if run == "hidden" else "bodies.csv")))
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    (got,) = session.run(
        None, {one.name: getattr(window, one.name).numpy() for one in session.get_inputs()}
    )
    assert got == pytest.approx(model(*window).detach().numpy(), abs=1e-4)


def test_a_model_without_a_season_or_inputs_exports(tmp_path):
    run = fitted(patients(), tmp_path, model={"depth": 1}, label_column="sick")
    assert (
        "gives the model's outputs" in command("export", run.path, "--out", tmp_path / "a.onnx").err
    )


def test_a_resumed_run_is_the_one_that_was_never_stopped(folder, tmp_path):
    flags = [
        *FIT,
        "--data.path",
        folder / "a.csv",
        "--model.schedule",
        "constant",
        "--model.warmup",
        0,
    ]
    command(*flags, "--trainer.max_steps", 2, "--out", tmp_path / "a")
    command("fit", "--out", tmp_path / "a", "--resume", "--trainer.max_steps", 4)
    command(*flags, "--trainer.max_steps", 4, "--out", tmp_path / "b")
    ours, theirs = (torch.load(tmp_path / run / "checkpoint.ckpt") for run in "ab")
    assert ours["extra_state"] == theirs["extra_state"]
    assert all(
        torch.equal(weight, theirs["state_dict"][name])
        for name, weight in ours["state_dict"].items()
    )


def test_only_what_the_run_did_not_train_on_is_scored(folder, tmp_path):
    run = shutil.copytree(folder / "hidden", tmp_path / "run")
    horizon = of.load(run).schema.bins_ahead

    def count(table):
        return command("test", run, "--data.path", saved(table, tmp_path / "a.csv"), "--json").json[
            "count"
        ]

    own = count(waves())
    assert count(waves(300)) == own + 100
    assert count(waves(start="2030-01-01")) == 200 - horizon - of.load(run).schema.bins_back + 1
    assert "no windows" in refusal(
        "test", run, "--data.path", saved(waves(100), tmp_path / "a.csv")
    )


def test_auto_finds_that_a_law_suits_an_oscillator(tmp_path):
    rng, times = np.random.default_rng(0), np.arange(8) / 2
    rows = [
        (n, t, *size * np.array([np.cos(t + phase), np.sin(t + phase)]))
        for n, (size, phase) in enumerate(6 * rng.random((40, 2)))
        for t in times
    ]
    run = fitted(pd.DataFrame(rows, columns=["id", "t", "x", "y"]), tmp_path, 125, batch_size=8)
    trials = pd.read_json(run.path / "race.json")["trials"].tolist()
    assert [trial["state"] for trial in trials] == ["hidden", "observed"]
    assert of.load(run.path).config.state == min(trials, key=lambda trial: trial["mse"])["state"]


def test_odd_names_of_columns_stay_as_they_are(tmp_path):
    table = waves().rename(columns={"a": "007", "b": "null", "date": "1e3"})
    model = of.load(fitted(table, tmp_path).path)
    assert list(model.forecast(table, 1))[:3] == ["1e3", "007", "null"]


def test_a_class_is_learned_for_each_series(tmp_path):
    run = fitted(patients(), tmp_path, 20, {"lr": 0.02}, label_column="sick")
    new = patients(10, seed=1)
    table = saved(new.drop(columns="sick"), tmp_path / "new.csv")
    command("predict", run.path, "--table", table, "--out", tmp_path / "o.csv")
    got = pd.read_csv(tmp_path / "o.csv")
    assert got["id"].tolist() == new["id"].unique().tolist()
    assert got["prediction"].tolist() == [0, 1] * 5
    scores = command(
        "test", run.path, "--data.path", saved(new, tmp_path / "new.csv"), "--json"
    ).json
    assert (scores["count"], scores["auroc"]) == (
        10,
        roc_auc_score([0, 1] * 5, got["probability_1"]),
    )


def test_a_number_is_learned_for_each_series(tmp_path):
    table = patients().assign(sick=lambda table: 100.5 + 10 * table["sick"])
    model = of.load(fitted(table, tmp_path, 30, {"lr": 0.02}, label_column="sick").path)
    assert np.allclose(model.predict(patients(4, seed=1))["prediction"], [100.5, 110.5] * 2, atol=2)


def test_a_task_and_its_data_must_agree_about_labels(folder, tmp_path):
    flags = [*FIT, "--data.path", saved(patients(), tmp_path / "a.csv"), "--out", tmp_path / "run"]
    assert "label_column" in refusal(*flags, "--data.label_column", "sick")
    assert "label_column" in refusal(*flags, "--model", "SeriesClassification")
    assert "nearly every time" in refusal(*flags, "--model.state", "observed")


@pytest.mark.parametrize(
    ("table", "model", "data"),
    [
        (tank(), {"state": "hidden"}, {"inputs": "pump"}),
        (tank(), {"state": "observed"}, {"inputs": "pump"}),
        (charged_bodies(2, 1, 24, 0, 0), {"state": "observed"}, {"object_column": "body"}),
        (charged_bodies(2, 2, 24, 0, 0), {"state": "hidden"}, {"object_column": "body"}),
        (patients(), {}, {"label_column": "sick"}),
    ],
)
def test_every_weight_gets_a_gradient_as_ddp_needs(table, model, data, tmp_path):
    run = fitted(table, tmp_path, model=model, **data)
    run.task.train().step(run.batch("train"))["loss"].backward()
    assert [name for name, one in run.task.named_parameters() if one.grad is None] == []


def test_the_demo_scores_new_systems_and_its_hint_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(
        orbits, "_ORBITS", orbits._ORBITS + " --trainer.max_steps 1 --model.lr 1e-9"
    )
    monkeypatch.setattr(orbits, "_SYSTEMS", 20)
    monkeypatch.setattr(orbits, "_NEW", {5: 2, 20: 1})
    monkeypatch.chdir(tmp_path)
    said = command("demo", "orbits", "--out", "run")
    bodies, _, median, coasting = map(float, said.out.splitlines()[-1].split())
    assert (bodies, median) == (20, pytest.approx(coasting, rel=0.1))  # it has learned no force
    assert (tmp_path / "run" / orbits.PICTURE).stat().st_size > 10_000
    command(*said.err.splitlines()[-1].split()[1:])
    assert len(pd.read_csv("paths.csv")) == 20 * 50
