"""Who may write where, and what a failed write leaves."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
import yaml
from helpers import TINY, attempt, command, refusal, write_corpus

import odeformer as of
from odeformer.files import safe as files
from odeformer.runs.fitting import fill_budget
from odeformer.runs.folder import Folder, new_folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def on_text(tmp_path):
    data = ["--data", "TextCorpus", "--data.path", write_corpus(tmp_path / "corpus.txt")]
    return ["fit", "--model", "LanguageModeling", *TINY, *data, "--trainer.accelerator", "cpu"]


def test_commands_started_together_get_folders_of_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ODEFORMER_OUT", "")
    with ThreadPoolExecutor(8) as pool, ExitStack() as stack:
        assert len(set(pool.map(stack.enter_context, map(new_folder, ["run"] * 16)))) == 16


def test_a_folder_in_use_is_refused(run, on_photos, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    with Folder(tmp_path / "new").locked(), Folder(copy).locked():
        assert "Another odeformer" in refusal(*on_photos, "--out", tmp_path / "new")
        assert "Another odeformer" in refusal("convert", "nothing", "--out", tmp_path / "new")
        assert "Another odeformer" in refusal("fit", "--out", copy, "--resume")
    assert contents(copy) == contents(run)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("name", ["tokenizer.json", "training.png", "seen.npz", "metrics.csv"])
def test_a_users_file_is_not_overwritten(name, on_text, tmp_path):
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    for resume in ([], ["--resume"]):
        assert "another --out" in refusal(*on_text, "--out", tmp_path, *resume)
    assert contents(tmp_path) == before


def test_overwrite_replaces_a_run_but_nothing_that_it_reads(run, on_photos, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    again = [*on_photos, "--trainer.max_steps", 1, "--out", copy, "--overwrite"]
    assert "reads what it would overwrite" in refusal(*again, "--init", copy)
    assert "heads=3" in refusal(*again, "--model.heads", 3)
    assert contents(copy) == contents(run)
    command(*again, "--model.dim", 8)
    assert of.load(copy).settings["dim"] == 8
    assert {row["step"] for row in Folder(copy).metrics()} == {"1"}


@pytest.mark.parametrize(
    ("words", "name"),
    [
        (["predict", "PHOTOS", "--out"], "a.csv"),
        (["embed", "PHOTOS", "--out"], "a.npy"),
        (["test", "--plot"], "a.png"),
        (["sweep", "--methods", "euler", "--steps", 1, "--plot"], "a.svg"),
        (["export", "--out"], "a.pt2"),
    ],
)
def test_a_command_replaces_only_what_it_wrote(run, photos, tmp_path, words, name):
    first, *rest = [photos / "down" if word == "PHOTOS" else word for word in words]
    (path := tmp_path / name).write_text("mine")
    assert "--overwrite" in refusal(first, run, *rest, path)
    assert path.read_text() == "mine"
    if first != "export":  # which is slow, and takes the same way
        command(first, run, *rest, path, "--overwrite")
        command(first, run, *rest, path)
        path.write_bytes(path.read_bytes() + b"edited")
        assert "--overwrite" in refusal(first, run, *rest, path)


def test_a_plot_goes_beside_a_users_file_of_its_name(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    (copy / "confusion.png").write_text("mine")
    assert "confusion-2.png" in command("test", copy).err
    assert (copy / "confusion.png").read_text() == "mine"


def test_a_reader_that_holds_the_log_open_ends_no_training(run, tmp_path, monkeypatch):
    copy, replace = shutil.copytree(run, tmp_path / "copy"), os.replace

    def as_on_windows(source, target):
        if os.path.basename(target) in ("metrics.csv", "training.png"):  # noqa: PTH119
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    with monkeypatch.context() as held:
        held.setattr(os, "replace", as_on_windows)
        held.setattr(files, "_WAITS", [0])
        command("fit", "--out", copy, "--resume", "--trainer.max_steps", 61)
    command("fit", "--out", copy, "--resume", "--trainer.max_steps", 62)
    assert {"60", "61", "62"} <= {row["step"] for row in Folder(copy).metrics()}
    assert contents(copy).keys() == contents(run).keys()


def test_a_stop_leaves_no_scratch_file(run, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: os.kill(os.getpid(), signal.SIGTERM))
    assert attempt("embed", run, photos, "--out", tmp_path / "a.npy").status == 143
    assert not list(tmp_path.iterdir())


def test_a_users_other_files_stay_beside_the_run(on_photos, tmp_path):
    names = ["tokenizer.json", ".partial-thesis.txt"]
    for name in names:
        (tmp_path / name).write_text("mine")
    command(*on_photos, "--trainer.max_steps", 1, "--out", tmp_path)
    assert [(tmp_path / name).read_text() for name in names] == ["mine", "mine"]


@contextmanager
def files_of_at_most(size):
    """A write past it fails as it does on a full disk."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_failed_checkpoint_is_named_and_the_earlier_one_stays(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    checkpoint = (copy / "checkpoint.ckpt").read_bytes()
    with files_of_at_most(len(checkpoint) // 2):
        said = refusal("fit", "--out", copy, "--resume", "--trainer.max_epochs", 14)
    assert f"Cannot write {copy / 'checkpoint.ckpt'}: File too large" in said
    assert (copy / "checkpoint.ckpt").read_bytes() == checkpoint
    assert contents(copy).keys() == contents(run).keys()


def test_failed_weights_tokens_and_exports_are_named(run, on_text, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with files_of_at_most(5000):
        with pytest.raises(OSError, match=r"Cannot write .*model\.safetensors"):
            of.load(run).save_pretrained(tmp_path / "saved")
        said = refusal(*on_text, "--out", tmp_path / "run")
        assert "a.pt2: File too large" in refusal("export", run, "--out", tmp_path / "a.pt2")
    assert f"Cannot write {tmp_path / 'odeformer'}{os.sep}" in said
    assert "XDG_CACHE_HOME" in said


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ({"max_epochs": -1}, {"max_epochs": -1}),
        ({"max_time": "00:01:00:00"}, {"max_time": "00:01:00:00"}),
        ({"max_epochs": None, "max_steps": -1}, {"max_epochs": 20, "max_steps": -1}),
        ({"min_epochs": 30}, {"min_epochs": 30, "max_epochs": 30}),
    ],
)
def test_the_tasks_budget_overrides_no_limit_of_the_users(given, wanted):
    fill_budget(given, {"max_epochs": 20})
    assert given == wanted


def test_validation_once_an_epoch_is_heeded(on_photos, tmp_path, monkeypatch):
    monkeypatch.setattr("odeformer.runs.fitting._LONG_EPOCH", 2)
    fit = [*on_photos, "--trainer.max_epochs", 1]
    printed = command(*fit, "--print_config").out
    assert "check_val_every_n_epoch" not in yaml.safe_load(printed)["trainer"]
    (tmp_path / "printed.yaml").write_text(printed)
    for flags, steps in (([], "245"), (["--trainer.check_val_every_n_epoch", 1], "5")):
        command("fit", "--config", tmp_path / "printed.yaml", *flags, "--out", tmp_path / steps)
        rows = Folder(tmp_path / steps).metrics()
        assert [row["step"] for row in rows if row["val/loss"]] == list(steps)
