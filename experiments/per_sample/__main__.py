"""A step size for each sample, against torchdiffeq and torchode at equal error.

    pip install torchode
    python -m experiments.per_sample

Each contender solves the same systems at several tolerances. Its time at a given error is read
off that curve.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torchdiffeq
import torchode
from torch import Tensor

import odeformer as of
from experiments.measure import device_name, interleaved
from experiments.per_sample.charges import Charges, coulomb, learned_law, systems
from experiments.tables import Row, publish

HERE, END, ROUNDS = Path(__file__).parent, 3.0, 3
ERRORS = 1e-2, 1e-3  # of the worst twentieth of the systems, at which the times are compared
Contender = Callable[[Charges, Tensor, Tensor, float], Tensor]


def ours(per_sample: bool, field: Charges, x: Tensor, charges: Tensor, tolerance: float) -> Tensor:
    solver = of.Solver("dopri5", rtol=tolerance, atol=tolerance, max_nfe=10**6)
    return of.solve(field, x, 0, END, solver.replace(per_sample=per_sample), args=(charges,)).state


def by_torchdiffeq(field: Charges, x: Tensor, charges: Tensor, tolerance: float) -> Tensor:
    ends = torch.tensor([0, END])
    f = partial(field, charges=charges)
    return torchdiffeq.odeint(f, x, ends, rtol=tolerance, atol=tolerance, method="dopri5")[-1]


def by_torchode(field: Charges, x: Tensor, charges: Tensor, tolerance: float) -> Tensor:
    term = torchode.ODETerm(lambda t, flat: field(t, flat.view_as(x), charges).flatten(1))
    controller = torchode.IntegralController(tolerance, tolerance, term=term)
    start, end = x.new_zeros(len(x)), x.new_full((len(x),), END)
    problem = torchode.InitialValueProblem(x.flatten(1), start, end)
    solution = torchode.AutoDiffAdjoint(torchode.Dopri5(term), controller).solve(problem)
    return solution.ys[:, -1].view_as(x)


CONTENDERS: dict[str, tuple[Contender, list[float]]] = {
    "per_sample": (partial(ours, True), [1e-3, 1e-4, 1e-5, 1e-6]),
    "one step size": (partial(ours, False), [1e-2, 1e-3, 1e-4, 1e-5]),
    "torchdiffeq": (by_torchdiffeq, [1e-4, 1e-5, 1e-6, 1e-7]),
    "torchode": (by_torchode, [1e-4, 1e-5, 1e-6, 1e-7]),
}


@torch.no_grad()
def measure(name: str, field: Charges) -> list[Row]:
    x, charges = systems(256)
    truth = ours(True, field.double(), x.double(), charges.double(), 1e-10).float()
    field.float()
    rows, works = [], {}
    for contender, (solve, tolerances) in CONTENDERS.items():
        for tolerance in tolerances:
            works[len(rows)] = work = partial(solve, field, x, charges, tolerance)
            field.evaluations = 0
            errors = (work() - truth)[..., :3].square().mean((1, 2)).sqrt()
            row = {"field": name, "contender": contender, "tolerance": tolerance}
            row["nfe"] = field.evaluations / len(x)
            row["median_error"], row["error"] = errors.quantile(torch.tensor([0.5, 0.95])).tolist()
            rows.append(row)
    seconds = interleaved(works, ROUNDS, time.process_time)
    return [row | {"seconds": float(np.median(seconds[n]))} for n, row in enumerate(rows)]


def at_equal_error(rows: list[Row], error: float) -> list[Row]:
    def read(contender: str, column: str) -> float:
        curve = sorted((row["error"], row[column]) for row in rows if row["contender"] == contender)
        return float(np.exp(np.interp(np.log(error), *np.log(curve).T, np.nan, np.nan)))

    shared = {"field": rows[0]["field"], "error": error}
    return [
        shared
        | {"contender": name, "nfe": read(name, "nfe"), "seconds": read(name, "seconds")}
        | {"per_sample_takes": read("per_sample", "seconds") / read(name, "seconds")}
        for name in CONTENDERS
    ]


if __name__ == "__main__":
    torch.set_num_threads(1)
    fields = {"learned": Charges(learned_law()), "formula": Charges(coulomb)}
    curves = [measure(name, field) for name, field in fields.items()]
    publish(HERE / "curves.csv", [row for rows in curves for row in rows])
    results = [
        row | {"processor": device_name("cpu")}
        for rows in curves
        for error in ERRORS
        for row in at_equal_error(rows, error)
    ]
    publish(HERE / "results.csv", results)
