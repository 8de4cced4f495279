import shutil

import pytest
import torch
from helpers import MODES, command, refusal, stripes

import odeformer as of


def test_the_demo_learns_the_digits_as_a_true_ode_without_a_warning(tmp_path):
    result = command("demo", "--out", tmp_path)
    assert "warning" not in result.err
    assert "dopri5" in result.out
    assert (tmp_path / "solvers.png").read_bytes().startswith(b"\x89PNG")
    assert of.load(tmp_path).solver.gradient == "backsolve"
    own = command("test", tmp_path, "--json").json["accuracy"]
    assert own >= 0.97
    other = command("test", tmp_path, "--json", "--solver.method", "dopri5").json["accuracy"]
    assert abs(other - own) <= 0.01


def test_without_a_test_part_test_scores_validation_and_says_so(run):
    result = command("test", run, "--json", "--solver.method", "rk4", "--solver.steps=3")
    assert "no test part" in result.err
    assert set(result.json) == {
        "auroc",
        "loss",
        "accuracy",
        "f1",
        "nfe",
        "count",
        "baseline",
        "per_class",
        "confusion",
    }
    assert result.json["nfe"] == 12


def test_predict_expands_folders_and_agrees_with_the_loaded_model(run, tmp_path):
    (tmp_path / "more").mkdir()
    paths = [tmp_path / "[bold]new.JPG", tmp_path / "more" / "b.png"]
    stripes("down", 99, (40, 30)).convert("RGB").save(paths[0])
    stripes("across", 99).save(paths[1])
    rows = command("predict", run, paths[0], "--json", tmp_path / "more").json
    assert [(row["input"], row["label"]) for row in rows] == [
        (str(paths[0]), "down"),
        (str(paths[1]), "across"),
    ]
    model = of.load(run)
    with torch.no_grad():
        wanted = model(model.preprocess(paths)).softmax(1).amax(1).tolist()
    assert [row["probability"] for row in rows] == pytest.approx(wanted)
    assert "[bold]new.JPG" in command("predict", run, paths[0]).out


def test_gradcheck_has_a_row_for_each_mode(run):
    rows = command("gradcheck", run, "--json").json
    assert {row["gradient"] for row in rows} == set(MODES)
    by = {(row["method"], row["gradient"]): row for row in rows}
    assert (
        by["euler", "backsolve"]["relative_error"]
        > 0.01
        > 1e-5
        > max(row["relative_error"] for row in rows if row["gradient"] == "reversible")
    )
    assert by["rk4", "adjoint"]["peak_memory"] < by["rk4", "backprop"]["peak_memory"]
    assert all(row["seconds"] > 0 and row["nfe"] > 0 and row["cosine"] <= 1.0001 for row in rows)


def test_a_sweep_goes_on_past_a_failure_and_stores_its_pick(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    flags = [
        "--methods",
        "dopri5",
        "euler",
        "--steps",
        1,
        3,
        "--tolerances",
        1e-6,
        "--solver.max_nfe",
        9,
    ]
    rows = command("sweep", copy, *flags, "--max_nfe", 2, "--store", "--json").json
    assert "max_nfe=9" in rows[0]["error"]
    assert [(row["nfe"], row["picked"]) for row in rows[1:]] == [(1, True), (3, False)]
    assert rows[1]["latency_ms"] > 0
    assert rows[1]["loss"] == command("validate", copy, "--json").json["loss"]
    assert (copy / "sweep.png").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["sweep", "--methods", "rk4", "--max_nfe", 1, "--store"], "Raise --max_nfe"),
        (["sweep", "--store"], "needs a budget"),
        (["sweep", "--methods", "rk5"], "Choose one of"),
        (["test", "--solver.rtol", 0.1], "euler cannot use rtol"),
        (["test", "--model.dim", 8], "--solver.method"),
        (["test", "--data", "Digits"], "other classes"),
        (["predict", "nowhere.png"], "nowhere.png does not exist"),
        (["predict"], "Give the image files"),
        (["test", "--trainer.max_steps", 3], "does not take --trainer.max_steps"),
        (["test", "--plot", "a.jpg"], ".png or .svg"),
        (["predict", "a.png", "--data.header", "true"], "--table"),
        (["generate"], "odeformer predict"),
    ],
)
def test_a_mistake_is_named_and_changes_no_model(run, tmp_path, words, message):
    copy = shutil.copytree(run, tmp_path / "run")
    assert message in refusal(words[0], copy, *words[1:])
    assert (copy / "config.json").read_bytes() == (run / "config.json").read_bytes()
