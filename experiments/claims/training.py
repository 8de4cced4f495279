"""Tuning and training one contender through the command, with every run kept for a resume."""

import hashlib
import json
import math
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

import odeformer as of
from experiments.run import odeformer
from experiments.tables import Row
from odeformer.files.safe import write_text
from odeformer.transformer.saving import read_notes

SEEDS = (0, 1, 2)


@dataclass(frozen=True)
class Contender:
    part: str
    name: str
    config: Path
    flags: list[str]
    rates: list[float]
    data: Path
    runs: Path

    @property
    def settings(self) -> dict[str, Any]:
        return yaml.safe_load(self.config.read_bytes())

    def folder(self, rate: float, seed: int) -> Path:
        """Named by what it trains, so that studies share their controls."""
        key = hashlib.sha256(repr((self.settings, self.flags)).encode()).hexdigest()[:8]
        return self.runs / f"{self.part}-{key}" / f"rate-{rate}-seed-{seed}"

    @property
    def data_flags(self) -> list[str]:
        return ["--data", self.settings["data"]["class_path"], "--data.path", str(self.data)]

    def fit(self, run: object, *flags: object) -> None:
        given = ["--data.path", self.data, "--trainer.enable_progress_bar", "false", *flags]
        odeformer("fit", "--config", self.config, *self.flags, *given, "--out", run, "--resume")


def tune_and_train(contender: Contender) -> list[Row]:
    """A row for each run. The first seed's validation loss picks the rate for all seeds.

    Of the four rates it tries the middle two, and then the one beyond the better of those.
    """
    lowest, low, high, highest = contender.rates
    trials = [_trained(contender, rate, SEEDS[0]) for rate in (low, high)]
    beyond = highest if _loss(trials[1]) < _loss(trials[0]) else lowest
    trials.append(_trained(contender, beyond, SEEDS[0]))
    best = min(trials, key=_loss)
    chosen = [best, *[_trained(contender, best["rate"], seed) for seed in SEEDS[1:]]]
    others = [row for row in trials if row is not best]
    return others + [row | _tested(contender, row) for row in chosen]


def _loss(row: Row) -> float:
    return row.get("val_loss", math.inf)


def _trained(contender: Contender, rate: float, seed: int) -> Row:
    run = contender.folder(rate, seed)
    if not (done := run / "trained.json").exists():
        os.environ["ODEFORMER_TRACEBACK"] = "1"  # to tell a run that diverged from a mistake
        start = time.process_time()
        try:
            contender.fit(run, "--model.lr", rate, "--seed_everything", seed)
            validation = json.loads(read_notes(run)["validation"])
            figures = {f"val_{name}": validation[name] for name in validation if name != "nfe"}
            figures["parameters"] = sum(weight.numel() for weight in of.load(run).parameters())
        except of.SolveError:
            figures = {"diverged": True}
        write_text(done, json.dumps({"cpu_seconds": time.process_time() - start, **figures}))
    named = {"part": contender.part, "contender": contender.name, "rate": rate, "seed": seed}
    return named | json.loads(done.read_bytes())


def _tested(contender: Contender, row: Row) -> Row:
    run = contender.folder(row["rate"], row["seed"])
    if row.get("diverged"):
        return {"chosen": True}
    if not (done := run / "tested.json").exists():
        limit = contender.settings["trainer"].get("limit_test_batches", 1.0)
        flags = [*contender.data_flags, "--trainer.limit_test_batches", limit]
        write_text(done, odeformer("test", run, "--json", *flags))
    return {"chosen": True, **json.loads(done.read_bytes())}
