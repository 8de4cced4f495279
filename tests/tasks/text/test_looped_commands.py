"""A looped language model, from the command."""

import io
import re
import shutil
from contextlib import redirect_stdout

import pytest
import torch
from helpers import TINY, command, gap, refusal, write_corpus

import odeformer as of
from odeformer.cli.main import main


def fit(folder, out, *flags):
    data = ["--data", "TextCorpus", "--data.path", folder / "book.txt", "--data.context", 16]
    command("fit", "--model", "LanguageModeling", *TINY, *data, "--out", folder / out, *flags)
    return folder / out


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("looped")
    write_corpus(folder / "book.txt")
    return fit(folder, "run", "--model.rounds", 4, "--model.lr", 0.02, "--trainer.max_steps", 60)


def test_scoring_takes_rounds_and_settle(run):
    own, many = (command("test", run, "--json", *f).json for f in ([], ["--rounds", 16]))
    assert (own["rounds"], own["nfe"], many["rounds"]) == (4, 8, 16)
    settled = command("test", run, "--json", "--rounds", 16, "--settle", 0.1).json
    assert 2 <= settled["rounds"] < 8
    assert settled["nfe"] == pytest.approx(2 * settled["rounds"])
    assert settled["loss"] == pytest.approx(many["loss"], abs=0.02)


def test_generation_shows_each_tokens_rounds(run):
    flags = ["--prompt", "the ", "--max_new_tokens", 12, "--temperature", 0, "--settle", 0.1]
    (row,) = command("generate", run, *flags, "--rounds", 16, "--json").json
    assert row["text"] == "the " + "".join(row["tokens"])
    assert len(row["rounds"]) == 12 and 2 <= min(row["rounds"]) <= max(row["rounds"]) < 16

    class Terminal(io.StringIO):
        def isatty(self):
            return True

    with redirect_stdout(Terminal()) as out:
        main(["generate", str(run), *map(str, flags), "--rounds", "16", "--show_rounds"])
    assert "\x1b[" in out.getvalue()
    assert re.sub("\x1b.*?m", "", out.getvalue()).startswith(row["text"])


def test_a_sweep_stores_its_rounds_and_settle(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    flags = ["--rounds", 8, "--settle", 0, 0.2, "--max_drop", 1, "--store", "--json"]
    rows = command("sweep", copy, *flags).json
    assert [row["mean_rounds"] == 8 for row in rows if row["rounds"] == 8] == [True, False]
    config = of.load(copy).config
    assert (config.rounds, config.test_rounds, config.settle) == (4, 8, 0.2)


def test_it_resumes_as_if_it_had_not_stopped(run):
    flags = ["--model.rounds", 4, "--model.schedule", "constant", "--model.warmup", 0]
    whole = fit(run.parent, "whole", *flags, "--trainer.max_steps", 6)
    halves = fit(run.parent, "halves", *flags, "--trainer.max_steps", 3)
    command("fit", "--out", halves, "--resume", "--trainer.max_steps", 6)
    weights = [torch.load(each / "checkpoint.ckpt")["state_dict"] for each in (whole, halves)]
    assert gap(*[list(each.values()) for each in weights]) == 0


def test_the_export_holds_all_its_rounds(run, tmp_path):
    command("export", run, "--out", tmp_path / "model.pt2")
    ids = torch.randint(9, (2, 7))
    exported = torch.export.load(tmp_path / "model.pt2").module()(ids, torch.ones_like(ids))
    assert gap(exported, of.load(run)(ids)) < 1e-5


def test_a_model_without_rounds_refuses_them_in_one_line(run):
    plain = fit(run.parent, "plain", "--trainer.max_steps", 1)
    for name in ("test", "sweep", "generate"):
        for flag in ("--rounds", "--settle"):
            (line,) = refusal(name, plain, flag, 1).splitlines()
            assert "--model.rounds" in line
