"""A run that is stopped and resumed is the run that was not stopped, bit for bit."""

import shutil
import signal
from pathlib import Path

import pytest
import torch
from cli.stops import outcome, signal_in
from helpers import attempt, command, write_table

import odeformer as of
from odeformer.data import base
from odeformer.training import run_folder
from odeformer.training.best_model import best_figures

INPUTS = Path(__file__).parents[1] / "stopped" / "inputs"
SMALL = """--model.dim 8 --model.heads 2 --model.depth 1 --model.mlp_ratio 1 --model.dropout 0.1
--trainer.accelerator cpu --trainer.enable_progress_bar false --trainer.log_every_n_steps 2"""
CORPUS = f"--data TextCorpus --data.path {INPUTS}/corpus.txt --data.context 16"
PHOTOS = f"--model ImageClassification --data ImageFolder --data.path {INPUTS}/photos"
TABLE = "--model TextClassification --data LabelledText --data.tokenizer char"
RUNS = {
    "images": f"""{PHOTOS} --data.batch_size 2 --data.shift 1 --data.flip true
        --model.elastic_steps [1,4] --trainer.max_epochs 3""",
    "language": f"""--model LanguageModeling {CORPUS} --model.optimizer muon --model.ema 0.9
        --trainer.max_steps 12""",
    "masked": f"""--model MaskedLanguageModeling {CORPUS} --trainer.accumulate_grad_batches 2
        --model.solver.method midpoint --model.solver.gradient adjoint --trainer.max_steps 6""",
    "table": f"{TABLE} --data.path {INPUTS}/table.csv --data.batch_size 6 --trainer.max_epochs 2",
    "translation": f"""--model Translation --data ParallelText --data.path {INPUTS}/pairs
        --data.tokenizer char --data.batch_size 5 --trainer.max_steps 12""",
    "rounds": """--model Reasoning --data Mazes --data.size 5 --data.batch_size 4 --model.rounds 3
        --model.test_rounds 2 --trainer.limit_val_batches 1 --trainer.max_steps 12""",
}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(base, "_POOL", 3)  # so that these epochs have several
    monkeypatch.setattr(run_folder.RunFolder, "_plot", lambda *_: None)


def words(flags):
    return f"fit {flags} {SMALL}".split()


def stopped_twice(flags, folder, again=()):
    """In the first epoch, and in a later one."""
    first = attempt(*flags, "--out", folder, *signal_in(2))
    assert first.status == 128 + signal.SIGTERM
    assert f"To go on: odeformer fit --out {folder} --resume" in first.err
    resume = ["fit", "--out", folder, "--resume", *again]
    assert attempt(*resume, *signal_in(7)).status == 128 + signal.SIGTERM
    said = command(*resume).err
    assert not [word for word in ("changed", "jumps", "anew", "no record") if word in said]
    return outcome(folder)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_stopped_by_sigterm_resumes_exactly(name, tmp_path):
    command(*words(RUNS[name]), "--out", tmp_path / "whole")
    assert stopped_twice(words(RUNS[name]), tmp_path / "run") == outcome(tmp_path / "whole")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_users_own_loader_resumes_exactly(workers, tmp_path):
    own = ["--data", "cli.stops.Own"]
    flags = [*words("--model ImageClassification --trainer.max_epochs 3"), *own]
    flags += ["--data.workers", workers]
    command(*flags, "--out", tmp_path / "whole")
    assert stopped_twice(flags, tmp_path / "run", own) == outcome(tmp_path / "whole")


@pytest.mark.parametrize(
    "flags",
    [
        "--trainer.max_epochs 2 --trainer.check_val_every_n_epoch 2",
        """--trainer.max_steps 4 --trainer.accumulate_grad_batches 2 --model.ema 0.9
        --trainer.val_check_interval 2 --trainer.check_val_every_n_epoch null""",
    ],
    ids=["epochs", "accumulated"],
)
def test_a_run_killed_before_any_batch_resumes_exactly(flags, tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(run_folder, "_CHECKPOINT_SHARE", float("inf"))
    flags = words(f"{PHOTOS} --data.batch_size 3 --data.shift 1 {flags}")
    command(*flags, "--trainer.callbacks", "cli.stops.Copies", "--out", tmp_path / "whole")
    killed = list(tmp_path.glob("killed-*"))
    assert len(killed) == 6
    for run in killed:
        command("fit", "--out", run, "--resume")
        assert outcome(run) == outcome(tmp_path / "whole"), run.name


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_ctrl_c_and_a_closed_terminal_save_too(number, tmp_path):
    before = signal.signal(number, signal.default_int_handler)  # a shell may have it ignored
    try:
        result = attempt(*words(RUNS["images"]), "--out", tmp_path, *signal_in(3, number))
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, before)
    assert result.status == 128 + number
    assert "--resume" in result.err
    assert torch.load(tmp_path / "checkpoint.ckpt")["global_step"] == 3


def test_sigterm_while_the_stored_model_is_scored_is_no_success(run, tmp_path):
    resume = ["fit", "--out", shutil.copytree(run, tmp_path / "run"), "--resume"]
    resume += ["--trainer.max_epochs", 13, "--data.batch_size", 1]
    assert attempt(*resume, "--trainer.callbacks", "cli.stops.EarlySignal").status == 143
    assert outcome(tmp_path / "run") == outcome(run)


def test_a_longer_run_goes_on_in_its_epoch_and_a_jump_of_the_rate_is_named(tmp_path):
    flags = words(f"{PHOTOS} --data.batch_size 2 --model.warmup 0 --model.lr 0.01")
    steady = [*flags, "--model.schedule", "constant"]
    command(*steady, "--trainer.max_steps", 7, "--out", tmp_path / "whole")
    command(*steady, "--trainer.max_steps", 2, "--out", tmp_path / "steady")
    command(*flags, "--model.schedule", "cosine", "--trainer.max_steps", 2, "--out", tmp_path / "a")
    longer = ["fit", "--resume", "--trainer.max_steps"]
    assert "jumps" not in command(*longer, 7, "--out", tmp_path / "steady").err
    assert outcome(tmp_path / "steady")[-1] == outcome(tmp_path / "whole")[-1]
    assert "jumps from 0.0001 to 0.00505" in command(*longer, 4, "--out", tmp_path / "a").err
    assert "reached its limit after 4" in command(*longer, 4, "--out", tmp_path / "a").err


def test_changed_data_is_named_and_the_best_model_is_scored_on_it(tmp_path):
    table, run = write_table(tmp_path / "table.csv"), tmp_path / "run"
    flags = f"{TABLE} --data.path {table} --data.batch_size 16 --model.lr 0.02 --model.ema 0.5"
    command(*words(flags), "--model.schedule", "constant", "--trainer.max_steps", 40, "--out", run)
    longer = ["fit", "--out", run, "--resume", "--trainer.max_steps"]
    moved = shutil.copy(table, tmp_path / "moved.csv")
    assert "has changed" not in command(*longer, 41, "--data.path", moved).err

    before, swap = best_figures(run), {"dog": "other", "other": "dog", "label": "label"}
    rows = [line.split(",") for line in table.read_text().splitlines()]
    moved.write_text("".join(f"{text},{swap[label]}\n" for text, label in rows))
    weights = of.load(run).head.weight
    said = attempt(*longer, 60, *signal_in(1)).err
    assert "its training part differs; its validation part differs" in said
    assert torch.equal(of.load(run).head.weight, weights)
    assert best_figures(run)["accuracy"] == pytest.approx(1 - before["accuracy"])
    assert best_figures(run)["loss"] == pytest.approx(
        command("validate", run, "--json").json["loss"]
    )


def test_another_batch_size_keeps_the_share_of_the_epoch(tmp_path):
    flags = words(f"{PHOTOS} --data.batch_size 2 --trainer.max_epochs 1")
    attempt(*flags, "--out", tmp_path, *signal_in(3))
    said = command("fit", "--out", tmp_path, "--resume", "--data.batch_size", 1).err
    assert "data.batch_size was 2, not 1" in said
    assert "after batch 6" in said
    assert outcome(tmp_path)[0] == 3 + 2


def test_a_model_with_merged_adapters_gives_up_its_score_on_changed_data(tmp_path):
    photos, run = shutil.copytree(INPUTS / "photos", tmp_path / "photos"), tmp_path / "run"
    flags = words(f"{PHOTOS} --data.path {photos} --data.batch_size 2 --trainer.max_steps 1")
    command(*flags, "--out", tmp_path / "start")
    command(*flags, "--init", tmp_path / "start", "--model.lora", 2, "--out", run)
    for old, new in (("across", "x"), ("down", "across"), ("x", "down")):
        (photos / old).rename(photos / new)
    said = attempt("fit", "--out", run, "--resume", "--trainer.max_steps", 9, *signal_in(1)).err
    assert "the next validation replaces it" in said
    assert best_figures(run) == {}
