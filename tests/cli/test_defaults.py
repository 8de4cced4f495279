from pathlib import Path

import pytest
import torch
import yaml
from helpers import TINY, command, write_corpus

import odeformer as of
from odeformer.errors import UsageError

SHAPING = {"activation": "relu2", "zero_init": True, "optimizer": "muon", "schedule": "linear"}
DOCUMENTED = {
    "ImageClassification": {"rotary": 10, "convolution": 3, "lr": 0.01},
    "LanguageModeling": {"rotary": 10000, "convolution": 3, "lr": 0.004, "tied_head": False},
    "MaskedLanguageModeling": {"rotary": 10000, "convolution": 3, "lr": 0.006},
    "TextClassification": {"rotary": 10000, "convolution": None, "lr": 0.001},
    "Translation": {"rotary": 10000, "convolution": 3, "lr": 0.008},
}


def stored(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text())["model"]["init_args"]


@pytest.mark.parametrize("name", DOCUMENTED)
def test_the_command_and_python_have_the_documented_defaults(name):
    sizes = {"ImageClassification": (2, 8), "TextClassification": (2, 5, 4)}.get(name, (5, 4))
    wanted = SHAPING | DOCUMENTED[name]
    built = wanted | ({"convolution": [3, 3]} if name == "ImageClassification" else {})
    assert built.items() <= dict(getattr(of, name)(*sizes).hparams).items()
    printed = yaml.safe_load(command("fit", "--model", name, "--print_config").out)
    assert wanted.items() <= printed["model"]["init_args"].items()


def test_a_run_stores_every_setting_and_init_keeps_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = ["--data.path", write_corpus(tmp_path / "a.txt"), "--trainer.max_steps", 1]
    own = ["--model.dim", 6, "--model.optimizer", "adamw", "--model.lr", 1e-9]
    named = ["--model", "LanguageModeling", "--data", "TextCorpus"]
    command("fit", *named, *TINY, *own, *data, "--out", "run")
    assert stored("run")["rotary"] is None  # its heads are 3 wide
    assert of.load("run").settings.items() <= stored("run").items()
    command("fit", "--out", "run", "--resume", "--trainer.max_steps", 2)
    command("fit", "--init", "run", *data, "--out", "tuned")
    assert stored("tuned") == stored("run")
    ids = torch.tensor([[1, 2, 3]])
    assert torch.allclose(of.load("tuned")(ids), of.load("run")(ids), atol=1e-5)


class Own(torch.nn.Linear):
    def forward(self, x, *_, **__):
        return super().forward(x)


@pytest.mark.parametrize(
    "given", [{"dim": 4, "heads": 4}, {"dim": 4, "heads": 2}, {"block": lambda n: Own(n, n)}]
)
def test_rotary_is_off_where_it_cannot_work_and_refused_if_given(given):
    task = of.ImageClassification(2, 8, 1, **given)
    assert task.model.positions is not None
    assert task(torch.rand(2, 1, 8, 8)).isfinite().all()
    with pytest.raises(UsageError, match="rotary"):
        of.ImageClassification(2, 8, 1, rotary=10, **given)


@pytest.mark.parametrize("block", ["parallel", "sequential", "macaron", "sas", "sas-p"])
def test_under_the_defaults_every_block_learns(block):
    task = of.LanguageModeling(5, 4, dim=8, heads=2, block=block)
    task.step(torch.randint(5, (2, 5)))["loss"].backward()
    assert any(w.grad.any() for w in task.model.encoder.parameters() if w.ndim == 2)
