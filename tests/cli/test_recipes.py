import shutil
from pathlib import Path

import pytest
import torch
import yaml
from helpers import TINY, command, refusal, write_corpus

import odeformer as of
from odeformer.models.registry import TASKS
from odeformer.training.recipes import RECIPES

STOPPED = Path(__file__).parents[1] / "stopped"
BEST = RECIPES["LanguageModeling"]
CLASSIC = {name: of.LanguageModeling(5, 4).hparams[name] for name in BEST}


def printed(*flags):
    return yaml.safe_load(command("fit", *flags, "--print_config").out)["model"]["init_args"]


def stored(run):
    settings = yaml.safe_load(Path(run, "config.yaml").read_text())["model"]["init_args"]
    return {name: settings[name] for name in BEST}


@pytest.fixture
def fit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = ["--data", "TextCorpus", "--data.path", write_corpus(tmp_path / "a.txt")]
    short = ["--trainer.max_steps", 1, "--trainer.limit_val_batches", 1]
    return ["fit", "--model", "LanguageModeling", *TINY, *data, *short]


@pytest.mark.parametrize("name", TASKS)
def test_the_command_and_python_fill_in_the_same_and_keep_what_is_given(name):
    sizes = {"ImageClassification": (2, 8), "TextClassification": (2, 5, 4)}.get(name, (5, 4))
    task = getattr(of, name).recommended(*sizes, schedule="constant")
    flags = printed("--model", name, "--model.schedule", "constant")
    wanted = RECIPES.get(name, {}) | {"schedule": "constant"}
    assert {key: task.hparams[key] for key in wanted} == wanted
    assert {key: flags[key] for key in wanted} == wanted


@pytest.mark.parametrize(("flags", "wanted"), [([], BEST), (["--recipe", "classic"], CLASSIC)])
def test_a_run_stores_its_recipe_and_keeps_it(fit, flags, wanted):
    command(*fit, *flags, "--out", "run")
    assert stored("run") == wanted
    command("fit", "--out", "run", "--resume", "--trainer.max_steps", 2)
    command("fit", "--config", "run/config.yaml", "--out", "again")
    assert stored("run") == stored("again") == wanted
    command(*fit, "--init", "run", "--model.lr", 1e-9, "--out", "tuned")
    assert stored("tuned") == wanted | {"lr": 1e-9}
    ids = torch.tensor([[1, 2, 3]])
    assert torch.allclose(of.load("tuned")(ids), of.load("run")(ids), atol=1e-5)


def test_a_run_from_before_the_recipes_stays_as_it_was(tmp_path, monkeypatch):
    for name in ("LanguageModeling", "inputs"):
        shutil.copytree(STOPPED / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    settings = printed("--config", "LanguageModeling/config.yaml")
    assert {name: settings[name] for name in BEST} == CLASSIC | {"lr": settings["lr"]}
    changed = ["--out", "LanguageModeling", "--resume", "--model.schedule", "linear"]
    assert "schedule was cosine, not linear" in refusal("fit", *changed)


@pytest.mark.parametrize(
    ("given", "left_out"),
    [
        ({"dim": 4, "heads": 4}, "rotary"),
        ({"dim": 4, "heads": 2}, "rotary"),
        ({"norm": "none"}, "activation"),
        ({"solver": {"method": "rk4", "gradient": "adjoint"}}, "optimizer"),
    ],
)
def test_what_the_users_settings_cannot_bear_is_left_out(given, left_out):
    task = of.ImageClassification.recommended(2, 8, 1, **given)
    assert task.hparams[left_out] == of.ImageClassification(2, 8).hparams[left_out]
    assert task(torch.rand(2, 1, 8, 8)).isfinite().all()


@pytest.mark.parametrize("block", ["parallel", "sequential", "macaron", "sas", "sas-p"])
def test_under_the_recipe_every_block_learns(block):
    task = of.LanguageModeling.recommended(5, 4, dim=8, heads=2, block=block)
    task.step(torch.randint(5, (2, 5)))["loss"].backward()
    assert any(w.grad.any() for w in task.model.encoder.parameters() if w.ndim == 2)


def test_a_block_of_ones_own_keeps_its_positions():
    task = of.LanguageModeling.recommended(5, 4, block=lambda dim: torch.nn.Linear(dim, dim))
    assert task.model.embedding.positions is not None
