import io
import shutil

import pytest
import torch
from helpers import TINY, command, refusal, write_corpus, write_pairs, write_table

import odeformer as of


def fit(out, task, data, path, steps, *flags):
    named = ["--model", task, "--data", data, "--data.path", path, "--model.lr", 0.01]
    return command("fit", *named, "--trainer.max_steps", steps, *flags, "--out", out)


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("writer")
    corpus = write_corpus(folder / "fox.txt")
    fit(folder / "run", "LanguageModeling", "TextCorpus", corpus, 250, *TINY, "--data.context", 16)
    return folder / "run"


def test_a_language_model_learns_a_file_and_continues_it(writer):
    result = command("test", writer, "--json")
    assert result.json["perplexity"] < 1.5
    assert "validation" in result.err
    flags = ["--temperature", 0, "--max_new_tokens", 20]
    assert (
        command("generate", writer, "--prompt", "the quick", *flags).out
        == "the quick brown fox jumps ove\n"
    )
    rows = command(
        "generate", writer, "--prompt", "jumps", "--prompt", "the lazy", *flags, "--json"
    ).json
    assert [row["text"][:12] for row in rows] == ["jumps over t", "the lazy dog"]


def test_a_blocks_refusals_leave_the_other_rows_of_gradcheck(tmp_path):
    corpus = write_corpus(tmp_path / "fox.txt")
    fit(
        tmp_path / "run",
        "LanguageModeling",
        "TextCorpus",
        corpus,
        2,
        *TINY,
        "--model.block",
        "sas-p",
    )
    result = command("gradcheck", tmp_path / "run", "--json", "--samples", 2)
    assert {row["gradient"] for row in result.json} == {"backprop", "checkpoint", "adjoint"}
    assert "no skip" in result.err


def test_a_file_saved_on_windows_gives_the_same_model(tmp_path):
    clean = write_table(tmp_path / "clean.csv")
    saved = "\ufeffMy data;\n;\n" + clean.read_text().replace(",", ";").replace("text;", "TEXT;")
    (tmp_path / "saved.csv").write_bytes(saved.replace("\n", "\r\n").encode())
    for name in ("clean", "saved"):
        fit(
            tmp_path / name,
            "TextClassification",
            "LabelledText",
            tmp_path / f"{name}.csv",
            40,
            *TINY,
        )
    assert torch.equal(
        of.load(tmp_path / "clean").head.weight, of.load(tmp_path / "saved").head.weight
    )
    rows = command("predict", tmp_path / "saved", "old red dog", "big cat runs", "", "--json").json
    assert [row["label"] for row in rows[:2]] == ["dog", "other"]
    assert [row["input"] for row in rows] == ["old red dog", "big cat runs", ""]


@pytest.mark.parametrize("task", ["MaskedLanguageModeling", "LanguageModeling"])
def test_init_takes_the_weights_shape_and_tokenizer_under_a_new_head(tmp_path, task):
    corpus, table = write_corpus(tmp_path / "fox.txt"), write_table(tmp_path / "a.csv")
    fit(tmp_path / "first", task, "TextCorpus", corpus, 5, *TINY, "--data.tokenizer", "bpe")
    flags = ["--init", tmp_path / "first", "--model.lr", 1e-9]
    fit(tmp_path / "second", "TextClassification", "LabelledText", table, 1, *flags)
    first, second = of.load(tmp_path / "first"), of.load(tmp_path / "second")
    ids = torch.tensor([first.tokenizer.encode("the lazy dog")])
    assert second.tokenizer.encode("the lazy dog") == ids[0].tolist()
    assert torch.allclose(first.encode(ids), second.encode(ids), atol=1e-5)
    assert second(ids).shape == (1, 2)
    named = ["--model", "TextClassification", "--data", "LabelledText", "--data.path", table]
    assert "dim=16, not 32" in refusal(
        "fit", *named, *flags, "--model.dim", 32, "--out", tmp_path / "third"
    )
    shutil.rmtree(tmp_path / "first")
    command("fit", "--out", tmp_path / "second", "--resume", "--trainer.max_steps", 2)


def test_a_translator_learns_and_keeps_the_lines_of_its_input(tmp_path, monkeypatch):
    pairs, run = write_pairs(tmp_path / "pairs"), tmp_path / "run"
    flags = ["--model.dim", 32, "--model.depth", 2, "--model.lr", 0.003, "--data.batch_size", 32]
    fit(
        run,
        "Translation",
        "ParallelText",
        pairs,
        400,
        *flags,
        "--trainer.check_val_every_n_epoch",
        99,
    )
    assert command("test", run, "--json").json["bleu"] > 80
    monkeypatch.setattr("sys.stdin", io.StringIO("old red dog\n\ncat runs\n"))
    assert command("translate", run).out == "alt rot hund\n\nkatze läuft\n"
    assert (
        command("translate", run, "big cat", "--beam", 1, "--json").json[0]["translation"]
        == "groß katze"
    )
