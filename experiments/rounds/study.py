"""Rounds against ordinary layers on Sudoku, at equal time and with the same search of the rate.

python -m experiments.rounds.study --hard FOLDER --easy FILE [--seconds 30] [--jobs 1]
"""

import argparse
import csv
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import lightning
import torch

import odeformer as of
from odeformer.training.optimizing import rate

_LAYERS = {"block": "sequential", "time_conditioning": False}
# One pass cannot come to rest, so no contender is asked to.
_RESTLESS: dict[str, Any] = {"settle": None, "doubts": None, "hold": 0, "jitter": 0}
_RESTLESS |= {"test_rounds": 64, "time_conditioning": True, "zero_init": False, "verify": False}
_ONCE = {"rounds": 1, "test_rounds": 1}
CONTENDERS: dict[str, dict[str, Any]] = {
    "a shared field, in rounds": {},
    "a shared field, one solve": {"depth": 8, **_ONCE},
    "ordinary layers, in rounds": {"weight_sets": 4, **_LAYERS},
    "ordinary layers, one pass": {"depth": 8, "weight_sets": 8, **_LAYERS, **_ONCE},
    # As many layers in all as the others in rounds get.
    "one Pre-LN layer, in rounds": {"depth": 1, "rounds": 64, "test_rounds": 256, **_LAYERS},
}
_QUIET: dict[str, Any] = {"logger": False, "enable_checkpointing": False, "devices": 1}
_QUIET |= {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


class ByTheClock(lightning.Callback):
    """The linear schedule over the process's own time, which other programs do not use up."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def on_train_start(self, *_: Any) -> None:
        self.start = time.process_time()

    def on_train_batch_start(self, trainer: lightning.Trainer, task: Any, *_: Any) -> None:
        done = (time.process_time() - self.start) / self.seconds
        for group in trainer.optimizers[0].param_groups:
            group["lr"] = task.lr * rate("linear", task.warmup, 1000, round(1000 * done))
        trainer.should_stop = done >= 1


def _accuracy(task: Any, loader: Any) -> dict[str, float]:
    (figures,) = lightning.Trainer(**_QUIET).test(task, loader, verbose=False)
    return {name: figures[f"test/{name}"] for name in ("accuracy", "cell_accuracy")}


def train(arguments: Any, name: str, lr: float) -> dict[str, Any]:
    """Validation has generated puzzles with 36 clues, since few of the hard ones get solved."""
    torch.set_num_threads(1)
    torch.manual_seed(arguments.seed)
    data = of.Sudoku(arguments.hard, boxes=arguments.boxes)
    task = of.Reasoning(**data.describe(), lr=lr, **_RESTLESS | CONTENDERS[name])
    clock = ByTheClock(arguments.seconds)
    trainer = lightning.Trainer(max_epochs=-1, callbacks=[clock], **_QUIET)
    trainer.fit(task, data.train_dataloader())
    weights = sum(weight.numel() for weight in task.parameters())
    scores = _accuracy(task, of.Sudoku(count=1).val_dataloader())
    row = {"model": name, "parameters": weights, "lr": lr, "updates": trainer.global_step}
    row |= {f"val_{figure}": round(value, 4) for figure, value in scores.items()}
    print(row, flush=True)
    task.model.save_pretrained(_folder(arguments, row))
    return row


def test(arguments: Any, row: dict[str, Any]) -> dict[str, Any]:
    torch.set_num_threads(1)
    task = of.Reasoning.from_model(of.load(_folder(arguments, row)))
    easy, hard = of.Sudoku(arguments.easy), of.Sudoku(arguments.hard)
    loaders = {"easy": easy.in_order(easy.encoded(easy.found["train"]))}  # a lone file, whole
    loaders["hard"] = hard.test_dataloader()
    row |= {name: round(_accuracy(task, one)["accuracy"], 4) for name, one in loaders.items()}
    print(row, flush=True)
    return row


def _folder(arguments: Any, row: dict[str, Any]) -> Path:
    return arguments.runs / f"{list(CONTENDERS).index(row['model'])}-{row['lr']}"


def _write(path: Path, rows: list[dict[str, Any]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--hard", required=True, help="a folder with train, valid and test tables")
    add("--easy", required=True, help="a table of test puzzles")
    add("--seconds", type=float, default=30, help="of one thread, for each training")
    add("--rates", type=float, nargs="+", default=[2e-3, 6e-3])
    add("--boxes", action=argparse.BooleanOptionalAction, default=True)
    add("--seed", type=int, default=0)
    add("--jobs", type=int, default=1)
    add("--runs", type=Path, default=Path("runs/rounds"))
    add("--out", type=Path, default=Path(__file__).parent)
    arguments = parser.parse_args()
    names, rates = zip(*[(name, lr) for name in CONTENDERS for lr in arguments.rates], strict=True)
    with ProcessPoolExecutor(arguments.jobs, get_context("spawn")) as pool:
        rows = list(pool.map(partial(train, arguments), names, rates))
        _write(arguments.out / "search.csv", rows)
        ranked = sorted(rows, key=lambda row: (row["val_accuracy"], row["val_cell_accuracy"]))
        best = {row["model"]: row for row in ranked}
        tested = pool.map(partial(test, arguments), [best[name] for name in CONTENDERS])
        _write(arguments.out / "study.csv", list(tested))


if __name__ == "__main__":
    main()
