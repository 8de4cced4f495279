"""Train and test on each table: the ODE with no settings, and a control for as long.

python -m experiments.series DATA ett tanks
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import odeformer as of
from experiments.series import controls
from experiments.series.cases import CASES, Case, Settings
from experiments.tables import Row, read_rows, write_rows

RATES = (1e-3, 3e-3, 1e-2)  # that a control tries with the first seed
_PACED = 250  # updates, with the validation that follows them


class Study:
    def __init__(self, name: str, folder: Path, scratch: Path) -> None:
        self.case: Case = CASES[name]
        self.folder, self.scratch, self.data = folder, scratch, self.case.data(folder, scratch)
        self.results = Path(__file__).parent / "results" / f"{name}.csv"

    def fit(self, task: Any, model: Settings, seed: int, updates: int = 0) -> tuple[of.Run, float]:
        """With the seconds of processor time, from reading the table to storing the model."""
        start = time.process_time()
        config = {
            "seed_everything": seed,
            "model": {"class_path": task, "init_args": model},
            "data": {"class_path": "Series", "init_args": self.data},
            "trainer": {"enable_progress_bar": False} | ({"max_steps": updates} if updates else {}),
        }
        return of.fit(config, tempfile.mkdtemp(dir=self.scratch)), time.process_time() - start

    def record(self, row: Row, run: of.Run, tested: bool = True) -> None:
        row["validation"] = run.best()[run.task.metric]
        if tested:
            scores = run.score("test") | run.task.details.get("baselines", {})
            row |= {name: value for name, value in scores.items() if name != "loss"}
            row |= self.case.score(run.task.model.eval(), self.folder)
        write_rows(self.results, [*read_rows(self.results), row])

    def ode(self, seeds: list[int]) -> None:
        for seed in seeds:
            run, seconds = self.fit(self.case.task, self.case.model, seed)
            state = getattr(run.task.model.config, "state", "")
            self.record({"model": "ode", "seed": seed, "seconds": seconds, "state": state}, run)

    def control(self, seeds: list[int]) -> None:
        """It makes as many updates as fit into the ODE's mean time, trials included."""
        name, settings = self.case.control, self.case.control_model
        if name is None:
            return
        task = getattr(controls, name)
        times = [float(row["seconds"]) for row in read_rows(self.results) if row["model"] == "ode"]
        _, one, more = (self.fit(task, settings, 0, count)[1] for count in (1, 1, 1 + _PACED))
        updates = round(_PACED * (sum(times) / len(times) - one) / (more - one))

        def trained(seed: int, lr: float) -> tuple[Row, of.Run]:
            run, seconds = self.fit(task, settings | {"lr": lr}, seed, updates)
            row = {"model": name, "seed": seed, "seconds": seconds, "updates": updates, "lr": lr}
            return row, run

        tried = [trained(seeds[0], lr) for lr in RATES]
        best, _ = min(tried, key=lambda pair: pair[1].best()[pair[1].task.metric])
        for row, run in tried:
            self.record(row, run, tested=row is best)
        for seed in seeds[1:]:
            self.record(*trained(seed, best["lr"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with icu, ett, tanks and darts in it")
    parser.add_argument("names", nargs="+", choices=CASES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument(
        "--only", choices=["ode", "control"], help="the control needs the ODE's rows"
    )
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as scratch:
            study = Study(name, arguments.folder, Path(scratch))
            if arguments.only != "control":
                study.results.unlink(missing_ok=True)
                study.ode(arguments.seeds)
            if arguments.only != "ode":
                study.control(arguments.seeds)


if __name__ == "__main__":
    main()
