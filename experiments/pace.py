"""The processor time that training takes on one thread, without its validations.

    python -m experiments.pace shakespeare --data.path input.txt

This times an update of each contender, for `pace.csv` in the study. The contenders that get equal
time take their number of updates from there.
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
    """Times each update."""

    seconds: ClassVar[list[float]] = []

    def on_train_batch_start(self, *_: Any) -> None:
        self._start = time.process_time()

    def on_train_batch_end(self, *_: Any) -> None:
        self.seconds.append(time.process_time() - self._start)


def timed(words: list[object]) -> list[float]:
    from experiments.pace import Clock  # the class that `fit` imports, even if this is __main__

    Clock.seconds.clear()
    with tempfile.TemporaryDirectory() as out:
        quiet = ["--trainer.accelerator", "cpu", "--trainer.enable_progress_bar", "false"]
        odeformer(
            "fit", *words, *quiet, "--trainer.callbacks", "experiments.pace.Clock", "--out", out
        )
    return list(Clock.seconds)


def paces(contenders: dict[str, list[object]]) -> list[Row]:
    short = ["--trainer.max_steps", _WARM + _TIMED, "--trainer.limit_val_batches", 1]
    short += ["--trainer.val_check_interval", _WARM + _TIMED]
    seconds: dict[str, list[float]] = {name: [] for name in contenders if "equal" not in name}
    for name in _ROUNDS * list(seconds):
        seconds[name] += timed([*contenders[name], *short])[_WARM:]
    return [{"contender": n, "ms": 1000 * sum(each) / len(each)} for n, each in seconds.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("study")
    arguments, flags = parser.parse_known_args()
    torch.set_num_threads(1)
    study = HERE / arguments.study
    contenders = {name: [*words, *flags] for name, words in contenders_of(study).items()}
    processor = {"processor": device_name("cpu")}
    publish(study / "pace.csv", [row | processor for row in paces(contenders)])


if __name__ == "__main__":
    main()
