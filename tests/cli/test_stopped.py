"""Runs that the release at format 2 stopped half way, with what it then made of them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import command

STOPPED = Path(__file__).parents[1] / "stopped"
SCORES = json.loads((STOPPED / "scores.json").read_text())


@pytest.mark.parametrize("task", SCORES)
def test_a_stopped_run_scores_and_resumes_as_it_did(task, tmp_path, monkeypatch):
    for name in (task, "inputs"):
        shutil.copytree(STOPPED / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)

    def scores_as(moment):
        got, wanted = command("validate", task, "--json").json, SCORES[task][moment]
        assert {name: got[name] for name in wanted} == pytest.approx(wanted, rel=1e-4)

    scores_as("stopped")
    assert torch.load(f"{task}/checkpoint.ckpt")["global_step"] == 3
    command("fit", "--out", task, "--resume")
    scores_as("resumed")
    checkpoint = torch.load(f"{task}/checkpoint.ckpt")
    assert checkpoint["global_step"] == 6
    total = sum(float(weight.abs().sum()) for weight in checkpoint["state_dict"].values())
    assert total == pytest.approx(SCORES[task]["weights"], rel=1e-5)
