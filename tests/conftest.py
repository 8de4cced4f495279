import os

import pytest
import torch
from helpers import TINY, command, write_photos
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    torch.set_num_threads(1)  # the models are tiny


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"), 20)


@pytest.fixture(scope="session")
def on_photos(photos):
    data = ["--data", "ImageFolder", "--data.path", photos, "--data.batch_size", 8]
    return ["fit", "--model", "ImageClassification", *TINY, *data, "--trainer.accelerator", "cpu"]


@pytest.fixture(scope="session")
def run(tmp_path_factory, on_photos):
    """A finished run. Tests that change it take a copy."""
    out = tmp_path_factory.mktemp("runs") / "photos"
    command(*on_photos, "--model.lr", 0.01, "--trainer.max_epochs", 12, "--out", out)
    return out
