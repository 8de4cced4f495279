"""The processor time that training takes on one thread, without its validations.

    python -m experiments.pace shakespeare --data.path input.txt

This times an update of each contender, for `pace.csv` in the study. The contenders that get equal
time take their number of updates from there.

    python -m experiments.pace shakespeare --loss 1.88 --data.path input.txt

This races the defaults against the classic settings to a validation loss, for `race.csv`.
"""

import argparse
import tempfile
import time
from typing import Any, ClassVar

import lightning
import torch

from experiments.measure import device_name
from experiments.run import HERE, contenders_of, odeformer
from experiments.tables import Row, publish

_WARM, _TIMED, _ROUNDS = 4, 16, 2


class Clock(lightning.Callback):
    """Times each update, and ends the run at a validation loss of `goal`."""

    seconds: ClassVar[list[float]] = []
    losses: ClassVar[list[float]] = []

    def __init__(self, goal: float = 0.0) -> None:
        self.goal = goal

    def on_train_batch_start(self, *_: Any) -> None:
        self._start = time.process_time()

    def on_train_batch_end(self, *_: Any) -> None:
        self.seconds.append(time.process_time() - self._start)

    def on_validation_end(self, trainer: lightning.Trainer, _: Any) -> None:
        self.losses.append(float(trainer.callback_metrics["val/loss"]))
        trainer.should_stop |= self.losses[-1] <= self.goal


def timed(words: list[object], goal: float = 0.0) -> list[float]:
    from experiments.pace import Clock  # the class that `fit` imports, even if this is __main__

    Clock.seconds.clear()
    clock = f"[{{class_path: experiments.pace.Clock, init_args: {{goal: {goal}}}}}]"
    with tempfile.TemporaryDirectory() as out:
        quiet = ["--trainer.accelerator", "cpu", "--trainer.enable_progress_bar", "false"]
        odeformer("fit", *words, *quiet, "--trainer.callbacks", clock, "--out", out)
    if goal and Clock.losses[-1] > goal:
        raise SystemExit(f"The run ended at a loss of {Clock.losses[-1]:.3f}.")
    return list(Clock.seconds)


def paces(contenders: dict[str, list[object]]) -> list[Row]:
    short = ["--trainer.max_steps", _WARM + _TIMED, "--trainer.limit_val_batches", 1]
    short += ["--trainer.val_check_interval", _WARM + _TIMED]
    seconds: dict[str, list[float]] = {name: [] for name in contenders if "equal" not in name}
    for name in _ROUNDS * list(seconds):
        seconds[name] += timed([*contenders[name], *short])[_WARM:]
    return [{"contender": n, "ms": 1000 * sum(each) / len(each)} for n, each in seconds.items()]


def race(contenders: dict[str, list[object]], loss: float) -> list[Row]:
    rows = []
    for recipe, name in {"classic": "ode-classic", "recommended": "ode"}.items():
        seconds = timed([*contenders[name], "--trainer.val_check_interval", 100], loss)
        rows.append(
            {"recipe": recipe, "loss": loss, "updates": len(seconds), "seconds": sum(seconds)}
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("study")
    parser.add_argument("--loss", type=float, help="race to this validation loss")
    arguments, flags = parser.parse_known_args()
    torch.set_num_threads(1)
    study, loss = HERE / arguments.study, arguments.loss
    contenders = {name: [*words, *flags] for name, words in contenders_of(study).items()}
    rows = paces(contenders) if loss is None else race(contenders, loss)
    processor = {"processor": device_name("cpu")}
    publish(study / ("pace.csv" if loss is None else "race.csv"), [row | processor for row in rows])


if __name__ == "__main__":
    main()
