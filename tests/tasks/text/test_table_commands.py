"""From a table to a column of predictions, with scikit-learn as the judge of the figures."""

import csv
import io
import json
import random

import numpy as np
import pytest
import safetensors
import torch
from helpers import TINY, WORDS, command, refusal
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer

import odeformer as of
from odeformer.cli.main import main


def texts(count, seed):
    rng = random.Random(seed)
    return [" ".join([*rng.sample(list(WORDS), 3), f"{seed}-{n}"]) for n in range(count)]


def write(path, rows, header=("text", "label")):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def fit(folder, label, *flags, steps=30, header=("text", "label")):
    for name, (count, seed) in {"own": (200, 0), "new": (70, 1)}.items():
        write(folder / f"{name}.csv", [(text, label(text)) for text in texts(count, seed)], header)
    named = ["--model", "TextClassification", *TINY, "--data", "LabelledText", "--model.lr", 0.01]
    named += ["--data.path", folder / "own.csv", "--trainer.max_steps", steps]
    return command("fit", *named, *flags, "--out", folder / "run")


def predicted(folder, table="new.csv"):
    command("predict", folder / "run", "--table", folder / table, "--out", folder / "out.csv")
    with (folder / "out.csv").open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def scored(folder):
    return command("test", folder / "run", "--data.path", folder / "new.csv", "--json").json


def animal(text):
    return "dog" if "dog" in text else "$cat$" if "cat" in text or text[-1] == "3" else "none"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classes")
    return folder, fit(folder, animal, "--model.metric", "f1", header=("Satz", "Urteil"))


def test_the_figures_are_scikit_learns_on_the_written_predictions(trained):
    folder, _ = trained
    rows, figures = predicted(folder), scored(folder)
    names = of.load(folder / "run").classes
    both = [row["Urteil"] for row in rows], [row["prediction"] for row in rows]
    assert 0.5 < figures["accuracy"] < 1
    assert figures["count"] == 70
    assert figures["f1"] == pytest.approx(metrics.f1_score(*both, average="macro"))
    assert figures["confusion"] == metrics.confusion_matrix(*both, labels=names).tolist()
    each = metrics.precision_recall_fscore_support(*both, labels=names, zero_division=0)
    got = [list(figures["per_class"][name].values()) for name in names]
    assert np.allclose(got, np.transpose(each))
    chances = [[float(row[f"probability_{name}"]) for name in names] for row in rows]
    right = [row[names.index(name)] for row, name in zip(chances, both[0], strict=True)]
    assert figures["loss"] == pytest.approx(-np.log(right).mean(), rel=1e-4)
    always = [max(names, key=both[0].count)] * 70
    assert figures["baseline"]["f1"] == pytest.approx(
        metrics.f1_score(both[0], always, average="macro")
    )
    assert (folder / "run/confusion.png").stat().st_size


def test_fit_says_what_it_read_and_keeps_the_best_by_the_metric_given(trained):
    folder, result = trained
    read = json.loads((folder / "run/data.json").read_text())
    dogs = sum("dog" in text for text in texts(200, 0))
    assert f"Read {read['train']} examples to train on, {200 - read['train']} to" in result.err
    assert (read["classes"]["dog"], f"'dog' {dogs}" in result.err) == (dogs, True)
    assert "commonest class gives accuracy" in result.err
    assert "no better" not in result.err
    with (folder / "run/metrics.csv").open() as file:
        best = max(float(row["val/f1"]) for row in csv.DictReader(file) if row["val/f1"])
    with safetensors.safe_open(folder / "run/model.safetensors", "pt") as file:
        assert json.loads(file.metadata()["validation"])["f1"] == pytest.approx(best, rel=1e-4)


def test_a_model_that_always_gives_one_answer_gets_a_warning(tmp_path):
    result = fit(tmp_path, lambda text: "rare" if text.endswith(("27", "58")) else "usual", steps=8)
    assert "no better than always guessing the commonest class" in result.err


def test_every_row_comes_back_and_no_cell_is_a_formula(trained):
    folder, _ = trained
    rows = [("=1+1", "-3.5", "red dog"), ("@x", "+ so", ""), ("Größe", "a\nb", "-big, cat")]
    write(folder / "more.csv", rows, ("=note", "prediction", "Satz"))
    got = predicted(folder, "more.csv")
    assert list(got[0])[:4] == ["'=note", "earlier_prediction", "Satz", "prediction"]
    assert [list(row.values())[:3] for row in got] == [
        ["'=1+1", "-3.5", "red dog"],
        ["@x", "+ so", ""],
        ["Größe", "a\nb", "-big, cat"],
    ]
    assert [bool(row["prediction"]) for row in got] == [True, False, True]


def test_predict_reads_what_it_wrote(trained):
    folder, _ = trained
    command("predict", folder / "run", "red dog", "=big, cat", "--out", folder / "first.csv")
    rows = predicted(folder, "first.csv")
    assert [row["input"] for row in rows] == ["red dog", "'=big, cat"]
    assert all(row["probability_dog"] == row["earlier_probability_dog"] for row in rows)


def test_control_characters_reach_no_terminal_and_json_keeps_them(trained):
    text = "dog \x1b[2J\x9b\u202e"
    answered = command("predict", trained[0] / "run", text, "--json")
    assert answered.json[0]["input"] == text
    said = answered.out + refusal("predict", trained[0] / "run", "--file", text)
    said += refusal("predict", trained[0] / "run", "--table", text, "--out", trained[0] / "a.csv")
    assert not set(said) & set("\x1b\x9b\u202e")


def test_a_file_given_as_a_text_or_as_its_own_output_is_refused(trained):
    run, table = trained[0] / "run", trained[0] / "new.csv"
    assert f"--table {table} --out" in refusal("predict", run, table)
    assert "overwrite" in refusal("predict", run, "--table", table, "--out", table)
    assert "--out" in refusal("predict", run, "--table", table)


def test_one_long_text_widens_no_other_row(trained):
    assert len(command("predict", trained[0] / "run", "dog " * 2000, *["cat"] * 50).out) < 12_000


def test_standard_input_and_output_have_the_encoding_given(trained, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("groß\rcat\nx".encode("cp1252"))))
    monkeypatch.setattr("sys.stdout", out := io.TextIOWrapper(io.BytesIO(), "utf-8"))
    assert main(["predict", str(trained[0] / "run"), "--encoding", "cp1252"]) == 0
    out.flush()
    assert "groß cat".encode("cp1252") in out.buffer.getvalue()


def test_embed_writes_what_the_head_reads(trained, run, photos, tmp_path):
    given = {trained[0] / "run": ["red dog", "a far longer text"], run: [photos / "down/0.png"]}
    for folder, inputs in given.items():
        command("embed", folder, *inputs, "--out", tmp_path / "a.npy")
        model = of.load(folder)
        logits = model.head(torch.from_numpy(np.load(tmp_path / "a.npy")))
        for row, one in zip(logits, inputs, strict=True):
            batch = model.preprocess([one])
            wanted = model(*batch) if isinstance(batch, tuple) else model(batch)
            assert torch.allclose(row, wanted[0], atol=1e-5)


def test_numbers_are_learned_and_given_in_their_own_unit(tmp_path):
    def price(text):
        return 5000.5 + 300 * ("dog" in text) - 100 * ("old" in text)

    fit(tmp_path, price, "--data.labels", "numbers", steps=72)
    rows, figures = predicted(tmp_path), scored(tmp_path)
    wanted, got = np.array([[row["label"], row["prediction"]] for row in rows], float).T
    assert figures["rmse"] == pytest.approx(metrics.root_mean_squared_error(wanted, got), rel=1e-3)
    assert figures["pearson"] == pytest.approx(np.corrcoef(wanted, got)[0, 1], rel=1e-4)
    assert figures["baseline"]["rmse"] == pytest.approx(wanted.std())
    assert figures["rmse"] < wanted.std() / 2
    command("fit", "--out", tmp_path / "run", "--resume", "--trainer.max_steps", 73)


def test_tags_are_learned_and_scored_as_by_scikit_learn(tmp_path):
    def tags(text):
        return ", ".join(word for word in text.split() if word in ("dog", "cat", "old"))

    fit(tmp_path, tags, "--data.labels", "tags", "--model.class_weights", "balanced", steps=18)
    rows, figures = predicted(tmp_path), scored(tmp_path)
    wanted, got = (
        MultiLabelBinarizer(classes=["cat", "dog", "old"]).fit_transform(
            [row[column].split(mark) if row[column] else [] for row in rows]
        )
        for column, mark in {"label": ", ", "prediction": ";"}.items()
    )
    assert figures["f1"] == pytest.approx(metrics.f1_score(wanted, got, average="macro"))
    assert figures["micro_f1"] == pytest.approx(metrics.f1_score(wanted, got, average="micro"))
    assert figures["f1"] > figures["baseline"]["f1"]


@pytest.mark.parametrize("name", ["lines.csv", "lines.txt"])
def test_a_table_given_as_lines_is_refused(trained, name):
    write(trained[0] / name, [("1", "red dog")], ("id", "Satz"))
    assert "--table" in refusal("predict", trained[0] / "run", "--file", trained[0] / name)


def test_a_text_that_was_cut_is_marked_in_its_own_row(trained):
    folder, texts = trained[0], ["red dog", "big cat " * 300, "old cat"]
    for words in (["predict"], ["embed", "--out", folder / "cut.npy"]):
        rows = command(*words, folder / "run", *texts, "--json").json
        assert [row["cut"] for row in rows] == [False, True, False]
    write(folder / "long.csv", [(n, text) for n, text in enumerate(["", *texts])], ("id", "Satz"))
    assert [row["cut"] for row in predicted(folder, "long.csv")] == ["false"] * 2 + [
        "true",
        "false",
    ]
