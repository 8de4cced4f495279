import csv
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
import yaml
from helpers import command, refusal

import odeformer as of
from odeformer.runs.folder import Folder


def metrics(run):
    with (run / "metrics.csv").open() as file:
        return [{k: v for k, v in row.items() if v} for row in csv.DictReader(file)]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_run_folder_holds_its_files_and_names_classes_publicly(run):
    names = {"config.yaml", "metrics.csv", "training.png", "checkpoint.ckpt", "config.json"}
    assert set(contents(run)) == names | {"model.safetensors", "data.json", "seen.npz"}
    assert {"train/loss", "train/nfe", "val/loss", "val/accuracy"} <= set().union(*metrics(run))
    config = yaml.safe_load((run / "config.yaml").read_text())
    assert config["model"]["class_path"] == "ImageClassification"
    assert b"odeformer." not in contents(run)["config.json"] + contents(run)["config.yaml"]
    assert torch.load(run / "checkpoint.ckpt", weights_only=True)["global_step"] == 60
    assert of.load(run).classes == ["across", "down"]


def test_the_saved_model_is_the_best_on_validation(run):
    rows = [row for row in metrics(run) if "val/loss" in row]
    best = min(rows, key=lambda row: (-float(row["val/accuracy"]), float(row["val/loss"])))
    got = command("validate", run, "--json").json
    assert got["loss"] == pytest.approx(float(best["val/loss"]), rel=1e-5)


def test_the_stored_config_trains_the_same_model_again(run, tmp_path):
    command("fit", "--config", run / "config.yaml", "--out", tmp_path)
    assert torch.equal(of.load(tmp_path).head.weight, of.load(run).head.weight)
    assert Folder(tmp_path).config() == Folder(run).config()


def test_a_new_method_drops_what_it_cannot_use_from_a_config_file(on_photos, tmp_path):
    flags = [
        "--model.solver.method",
        "rk4",
        "--model.solver.steps=3",
        "--model.solver.gradient",
        "adjoint",
    ]
    (tmp_path / "a.yaml").write_text(command(*on_photos, *flags, "--print_config").out)
    printed = command(
        "fit", "--config", tmp_path / "a.yaml", "--model.solver.method", "dopri5", "--print_config"
    )
    solver = yaml.safe_load(printed.out)["model"]["init_args"]["solver"]
    assert of.Solver(**solver) == of.Solver("dopri5", gradient="adjoint")


def test_a_run_is_never_overwritten_nor_resumed_as_another_model(run, on_photos):
    before = contents(run)
    assert "--resume" in refusal(*on_photos, "--out", run)
    assert "model.depth was 2, not 3" in refusal(
        "fit", "--out", run, "--resume", "--model.depth", 3
    )
    assert "solver.method" in refusal(
        "fit", "--out", run, "--resume", "--model.solver.method", "rk4"
    )
    assert contents(run) == before


def test_a_moved_run_can_be_resumed_for_longer(run, tmp_path):
    moved = shutil.copytree(run, tmp_path / "moved é")
    command("fit", "--out", moved, "--resume", "--trainer.max_steps", 67)
    assert metrics(moved)[: len(metrics(run))] == metrics(run)
    assert metrics(moved)[-1]["step"] == "67"
    assert metrics(moved)[-1]["val/loss"]


def test_a_run_killed_in_mid_epoch_finishes_with_its_earlier_metrics(on_photos, tmp_path):
    words = [*on_photos, "--data.batch_size", 1, "--trainer.val_check_interval", 7]
    words += ["--trainer.max_epochs", 4, "--out", tmp_path]
    with subprocess.Popen([sys.executable, "-m", "odeformer", *map(str, words)]) as process:
        while not (tmp_path / "checkpoint.ckpt").exists() and process.poll() is None:
            time.sleep(0.01)
        os.kill(process.pid, signal.SIGKILL)
    earlier = metrics(tmp_path)
    assert torch.load(tmp_path / "checkpoint.ckpt")["global_step"] < 36
    command(*words, "--resume")
    assert metrics(tmp_path)[: len(earlier)] == earlier
    assert torch.load(tmp_path / "checkpoint.ckpt")["global_step"] == 4 * 36
    assert not list(tmp_path.glob(".partial*"))


def test_a_users_logger_is_added_to_ours(on_photos, tmp_path):
    logger = ["--trainer.logger", "CSVLogger", "--trainer.logger.save_dir", tmp_path / "mine"]
    command(*on_photos, *logger, "--trainer.max_steps", 2, "--out", tmp_path / "run")
    assert len(list(tmp_path.rglob("metrics.csv"))) == 2


def test_a_broken_image_is_named_before_training(on_photos, photos, tmp_path):
    copy = shutil.copytree(photos, tmp_path / "photos")
    (copy / "down" / "bad.jpg").write_text("no picture")
    assert "bad.jpg" in refusal(*on_photos, "--data.path", copy, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_flags_come_in_any_order_and_text_stays_text():
    for name in ("#moves", "Q: text", "007", "1e3", "null", "[a]", "-x", "true"):
        flags = ["--data.text_column", name, "--data.path", f"{name} ", "--model.dim", 8]
        named = ["--data", "LabelledText", "--model", "TextClassification"]
        data = yaml.safe_load(command("fit", *flags, *named, "--print_config").out)["data"]
        assert (data["init_args"]["text_column"], data["init_args"]["path"]) == (name, f"{name} ")


def test_python_trains_and_scores_a_run(photos, tmp_path):
    model = {"class_path": "ImageClassification", "dim": 8, "depth": 1}
    data = {"class_path": "ImageFolder", "path": photos}
    of.fit({"model": model, "data": data, "trainer": {"max_steps": 1}}, tmp_path)
    of.fit({"trainer": {"max_steps": 2}}, tmp_path, resume=True)
    run = of.Run(tmp_path)
    assert run.metrics()[-1]["step"] == "2"
    assert run.score("val") == pytest.approx(run.best())


def test_init_keeps_a_head_whose_classes_come_in_another_order(run, photos, tmp_path):
    before = of.load(run)
    before.classes = before.classes[::-1]
    before.save_pretrained(tmp_path / "before")
    short = ["--model.lr", 1e-9, "--trainer.max_steps", 1, "--out", tmp_path / "after"]
    command("fit", "--init", tmp_path / "before", "--data.path", photos, *short)
    after, images = of.load(tmp_path / "after"), torch.rand(2, 1, 16, 16)
    assert after.classes == before.classes[::-1]
    assert torch.allclose(after(images), before(images).flip(1), atol=1e-4)


def test_the_trainer_can_be_told_to_keep_no_checkpoint_and_no_log(on_photos, tmp_path):
    off = ["--trainer.enable_checkpointing", "false", "--trainer.logger", "false"]
    command(*on_photos, *off, "--trainer.max_steps", 1, "--out", tmp_path)
    assert not {"checkpoint.ckpt", "metrics.csv"} & set(contents(tmp_path))
    assert of.load(tmp_path).classes == ["across", "down"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model.heads", 3], "not divisible by heads=3"),
        (["--model.dim", "wide"], "--model.dim takes a whole number"),
        (["--model.dims", 3], "Did you mean --model.dim?"),
        (["--model.solver.method", "rk5"], "Choose one of: euler"),
        (["--model.num_classes", 5], "the data has 2"),
        (["--model.elastic_steps", "[9,2]"], "reversed"),
        (["--data.path", "nowhere"], "nowhere does not exist"),
        (["--model", "Translation"], "ParallelText"),
        (["--model", "translation"], "Choose one of"),
        (["--data", "no_such.Data"], "cannot be imported"),
        (["--lr", 1], "Did you mean --model.lr?"),
        (["--recipe", "classic"], "does not take --recipe"),
        (["--trainer.devices", "all"], "devices"),
        (["--trainer.callbacks", "EarlyStopping"], "required: monitor"),
        (["--model.lr"], "needs a value"),
        (["--model.lr", 1, 2], "follows no flag"),
        (["--teacher_share", 0.2], "needs a --teacher"),
        (["--trainer.logger", "Nothing"], "Nothing"),
        (["--trainer.strategy", "fsdp"], "ddp"),
        (["--trainer.accelerator", "abacus"], "abacus"),
        (["--trainer.val_check_interval", 999], "val_check_interval"),
        (["--trainer.max_time", "soon"], "soon"),
        (["--trainer.callbacks", "GradientAccumulationScheduler"], "scheduling"),
        (["--trainer.max_epoks", 3], "max_epoks"),
        (["--seed_everything", -1], "bounds"),
        (["--ckpt_path", "a.ckpt"], "ckpt_path"),
        (["--config", "nowhere.yaml"], "nowhere.yaml"),
        (["--init", "nowhere"], "nowhere is not a folder"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_run(on_photos, tmp_path, flags, message):
    said = refusal(*on_photos, *flags, "--out", tmp_path / "run").splitlines()[-1]
    assert said.startswith("error: ")
    assert message in said
    assert not (tmp_path / "run").exists()


def test_a_fault_of_ours_keeps_its_traceback(on_photos, tmp_path, monkeypatch):
    monkeypatch.setattr(of.ImageClassification, "step", lambda self, batch: int("a bug"))
    with pytest.raises(ValueError, match="a bug"):
        command(*on_photos, "--out", tmp_path)


OWN = """
import torch, odeformer as of

class Smoothing(of.Task):
    def __init__(self, width: int = 8, **kwargs):
        super().__init__(**kwargs)
        self.encoder = of.ODETransformer(width, 2, 2)

    def step(self, batch):
        return (self.encoder(batch[0][:, 0]) - 0.5).square().mean()
"""


def test_a_users_task_trains_and_is_imported_only_when_named(tmp_path, monkeypatch):
    (tmp_path / "own_task.py").write_text(OWN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    own = ["--model", "own_task.Smoothing"]
    command(
        "fit", *own, "--model.solver.method", "rk4", "--data", "Digits", "--trainer.max_steps", 3
    )
    del sys.modules["own_task"]
    assert "--model own_task.Smoothing" in refusal("test", "runs/run")
    assert "--model own_task.Smoothing" in refusal("fit", "--out", "runs/run", "--resume")
    assert "own_task" not in sys.modules
    assert command("test", "runs/run", *own, "--json").json["nfe"] == 8
    assert (
        command("sweep", "runs/run", *own, "--methods", "euler", "--steps", 3, "--json").json[0][
            "nfe"
        ]
        == 3
    )
