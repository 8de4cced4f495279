"""A run that is stopped and resumed is the run that was not stopped, bit for bit."""

import shutil
import signal
from pathlib import Path

import pytest
import torch
from cli.stops import outcome, signal_in
from helpers import attempt, command, refusal, write_table

import odeformer as of
from odeformer.files import safe as files
from odeformer.runs import checkpoints
from odeformer.runs.log import Plot
from odeformer.training import loader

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
    monkeypatch.setattr(loader, "_SORTED_TOGETHER", 3)  # so that these epochs have several
    monkeypatch.setattr(Plot, "draw", lambda *_: None)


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


def test_a_run_may_change_its_workers_at_a_resume(tmp_path):
    flags, run = words(RUNS["images"]), tmp_path / "run"
    command(*flags, "--out", tmp_path / "whole")
    resumed = stopped_twice([*flags, "--data.workers", 2], run, ["--data.workers", 1])
    assert resumed == outcome(tmp_path / "whole")
    assert "workers" not in (run / "config.yaml").read_text("utf-8")


@pytest.mark.parametrize(("name", "workers"), [("Own", 0), ("Own", 1), ("Streamed", 0)])
def test_a_users_own_loader_resumes_exactly(name, workers, tmp_path):
    own = ["--data", f"cli.stops.{name}"]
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
    monkeypatch.setattr(checkpoints, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "_CHECKPOINT_SHARE", float("inf"))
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


def test_a_resume_on_changed_data_is_refused_and_on_moved_data_is_not(tmp_path):
    table, run = write_table(tmp_path / "table.csv"), tmp_path / "run"
    command(*words(f"{TABLE} --data.path {table} --trainer.max_steps 1"), "--out", run)
    longer = ["fit", "--out", run, "--resume", "--trainer.max_steps", 2]
    moved = table.rename(tmp_path / "moved.csv")
    command(*longer, "--data.path", moved)
    before, rows = outcome(run), moved.read_text()
    assert "data.vocab_size was 8000, not 9" in refusal(*longer, "--data.vocab_size", 9)
    assert "the seed" in refusal(*longer, "--seed_everything", 5)
    for changed in (rows + "dog dog,dog\n", rows.replace("dog,dog", "dog,other"), rows + "a,b\n"):
        moved.write_text(changed)
        assert f"--init {run}" in refusal(*longer)
    assert outcome(run) == before


def test_a_resume_keeps_what_sweep_stored(tmp_path):
    command(*words(RUNS["rounds"]), "--trainer.max_steps", 1, "--out", tmp_path)
    pick = ["--methods", "midpoint", "--steps", 1, "--rounds", 3, "--confidence", 0.5]
    command("sweep", tmp_path, *pick, "--max_nfe", 99, "--store")
    command("fit", "--out", tmp_path, "--resume", "--trainer.max_steps", 9)
    model = of.load(tmp_path)
    assert outcome(tmp_path)[2]["step"] == "9"
    assert (model.solver.method, model.config.test_rounds) == ("midpoint", 3)
    assert model.config.confidence == 0.5


def test_a_kill_after_any_file_leaves_a_run_that_resumes(tmp_path, monkeypatch):
    move, run = files._move, tmp_path / "run"

    def copying(scratch, path):
        if path.parent == run and not (copy := tmp_path / f"before-{path.name}").exists():
            shutil.copytree(run, copy)
        move(scratch, path)

    monkeypatch.setattr(files, "_move", copying)
    flags = [*words(RUNS["table"]), "--trainer.max_steps", 1]
    command(*flags, "--out", run)
    killed = list(tmp_path.glob("before-*"))
    assert len(killed) == 8
    for copy in killed:
        command(*flags, "--out", copy, "--resume")
        assert outcome(copy) == outcome(run), copy.name
        assert {path.name for path in copy.iterdir()} == {path.name for path in run.iterdir()}


def test_another_batch_size_keeps_the_share_of_the_epoch(tmp_path):
    flags = words(f"{PHOTOS} --data.batch_size 2 --trainer.max_epochs 1")
    attempt(*flags, "--out", tmp_path, *signal_in(3))
    said = command("fit", "--out", tmp_path, "--resume", "--data.batch_size", 1).err
    assert "after batch 6" in said
    assert outcome(tmp_path)[0] == 3 + 2
