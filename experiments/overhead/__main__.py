"""Where the training time of `odeformer fit` goes, from its first update to its last.

python -m experiments.overhead --fashion data --text input.txt
"""

import argparse
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from lightning.pytorch.loops.fit_loop import _FitLoop

import odeformer as of
from experiments.measure import device_name
from experiments.run import HERE, odeformer
from experiments.tables import Row, publish
from odeformer.training.muon import Muon
from odeformer.training.watch import GradientWatch

PARTS = [
    ("all", _FitLoop, "advance"),
    ("watch", GradientWatch, "on_train_batch_start"),
    ("model", of.Task, "figures"),
    ("model", torch.Tensor, "backward"),
    ("optimiser", of.Task, "configure_gradient_clipping"),
    ("optimiser", import_module("torch.optim.adam"), "adam"),
    ("optimiser", Muon, "_muon"),  # not `step`, which runs the model too
    ("optimiser", Muon, "_adamw"),
]


def shares(*flags: object) -> Row:
    seconds: Counter[str] = Counter()
    running: list[str] = []

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **named: Any) -> Any:
            running.append(name)
            start = time.perf_counter()
            result = function(*arguments, **named)
            running.pop()
            if "watch" not in running:
                seconds[name] += time.perf_counter() - start
            return result

        return call

    with ExitStack() as stack:
        for name, owner, method in PARTS:
            stack.enter_context(patch.object(owner, method, timed(name, getattr(owner, method))))
        out = stack.enter_context(tempfile.TemporaryDirectory())
        odeformer("fit", *flags, "--trainer.accelerator", "cpu", "--out", out)
    total = seconds.pop("all")
    seconds["data_logging_lightning"] = total - seconds.total()
    return {"seconds": total} | {name: part / total for name, part in sorted(seconds.items())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fashion", default="data", help="the folder of Fashion-MNIST")
    parser.add_argument("--text", required=True, help="Tiny Shakespeare")
    options = parser.parse_args()
    short = ["--trainer.max_steps", 200, "--trainer.limit_val_batches", 20]
    fashion = ["--config", HERE / "fashion_mnist/config.yaml", "--data.path", options.fashion]
    text = ["--config", HERE / "shakespeare/config.yaml", "--data.path", options.text]
    digits = ["--model", "ImageClassification", "--data", "Digits", "--model.solver.method", "rk4"]
    digits += ["--model.activation", "gelu", "--model.optimizer", "adamw", "--model.lr", "0.002"]
    digits += ["--model.schedule", "cosine"]
    jobs = {
        "Fashion-MNIST": fashion,
        "Tiny Shakespeare": text,
        "digits, adjoint": [*digits, "--model.solver.gradient", "adjoint"],
    }
    machine: Row = {"device": device_name("cpu")}
    rows = [machine | {"job": name} | shares(*flags, *short) for name, flags in jobs.items()]
    publish(Path(__file__).with_name("results.csv"), rows)


if __name__ == "__main__":
    main()
