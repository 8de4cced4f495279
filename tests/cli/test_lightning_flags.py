"""What the command has from LightningCLI."""

import shutil

import lightning
import pytest
import torch
import yaml
from helpers import QUIET, command, refusal

import odeformer as of

SGD = ["--optimizer", "SGD", "--optimizer.lr", 0.5, "--optimizer.momentum", 0.1]
HALVING = ["--lr_scheduler", "ExponentialLR", "--lr_scheduler.gamma", 0.5]
STOPPING = ["--trainer.callbacks", "EarlyStopping", "--trainer.callbacks.monitor", "val/loss"]


def checkpoint(run):
    return torch.load(run / "checkpoint.ckpt", weights_only=True)


def group(run):
    return checkpoint(run)["optimizer_states"][0]["param_groups"][0]


def test_an_optimizer_and_a_scheduler_replace_the_tasks_and_are_resumed(on_photos, tmp_path):
    command(*on_photos, *SGD, *HALVING, "--trainer.max_epochs", 1, "--out", tmp_path)
    assert (group(tmp_path)["momentum"], group(tmp_path)["lr"]) == (0.1, 0.25)
    command("fit", "--out", tmp_path, "--resume", "--trainer.max_epochs", 2)
    assert group(tmp_path)["lr"] == 0.125
    assert "optimizer" in refusal("fit", "--out", tmp_path, "--resume", "--optimizer", "Adam")
    assert "takes the place of --model.lr" in refusal(*on_photos, *SGD, "--model.lr", 1)


def test_a_scheduler_alone_drives_the_tasks_optimizer(on_photos, tmp_path):
    command(*on_photos, *HALVING, "--model.lr", 0.02, "--trainer.max_epochs", 1, "--out", tmp_path)
    assert group(tmp_path)["lr"] == 0.01


def test_a_stored_optimizer_of_another_package_is_not_imported(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    with (copy / "config.yaml").open("a") as config:
        config.write("optimizer: {class_path: elsewhere.Optimizer}\n")
    assert "never imported" in refusal("fit", "--out", copy, "--resume")


def test_fit_goes_on_from_a_checkpoint_as_a_resume_does(run, tmp_path):
    copy, longer = shutil.copytree(run, tmp_path / "copy"), ["--trainer.max_steps", 63]
    from_checkpoint = ["fit", "--ckpt_path", run / "checkpoint.ckpt", "--out", tmp_path / "new"]
    assert "model.lr was 0.01" in refusal(*from_checkpoint, "--model.lr", 1)
    command(*from_checkpoint, *longer)
    command("fit", "--out", copy, "--resume", *longer)
    ours, theirs = (checkpoint(folder)["state_dict"] for folder in (tmp_path / "new", copy))
    assert all(torch.equal(ours[name], theirs[name]) for name in ours)


def test_a_checkpoint_is_scored_with_or_without_its_run(run, photos, tmp_path):
    opened = of.Run(run)
    task = of.ImageClassification.load_from_checkpoint(run / "checkpoint.ckpt", weights_only=True)
    with torch.no_grad():
        task.model.head.bias[0] += 3
    trainer = lightning.Trainer(**QUIET)
    (wanted,) = trainer.validate(task, opened.data, verbose=False)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    named = ["--model", "ImageClassification", "--data", "ImageFolder", "--data.path", photos]
    for where in ([run], named):
        got = command("validate", *where, "--ckpt_path", tmp_path / "a.ckpt", "--json").json
        assert got["loss"] == pytest.approx(wanted["val/loss"])
    assert command("test", "--ckpt_path", run / "checkpoint.ckpt", "--json").json["count"]
    assert "RUN" in refusal("test", "--config", run / "config.yaml")


def test_skip_default_prints_only_what_differs(on_photos, run):
    printed = yaml.safe_load(command(*on_photos, "--print_config=skip_default").out)
    assert printed["model"]["init_args"] == {"dim": 16, "depth": 2}
    assert printed["trainer"] == {"accelerator": "cpu"}
    printed = yaml.safe_load(command("test", "--print_config", run).out)
    assert printed["data"]["init_args"]["batch_size"] == 8


def test_new_runs_go_under_the_default_root_dir(on_photos, tmp_path):
    command(*on_photos, "--trainer.max_steps", 1, "--trainer.default_root_dir", tmp_path)
    assert of.load(tmp_path / "runs/run").classes == ["across", "down"]


def test_the_config_that_trained_a_run_serves_to_test_it(run, tmp_path):
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["trainer"]["callbacks"] = [{"class_path": "ModelCheckpoint"}]
    (tmp_path / "a.yaml").write_text(yaml.safe_dump(config))
    flagged = command("test", "--config", tmp_path / "a.yaml", run, "--json").json
    assert flagged == command("test", run, "--json").json


class Enough(lightning.Callback):
    def on_train_epoch_end(self, trainer, _):
        trainer.should_stop = True


@pytest.mark.parametrize("flags", [STOPPING, ["--trainer.callbacks", "Enough"]])
def test_a_resume_needs_a_callback_that_ends_the_training(on_photos, tmp_path, flags):
    command(*on_photos, *flags, "--trainer.max_steps", 1, "--out", tmp_path)
    resume = ["fit", "--out", tmp_path, "--resume", "--trainer.max_steps", 2]
    assert flags[1] in refusal(*resume)
    command(*resume, "--trainer.callbacks", "null")
