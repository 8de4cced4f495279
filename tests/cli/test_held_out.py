"""What a run trained on is never scored as held out, and all else is."""

import json
import random
import shutil
from pathlib import Path

import lightning
import numpy as np
import pytest
from helpers import QUIET, TINY, WORDS, command, refusal, sentences, stripes

import odeformer as of

STOPPED = Path(__file__).parents[1] / "stopped"


def fit(task, data, path, *flags):
    named = ["--model", task, *TINY, "--data", data, "--data.path", path, *flags]
    command("fit", *named, "--trainer.max_steps", 1, "--out", path.parent / "run")
    return path.parent / "run", json.loads((path.parent / "run/data.json").read_text())


def score(run, *path, how="test"):
    return command(how, run, *["--data.path"] * len(path), *path, "--json")


def table(path, numbers, labels="ab"):
    path.write_text("text,label\n" + "".join(f"row {n},{labels[n % 2]}\n" for n in numbers))
    return path


def pictures(path, numbers):
    for n in numbers:
        (folder := path / "ab"[n % 2]).mkdir(parents=True, exist_ok=True)
        stripes("down", n, (8, 8)).save(folder / f"{n}.png")
    return path


def pairs(path, numbers):
    path.mkdir()
    for side in ("src", "tgt"):
        (path / f"news.{side}").write_text("".join(f"{side} {n}\n" for n in numbers))
    return path


def puzzles(path, numbers):
    path.write_text("input,target\n" + "".join(f"{n:03},{f'{n:03}'[::-1]}\n" for n in numbers))
    return path


KINDS = {
    "table": (table, "TextClassification", "LabelledText"),
    "pictures": (pictures, "ImageClassification", "ImageFolder"),
    "pairs": (pairs, "Translation", "ParallelText", "--data.context", 8),
    "puzzles": (puzzles, "Reasoning", "Puzzles", "--model.rounds", 2, "--model.test_rounds", 2),
}


@pytest.mark.parametrize("kind", KINDS)
def test_new_data_is_scored_whole_and_the_runs_own_never(tmp_path, kind):
    write, task, data, *flags = KINDS[kind]
    run, read = fit(task, data, write(tmp_path / "own", range(60)), *flags)
    assert (read["train"] + read["val"], read["test"], read["left_out"]) == (60, 0, 0)
    own = score(run)
    assert own.json["count"] == read["val"]
    assert "also chose the model" in own.err

    (tmp_path / "own").rename(tmp_path / "test")
    assert score(run, tmp_path / "test").json == own.json
    grown = score(run, write(tmp_path / "grown", range(80)[::-1]), how="validate")
    assert grown.json["count"] == read["val"] + 20
    assert f"Left out {read['train']} example" in grown.err
    new = score(run, write(tmp_path / "train", range(100, 130)))
    assert new.json["count"] == 30
    assert "validation" not in new.err


def test_a_users_held_out_parts_stay_whole_and_are_not_trained_on(tmp_path):
    (own := tmp_path / "own").mkdir()
    for part, numbers in {
        "train": range(40),
        "valid": range(40, 50),
        "test": range(38, 44),
    }.items():
        table(own / f"{part}.csv", numbers)
    run, read = fit("TextClassification", "LabelledText", own)
    assert [read[key] for key in ("train", "val", "test")] == [38, 10, 6]
    assert read["classes"] == {"a": 27, "b": 27}
    for result in (score(run), score(run, own / "test.csv")):
        assert result.json["count"] == 6
    table(own / "test.csv", range(38))
    assert "trained on all 38" in refusal("test", run)


def test_validation_stays_as_it_was_where_test_rows_were_left_out(tmp_path):
    (own := tmp_path / "own").mkdir()
    table(own / "train.csv", range(60)), table(own / "test.csv", range(50, 70))
    run, read = fit("TextClassification", "LabelledText", own)
    assert score(run, how="validate").json["count"] == read["val"]


def tune(start, path, out):
    command("fit", "--init", start, "--data.path", path, "--trainer.max_steps", 1, "--out", out)
    return out, json.loads((out / "data.json").read_text())


def test_a_run_remembers_what_its_ancestors_trained_on(tmp_path):
    first, read = fit("TextClassification", "LabelledText", table(tmp_path / "a.csv", range(60)))
    _, same = tune(first, tmp_path / "a.csv", tmp_path / "same")
    assert same["digests"] == read["digests"]
    second, _ = tune(first, table(tmp_path / "b.csv", range(100, 160)), tmp_path / "second")
    shutil.rmtree(first)
    (parts := tmp_path / "parts").mkdir()
    table(parts / "train.csv", range(200, 220)), table(parts / "valid.csv", range(70))
    third, last = tune(second, parts, tmp_path / "third")
    shutil.rmtree(second)
    assert last["val"] == read["val"] + 10
    assert score(third, how="validate").json["count"] == last["val"]
    assert score(third, tmp_path / "a.csv").json["count"] == read["val"]


def test_a_saved_copy_knows_what_it_trained_on_and_tells_no_other_machine(tmp_path, monkeypatch):
    first, read = fit("TextClassification", "LabelledText", table(tmp_path / "a.csv", range(60)))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "here"))
    of.load(first).save_pretrained(copy := tmp_path / "copy")
    with np.load(first / "seen.npz") as file:
        marks = [mark.tobytes() for mark in file["train"]]
    shutil.rmtree(first)
    assert not any(mark in file.read_bytes() for file in copy.iterdir() for mark in marks)
    (parts := tmp_path / "parts").mkdir()
    table(parts / "train.csv", range(200, 220)), table(parts / "valid.csv", range(70))
    assert tune(copy, parts, tmp_path / "next")[1]["val"] == read["val"] + 10
    assert score(copy, tmp_path / "a.csv").json["count"] == read["val"]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "elsewhere"))
    words = [
        "--init",
        copy,
        "--data.path",
        parts,
        "--trainer.max_steps",
        1,
        "--out",
        tmp_path / "x",
    ]
    assert "--new_data true" in refusal("fit", *words)
    command("fit", *words, "--new_data", "true")


def test_a_model_from_ones_own_trainer_knows_what_it_trained_on(tmp_path):
    data = of.LabelledText(table(tmp_path / "a.csv", range(60)))
    task = of.TextClassification(2, data.spec.vocab_size, data.context, dim=8, depth=1)
    lightning.Trainer(max_steps=1, **QUIET).fit(task, data)
    task.model.save_pretrained(tmp_path / "copy")
    assert score(tmp_path / "copy", tmp_path / "a.csv").json["count"] == len(data.part("val"))


def test_a_run_remembers_the_corpus_of_its_ancestor(tmp_path):
    for seed, name in enumerate("ab"):
        (tmp_path / name).write_text(
            "\n".join(map(" ".join, [sentences(4, n) for n in range(seed * 99, seed * 99 + 60)]))
        )
    first, read = fit("LanguageModeling", "TextCorpus", tmp_path / "a", "--data.context", 8)
    second, _ = tune(first, tmp_path / "b", tmp_path / "second")
    assert score(second, tmp_path / "a").json["count"] == read["val"]
    (tmp_path / "half").write_text((tmp_path / "a").read_text()[:2500])
    words = ["fit", "--init", first, "--data.path", tmp_path / "half", "--out", tmp_path / "x"]
    assert "trained on" in refusal(*words, "--trainer.max_steps", 1)


def test_a_corpus_is_known_again_wherever_it_grew(tmp_path):
    def text(seed):
        rng = random.Random(seed)
        return "".join(" ".join(rng.choices(list(WORDS), k=9)) + "\n" for _ in range(50))

    def count(content):
        (tmp_path / "other.txt").write_text(content)
        return score(run, tmp_path / "other.txt").json["count"]

    def windows(length):
        return -(-(length - 1) // 8)

    own, new = text(0), text(1)
    (tmp_path / "own.txt").write_text(own)
    run, read = fit("LanguageModeling", "TextCorpus", tmp_path / "own.txt", "--data.context", 8)
    held = len(own) - len(own) * 9 // 10
    assert read["val"] == count(own) == count(new + own) == windows(held)
    assert count(own + new) == windows(held + len(new))
    assert count(new) == windows(len(new))
    for leaking in (own[100:1000], own[:300] + new[:400]):
        (tmp_path / "other.txt").write_text(leaking)
        assert "trained on" in refusal("test", run, "--data.path", tmp_path / "other.txt")


def test_a_run_without_a_record_keeps_its_split_and_knows_its_data(tmp_path, monkeypatch):
    for name in ("2/TextClassification", "inputs"):
        shutil.copytree(STOPPED / name, tmp_path / Path(name).name)
    monkeypatch.chdir(tmp_path)
    run, own = "TextClassification", Path("inputs/table.csv")
    before, content = score(run), own.read_text()
    assert "no record" not in before.err
    _, tuned = tune(run, own, Path("tuned"))
    assert 0 < tuned["val"] <= before.json["count"]  # but for copies of what it trained on
    new = Path("new.csv")  # in the letters that the run knows
    new.write_text("text,label\n" + "".join(f"old {'d' * n}og,dog\n" for n in range(30)))
    assert score(run, new).json["count"] == 30
    own.write_text(content + "one more,dog\n")
    assert "no longer gives its validation loss" in refusal("test", run)
    assert "--init" in refusal("fit", "--out", run, "--resume")
    assert score(run, new).json["count"] == 30
    own.unlink()
    Path("moved.csv").write_text(content)
    assert score(run, "moved.csv").json == before.json
    assert "taken to be new" in score(run, new).err


def test_copies_that_an_earlier_format_trained_on_are_not_tested(tmp_path):
    (own := tmp_path / "own").mkdir()
    table(own / "train.csv", range(44)), table(own / "valid.csv", range(40, 50))
    run, _ = fit("TextClassification", "LabelledText", own)
    with np.load(run / "seen.npz") as file:
        seen = dict(file)
    np.savez(run / "seen.npz", **seen | {"train": np.append(seen["train"], seen["val"][:4])})
    validated = score(run, how="validate")
    assert (validated.json["count"], score(run).json["count"]) == (10, 6)
    assert "4 of the run's 10 validation examples" in validated.err


def test_a_users_own_data_json_is_not_overwritten(tmp_path):
    rows = json.dumps([{"text": f"row {n}", "label": n % 2} for n in range(20)])
    (path := tmp_path / "data.json").write_text(rows)
    named = ["--model", "TextClassification", "--data", "LabelledText", "--data.path", path]
    assert "data.json" in refusal("fit", *named, "--out", tmp_path)
    assert path.read_text() == rows
