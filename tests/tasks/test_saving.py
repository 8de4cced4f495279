import json
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from helpers import gap

import odeformer as of
from odeformer.transformer import saving

STORED = sorted((Path(__file__).parents[1] / "stored").glob("*/*/"))


@pytest.fixture
def folder(tmp_path):
    saving.save(of.ImageClassification(3, 8, dim=8).model, tmp_path)
    return tmp_path


def rewrite(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("run", STORED, ids=lambda run: f"{run.parent.name}-{run.name}")
def test_a_model_of_every_released_format_still_gives_its_logits(run):
    known = safetensors.torch.load_file(run / "expected.safetensors")
    wanted = known.pop("logits")
    found = of.load(run)(*[known[name] for name in sorted(known)])
    assert gap(found[0] if run.name == "Reasoning" else found, wanted) < 1e-4


def test_loading_imports_no_lightning_and_help_no_torch(folder):
    script = (
        "import sys, odeformer as of, odeformer.cli.main; assert 'torch' not in sys.modules;"
        f"assert not of.load({str(folder)!r}).training; assert 'lightning' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 99}, "format version 99.*Upgrade"),
        ({"task": "os.system"}, "never imported"),
        ({"settings": {}}, "does not describe a model"),
    ],
)
def test_a_config_that_cannot_be_used_says_why(folder, changes, message):
    rewrite(folder, **changes)
    with pytest.raises(ValueError, match=message):
        of.load(folder)


def test_missing_or_cut_off_weights_are_errors(folder):
    path = folder / "model.safetensors"
    weights = safetensors.torch.load(path.read_bytes())
    del weights["head.bias"]
    safetensors.torch.save_file(weights, path)
    with pytest.raises(ValueError, match=r"(?s)does not match.*head\.bias"):
        of.load(folder)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="cut off"):
        of.load(folder)


def test_a_save_that_fails_leaves_the_old_model_whole(folder, monkeypatch):
    def full_disk(module, path, notes):
        Path(path).write_bytes(b"half")
        raise OSError("No space left")

    before = of.load(folder)
    monkeypatch.setattr(safetensors.torch, "save_file", full_disk)
    with pytest.raises(OSError, match="No space"):
        saving.save(of.ImageClassification(3, 8, dim=8).model, folder)
    assert torch.equal(of.load(folder).head.weight, before.head.weight)
    assert sorted(path.name for path in folder.iterdir()) == ["config.json", "model.safetensors"]
