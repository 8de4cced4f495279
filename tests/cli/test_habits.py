import io
import re
from contextlib import redirect_stderr

import pytest
from helpers import command
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from odeformer.cli import progress
from odeformer.cli.main import main
from odeformer.runs.folder import Folder
from odeformer.tasks.table import TASKS


class Terminal(io.StringIO):
    def isatty(self):
        return True


def logged(run, name):
    return [float(row[name]) for row in Folder(run).metrics() if row.get(name)]


def test_the_short_help_fits_a_terminal_and_names_only_what_exists():
    short = command("fit", "--help").out
    assert max(map(len, short.splitlines())) <= 80
    for task, entry in TASKS.items():
        assert re.search(rf"^  {task} +{', '.join(entry.data)}$", short, re.M)
    asked = [["--help_all"], ["--model.help", "LanguageModeling"], ["--data.help", "TextCorpus"]]
    whole = "".join(command("fit", *words).out for words in asked).replace("init_args.", "")
    assert "--trainer.accumulate_grad_batches" in whole
    for flag in set(re.findall(r"^  (--\w+(?:\.\w+)?)", short, re.M)) - {"--help_all"}:
        assert re.search(rf"{flag}\b", whole), flag


def test_a_log_file_gets_a_few_plain_lines(on_photos, tmp_path, monkeypatch):
    said = command(*on_photos, "--trainer.max_steps", 6, "--out", tmp_path / "a").err
    assert not set(said) & set("\r\x1b|")
    (line,) = [line for line in said.splitlines() if line.startswith("Update")]
    assert line.startswith("Update 6/6, ")
    assert line.endswith(f"val accuracy {logged(tmp_path / 'a', 'val/accuracy')[-1]:.4g}")

    monkeypatch.setattr(progress, "_LINE_SECONDS", 0)
    said = command("fit", "--out", tmp_path / "a", "--resume", "--trainer.max_steps", 8).err
    assert re.findall(r"^Update (\d)/8", said, re.M) == ["7", "8", "8"]


def test_a_terminal_gets_one_bar_within_80_columns(on_photos, tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "_BAR_SECONDS", 0)
    with redirect_stderr(Terminal()) as screen:
        assert not main([*map(str, on_photos), "--trainer.max_epochs=2", f"--out={tmp_path}"])
    (line,) = [line for line in screen.getvalue().split("\n") if "\r" in line]
    frames = line.split("\r")
    assert max(map(len, frames)) <= 80
    assert any("validating 1/" in frame for frame in frames)
    assert re.fullmatch(r"Update (\d+)/\1 \|.+\| \S+, loss \S+, val accuracy \S+ *", frames[-1])


def test_early_stopping_says_so_and_tensorboard_gets_the_figures(on_photos, tmp_path):
    flags = f"""--trainer.logger TensorBoardLogger --trainer.logger.save_dir {tmp_path}
    --trainer.callbacks EarlyStopping --trainer.callbacks.monitor val/loss
    --trainer.callbacks.patience 2 --trainer.callbacks.min_delta 10 --trainer.max_steps 50
    --trainer.val_check_interval 3 --trainer.check_val_every_n_epoch null"""
    said = command(*on_photos, *flags.split(), "--out", tmp_path / "run").err
    assert "Stopped early, after 9 updates: val/loss had not improved in 2" in said
    events = EventAccumulator(str(tmp_path / "lightning_logs/version_0")).Reload()
    shown = [event.value for event in events.Scalars("val/loss")]
    assert shown == pytest.approx(logged(tmp_path / "run", "val/loss"))
