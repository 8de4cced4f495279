"""Peak memory of a forward and backward pass against the number of steps, in each gradient mode.

python -m experiments.memory
"""

import argparse
from pathlib import Path

import torch

import odeformer as of
from experiments.measure import device_name, in_new_process, peak_megabytes
from experiments.tables import publish

STEPS = {
    of.Solver("euler", gradient="backprop"): (4, 16, 64),
    of.Solver("euler", gradient="checkpoint"): (4, 16, 64),
    of.Solver("euler", gradient="adjoint"): (4, 16, 64, 256),
    of.Solver("leapfrog", gradient="reversible"): (4, 16, 64, 256),
}
BATCH, TOKENS, DIM, HEADS, DEPTH = 16, 64, 192, 3, 4


def peaks(solver: of.Solver, device: str) -> tuple[float, float]:
    """After a pass on one token, which loads the code, and after the real one."""
    torch.manual_seed(0)
    model = of.ODETransformer(DIM, HEADS, DEPTH).to(device)
    found = []
    for size, steps in (((1, 1), 2), ((BATCH, TOKENS), solver.steps)):
        x = torch.randn(*size, DIM, device=device)
        model(x, solver=solver.replace(steps=steps)).square().mean().backward()
        found.append(peak_megabytes(device))
    return found[0], found[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device, rows = parser.parse_args().device, []
    for solver, counts in STEPS.items():
        for steps in counts:
            before, after = in_new_process(peaks, solver.replace(steps=steps), device)
            row = {"device": device_name(device), "gradient": solver.gradient, "steps": steps}
            rows.append(row | {"peak_mb": after, "added_mb": after - before})
    publish(Path(__file__).with_name(f"{device}.csv"), rows)


if __name__ == "__main__":
    main()
