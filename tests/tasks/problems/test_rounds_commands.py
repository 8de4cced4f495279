import csv
import itertools
import json

import pytest
import torch
from helpers import SOLUTION, TINY, command, gap, refusal

import odeformer as of
from odeformer.cli.demos import sudoku, sums

FIT = ["fit", "--model", "Reasoning", *TINY, "--trainer.enable_progress_bar", "false"]
WORDS = ["".join(word) for n in (2, 3, 4) for word in itertools.product("ab$", repeat=n)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """It has learned to put a text in capitals and add a full stop."""
    folder = tmp_path_factory.mktemp("rounds")
    rows = ["question,answer", *[f"{word},{word.upper()}." for word in WORDS]]
    (folder / "a.csv").write_text("\n".join(rows))
    flags = ["--data", "Puzzles", "--data.path", folder / "a.csv", "--model.lr", 0.02]
    flags += ["--model.test_rounds", 4, "--out", folder / "run"]
    command(*FIT, *flags, "--trainer.max_steps", 60)
    command("fit", "--out", folder / "run", "--resume", "--trainer.max_steps", 80)
    return folder / "run"


def test_halting_saves_rounds_and_1_turns_it_off(run):
    halting = command("test", run, "--json", "--rounds", 6).json
    full = command("test", run, "--json", "--rounds", 6, "--confidence", 1).json
    assert halting["accuracy"] == halting["cell_accuracy"] == full["accuracy"] == 1
    assert halting["nfe"] == 2 * halting["rounds"] < 8
    assert (full["rounds"], full["nfe"]) == (6, 12)


def test_predict_writes_draws_and_marks_what_it_is_unsure_of(run, tmp_path):
    rows = command("predict", run, "ab$a", "$$", "--json", "--plot", tmp_path / "a.png").json
    assert [(row["output"], row["unsure"]) for row in rows] == [("AB$A.", False), ("$$.", False)]
    assert (tmp_path / "a.png").stat().st_size
    assert of.load(run).predict(["ab$a", "bb"], rounds=3) == ["AB$A.", "BB."]
    doubting = ["predict", run, "ab", "--confidence", 1 - 1e-7, "--rounds", 2]
    assert command(*doubting, "--json").json[0] | {"confidence": 0} == {
        **{"input": "ab", "output": "AB.", "rounds": 2, "confidence": 0, "unsure": True},
        "verdict": "unsure",
    }
    assert "unsure" in command(*doubting).out.splitlines()[-1]
    with pytest.warns(UserWarning, match="unsure of 1 of 1"):
        of.load(run).predict(["ab"], confidence=1 - 1e-7)


def test_a_confident_answer_is_sure_only_up_to_the_size_that_validation_tested(run):
    rows = command("predict", run, "ab$a", "ab$aab$a", "--json", "--rounds", 64).json
    assert [(row["verdict"], row["unsure"]) for row in rows] == [("sure", False), ("likely", False)]
    (checked,) = of.load(run).answers(["ab$aab$a"], check=lambda given, output: "." in output)
    assert checked.verdict == "sure"


def test_a_model_without_a_verifier_gets_one_by_training_on(run, tmp_path):
    first, data = tmp_path / "first", ["--data", "Puzzles", "--data.path", run.parent / "a.csv"]
    short = ["--trainer.max_steps", 1, "--model.test_rounds", 1]
    command(*FIT, *data, *short, "--model.verify", "false", "--out", first)
    command(
        "fit", "--init", first, *data, *short, "--model.verify", "true", "--out", tmp_path / "b"
    )
    assert of.load(first).verifier is None
    assert of.load(tmp_path / "b").verifier is not None


def test_predict_takes_a_table_and_names_a_bad_line(run, tmp_path):
    (tmp_path / "new.csv").write_text("note;question\nx;ba\ny;\nz;aab\n")
    command("predict", run, "--table", tmp_path / "new.csv", "--out", tmp_path / "out.csv")
    rows = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    wanted = [("x", "BA.", "false"), ("y", "", ""), ("z", "AAB.", "false")]
    assert [(row["note"], row["prediction"], row["unsure"]) for row in rows] == wanted
    (tmp_path / "new.txt").write_text("ab\n\naxb\n")
    message = refusal("predict", run, "--file", tmp_path / "new.txt")
    assert "line 3" in message
    assert "'x'" in message


@pytest.mark.parametrize("flags", [["--rounds", 0], ["--confidence", 90]])
@pytest.mark.parametrize("verb", [["test"], ["sweep"], ["predict", "ab"]])
def test_a_wrong_count_or_confidence_is_refused(run, verb, flags):
    assert flags[0][2:] in refusal(verb[0], run, *verb[1:], *flags)


def test_sweep_goes_over_rounds_and_solvers_and_stores_its_pick(run, tmp_path):
    rows = command("sweep", run, "--json", "--confidence", 1).json
    assert [(row["rounds"], row["nfe"]) for row in rows] == [(1, 2), (4, 8), (16, 32)]
    assert (run / "sweep.png").exists()
    of.load(run).save_pretrained(tmp_path)
    flags = ["--data.path", run.parent / "a.csv", "--methods", "euler", "--steps", 2, 4]
    flags += ["--rounds", 2, 3, "--confidence", 1, "--max_nfe", 4, "--store", "--json"]
    assert [row["nfe"] for row in command("sweep", tmp_path, *flags).json] == [4, 6, 8, 12]
    assert of.load(tmp_path).config.test_rounds == 2


def test_an_exported_round_can_be_repeated(run, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    command("export", run, "--out", tmp_path / "a.onnx")
    model, session = of.load(run), onnxruntime.InferenceSession(tmp_path / "a.onnx")
    ids = model.preprocess(["ab", "b$aa"])
    state = torch.zeros(*ids.shape, 16).numpy()
    for _ in range(3):
        logits, state, confidence = session.run(None, {"ids": ids.numpy(), "state": state})
    wanted = model.think(ids, 3, 1)
    assert gap(torch.from_numpy(logits)[ids >= 0], wanted.logits[ids >= 0]) < 1e-4
    assert gap(torch.from_numpy(confidence), wanted.confidence) < 1e-4


def test_a_sudoku_is_answered_as_it_was_written(tmp_path, monkeypatch):
    monkeypatch.setattr("odeformer.tasks.problems.data.sudoku._GENERATED", {"val": 3, "test": 4})
    flags = ["--data", "Sudoku", "--data.count", 5, "--model.test_rounds", 2]
    command(*FIT, *flags, "--trainer.max_steps", 2, "--out", tmp_path / "run")
    assert json.loads((tmp_path / "run/data.json").read_text())["test"] == 4
    rows = " / ".join("." + SOLUTION[n + 1 : n + 9] for n in range(0, 81, 9))
    (row,) = command("predict", tmp_path / "run", rows, "--json", "--plot", tmp_path / "a.svg").json
    assert [len(part) for part in row["output"].split(" / ")] == [9] * 9
    assert row["unsure"]
    model, puzzle = of.load(tmp_path / "run"), "." + SOLUTION[1:]
    swapped = SOLUTION.translate(str.maketrans("12", "21"))  # which keeps all rules but the clues
    for output, confidence, verdict in [
        (SOLUTION, 0, "sure"),
        (swapped, 1, "unsure"),
        ("1" * 81, 1, "unsure"),
    ]:
        logits = torch.eye(9)[[int(digit) - 1 for digit in output]].view(1, 9, 9, 9)
        result = logits, torch.ones(1), torch.tensor([confidence])
        monkeypatch.setattr(model, "think", lambda *_, result=result, **__: result)
        assert model.answers([puzzle])[0].verdict == verdict
    (tmp_path / "mine.csv").write_text(f"puzzle,solution\n{rows},{SOLUTION}\n")
    mine = command("test", tmp_path / "run", "--data.path", tmp_path / "mine.csv", "--json")
    assert mine.json["count"] == 1


def test_a_model_of_small_mazes_runs_on_larger_ones(tmp_path):
    flags = ["--data", "Mazes", "--data.size", 5, "--model.test_rounds", 1, "--out", tmp_path]
    command(*FIT, *flags, "--trainer.max_steps", 2)
    assert command("validate", tmp_path, "--data.size", 7, "--json").json["count"] == 200
    command("export", tmp_path, "--out", tmp_path / "a.pt2")


def test_the_demo_prints_its_table_and_draws_its_picture(tmp_path, monkeypatch):
    monkeypatch.setattr("odeformer.tasks.problems.data.sudoku._GENERATED", {"val": 2, "test": 2})
    short = " --data.count 2 --trainer.max_steps 1 --model.test_rounds 2"
    monkeypatch.setattr(sudoku, "_SUDOKU", sudoku._SUDOKU + short)
    monkeypatch.setattr(sudoku, "_ROUNDS", (1, 4))
    table = command("demo", "sudoku", "--out", tmp_path).out
    assert [line.split()[:2] for line in table.splitlines()[-2:]] == [["1", "0"], ["4", "0"]]
    assert of.load(tmp_path).solver.gradient == "reversible"
    assert (tmp_path / "sudoku.png").exists()


def test_the_demo_of_sums_tries_longer_ones_than_it_trained_on(tmp_path, monkeypatch):
    short = " --trainer.max_steps 1 --model.test_rounds 2 --model.depth 1"
    monkeypatch.setattr(sums, "_SUMS", sums._SUMS + short)
    monkeypatch.setattr(sums, "_SUMS_TESTED", {100: 3})
    table = command("demo", "sums", "--out", tmp_path).out
    assert table.splitlines()[-1].split() == ["100", "3", "0", "0", "0"]
    for problem, target in list(csv.reader((tmp_path / "sums.csv").read_text().splitlines()))[1:]:
        assert sum(map(int, problem.split("+"))) == int(target) < 2 * 10**12
    assert (tmp_path / "sums.png").exists()
