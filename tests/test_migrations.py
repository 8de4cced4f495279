"""Runs that the releases stopped half way, with what each release then made of them."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import yaml
from helpers import command, refusal
from stopped.on_one_batch import one_batch

import odeformer as of
from odeformer import migrations
from odeformer.runs.log import Plot
from odeformer.tasks.table import TASKS

STOPPED = Path(__file__).parent / "stopped"
RUNS = sorted(f"{run.parent.name}/{run.name}" for run in STOPPED.glob("[1-9]/*/"))
ONE_BATCH_AN_EPOCH = [
    f"{version}/{task}"
    for version in (1, 3)
    for task in ("ImageClassification", "TextClassification", "Translation")
]
CLASSIC = {"activation": "gelu", "rotary": None, "tied_head": True, "optimizer": "adamw"}


@pytest.fixture
def copy(tmp_path, monkeypatch):
    monkeypatch.setattr(Plot, "draw", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STOPPED / "inputs", "inputs")
    return lambda name: shutil.copytree(STOPPED / name, Path("run"))


def printed(*flags):
    return yaml.safe_load(command("fit", *flags, "--print_config").out)["model"]["init_args"]


def test_every_task_has_a_run_of_the_last_format():
    last = [run[2:] for run in RUNS if run.startswith(f"{migrations.FORMAT}/")]
    assert {run.partition("-")[0] for run in last} == set(TASKS)


@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_scores_and_resumes_as_it_did(name, copy):
    run, (version, task) = copy(name), name.split("/")
    scores = json.loads((STOPPED / version / "scores.json").read_text())[task]

    def scores_as(moment):
        got, wanted = command("validate", run, "--json").json, scores[moment]
        assert {name: got[name] for name in wanted} == pytest.approx(wanted, rel=1e-4)

    scores_as("stopped")
    for stored in (STOPPED / name).iterdir():
        assert (run / stored.name).read_bytes() == stored.read_bytes()
    assert torch.load(run / "checkpoint.ckpt")["global_step"] == 3
    continuous = of.load(run).solver.gradient == "adjoint"  # as that name then meant
    if name not in ONE_BATCH_AN_EPOCH:
        scores |= json.loads((STOPPED / "on_one_batch.json").read_text())[name]
    with nullcontext() if name in ONE_BATCH_AN_EPOCH else one_batch():
        flags = ["--model.solver.gradient=backsolve"] * continuous
        command("fit", "--out", run, "--resume", *flags)
    scores_as("resumed")
    checkpoint = torch.load(run / "checkpoint.ckpt")
    assert (checkpoint["global_step"], checkpoint["format_version"]) == (6, migrations.FORMAT)
    total = sum(float(weight.abs().sum()) for weight in checkpoint["state_dict"].values())
    assert total == pytest.approx(scores["weights"], rel=1e-5)


@pytest.mark.parametrize("version", "123456")
def test_lightning_opens_an_old_checkpoint(version):
    run = STOPPED / version / "MaskedLanguageModeling"
    task = of.MaskedLanguageModeling.load_from_checkpoint(
        run / "checkpoint.ckpt", weights_only=True
    )
    ids = torch.tensor([[1, 2, 3]])
    assert torch.equal(task.eval()(ids), of.load(run)(ids))


def test_an_old_config_keeps_the_defaults_of_its_time(copy):
    run = copy("2/LanguageModeling")
    assert CLASSIC.items() <= printed("--config", run / "config.yaml").items()
    changed = ["--out", run, "--resume", "--model.schedule", "linear"]
    assert "schedule was cosine, not linear" in refusal("fit", *changed)

    Path("own.yaml").write_text("recipe: classic\nmodel: LanguageModeling")
    assert (CLASSIC | {"lr": 0.002}).items() <= printed("--config", "own.yaml").items()
    Path("own.yaml").write_text("model: {class_path: LanguageModeling, init_args: {plain: true}}")
    wanted = {"entry_norm": False, "head_bias": False, "pretrained": True, "optimizer": "muon"}
    assert wanted.items() <= printed("--config", "own.yaml").items()
