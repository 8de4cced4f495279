"""A converted model under each command."""

import shutil

import pytest
import torch
import torch.nn.functional as F
from helpers import command, refusal, write_corpus, write_photos

import odeformer as of
from odeformer.tasks.text.tokens.tokenizer import Tokenizer

SHORT = ["--trainer.limit_val_batches", 1, "--trainer.accelerator", "cpu"]


@pytest.fixture
def text(tmp_path, monkeypatch, gpt2):
    monkeypatch.chdir(tmp_path)
    command("convert", gpt2, "--out", "whole")
    command("convert", gpt2, "--weight_sets", 1, "--sandwich", 1, "--out", "folded")
    book = write_corpus(tmp_path / "book.txt")
    return ["--data", "TextCorpus", "--data.path", book, "--data.context", 16]


def divergence(student, teacher):
    student, teacher = of.load(student), of.load(teacher)
    ids = torch.tensor([teacher.tokenizer.encode("the quick brown fox jumps over the lazy dog\n")])
    with torch.no_grad():
        return F.kl_div(student(ids).log_softmax(2), teacher(ids).softmax(2), reduction="sum")


def test_a_converted_language_model_generates_and_is_scored(text):
    written = command("generate", "whole", "--prompt", "the", "--max_new_tokens", 3).out
    assert written.startswith("the")
    loss = command("test", "whole", *text, "--json").json["loss"]
    rows = command("sweep", "whole", *text, "--json").json
    own = next(row for row in rows if (row["method"], row["steps"]) == ("euler", 4))
    assert own["loss"] == pytest.approx(loss, rel=1e-4)
    assert "--data" in refusal("test", "whole")


@pytest.mark.parametrize(
    "flags",
    [
        ["--model.solver.method", "leapfrog", "--model.solver.gradient", "reversible"],
        ["--model.elastic_steps", "[1,4]"],
    ],
)
def test_distilling_brings_a_folded_model_back_to_its_teacher(text, flags):
    fit = ["fit", "--model", "LanguageModeling", *text, *SHORT, *flags, "--model.lr", 0.005]
    taught = ["--init", "folded", "--teacher", "whole", "--teacher_share", 1]
    command(*fit, *taught, "--trainer.max_steps", 40, "--out", "run")
    assert divergence("run", "whole") < 0.3 * divergence("folded", "whole")


def test_a_run_that_stored_nothing_resumes_from_its_init(text, tmp_path):
    fit = ["fit", "--model", "LanguageModeling", *text, *SHORT, "--init", "whole"]
    fit += ["--model.solver.gradient", "checkpoint", "--trainer.max_steps", 2]
    command(*fit, "--out", "first")
    (tmp_path / "second").mkdir()
    shutil.copy("first/config.yaml", "second")
    command(*fit, "--out", "second", "--resume")
    assert divergence("second", "first").abs() < 1e-4


def test_a_teacher_with_another_task_or_tokenizer_is_refused(text, vit):
    command("convert", vit, "--out", "pictures")
    other = of.load("whole")
    other.tokenizer = Tokenizer.characters(["the dog"])
    other.save_pretrained("other")
    fit = ["fit", "--model", "LanguageModeling", *text, "--init", "folded", "--out", "run"]
    assert "differ in their task" in refusal(*fit, "--teacher", "pictures")
    assert "differ in their tokenizer" in refusal(*fit, "--teacher", "other")


def test_a_converted_classifier_predicts_and_keeps_its_classes_under_a_teacher(vit, tmp_path):
    photos, whole, run = write_photos(tmp_path / "photos"), tmp_path / "whole", tmp_path / "run"
    command("convert", vit, "--out", whole)
    command("convert", whole, "--weight_sets", 2, "--out", tmp_path / "folded")
    data = ["--data", "ImageFolder", "--data.path", photos]
    model = of.load(whole)
    (row,) = command("predict", whole, photos / "down/0.png", "--json").json
    wanted = model(model.preprocess([photos / "down/0.png"])).softmax(1).max(1)
    assert row["label"] == model.classes[wanted.indices]
    assert row["probability"] == pytest.approx(wanted.values.item(), abs=1e-4)
    assert command("test", whole, *data, "--json").json["nfe"] == 4
    fit = ["fit", "--model", "ImageClassification", *data, *SHORT, "--trainer.max_steps", 2]
    command(*fit, "--init", tmp_path / "folded", "--teacher", whole, "--out", run)
    assert of.load(run).classes == ["down", "across"]
    assert of.load(run).preprocessing == model.preprocessing


def test_a_model_that_is_not_converted_yet_is_sent_to_convert(gpt2, tmp_path):
    for source in gpt2, "lab/model":
        assert "odeformer convert" in refusal("generate", source)
        assert "odeformer convert" in refusal("fit", "--init", source, "--out", tmp_path / "run")
