import errno
from unittest.mock import Mock

import huggingface_hub
import pytest
import torch
from helpers import shaken
from huggingface_hub import errors

import odeformer as of


def test_a_bare_transformer_comes_back_with_its_solver_and_a_card(tmp_path):
    model = shaken(of.ODETransformer(8, 2, 2, causal=True, solver=of.Solver("rk4", steps=3)))
    model.save_pretrained(tmp_path)
    again, x = of.ODETransformer.from_pretrained(tmp_path), torch.randn(2, 3, 8)
    assert torch.equal(again(x), model(x))
    assert huggingface_hub.ModelCard.load(tmp_path / "README.md").data.library_name == "odeformer"


def test_a_card_that_the_user_wrote_stays(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    of.ImageClassification(3, 8, dim=8).model.save_pretrained(tmp_path)
    assert (tmp_path / "README.md").read_text() == "mine"
    with pytest.raises(ValueError, match="not a ODETransformer"):
        of.ODETransformer.from_pretrained(tmp_path)


def test_one_of_ours_opens_by_its_hub_name(tmp_path, monkeypatch):
    def download(name, revision, allow_patterns):
        if (name, revision) != ("lab/model", "v2"):
            raise huggingface_hub.errors.LocalEntryNotFoundError("no such model")
        return tmp_path

    model = of.ImageClassification(3, 8, dim=8).model
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert torch.equal(of.from_pretrained("lab/model", revision="v2").head.bias, model.head.bias)
    with pytest.raises(FileNotFoundError, match="lab/other is not a folder.*no such model"):
        of.from_pretrained("lab/other")


@pytest.mark.parametrize(
    ("cause", "advice"),
    [
        (errors.GatedRepoError("restricted", response=Mock()), "restricted.*log in"),
        (errors.RevisionNotFoundError("no v9", response=Mock()), "no v9.*Check the revision"),
        (errors.HfHubHTTPError("429 Too Many", response=Mock()), "429 Too Many.*Try again"),
        (OSError(errno.ENOSPC, "No space left"), "cache: .*No space left$"),
    ],
)
def test_an_error_of_the_hub_or_the_disk_keeps_its_cause(monkeypatch, cause, advice):
    error = cause
    if not cause.errno:
        error = errors.LocalEntryNotFoundError("check your connection")
        error.__cause__ = cause
    monkeypatch.setattr(huggingface_hub, "snapshot_download", Mock(side_effect=error))
    with pytest.raises(OSError, match=advice):
        of.from_pretrained("lab/model")
