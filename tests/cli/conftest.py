import pytest
from helpers import TINY, command, write_photos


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
