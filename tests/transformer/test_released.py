"""Outputs and gradients that earlier releases gave, from weights that they stored."""

from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import torch
from helpers import BLOCKS, MODES, gap

import odeformer as of

STORED = Path(__file__).parents[1] / "stored" / "blocks.safetensors"
KEEP = torch.tensor([[1, 1, 1, 1], [0, 1, 1, 0]]).bool()
SOLVERS = {name: solver.replace(steps=4) for name, solver in MODES.items()}
SOLVERS["adjoint"] = SOLVERS.pop("backsolve")  # by the name that it is stored under
SOLVERS["adaptive"] = of.Solver("dopri5", gradient="backsolve")
CASES = [
    (block, basis, mode)
    for block in BLOCKS
    for basis in ("piecewise", "smooth")
    for mode in SOLVERS
    if "sas" not in block or mode in ("backprop", "checkpoint")
    if basis == "piecewise" or block == "parallel"
]


def build(block, basis="piecewise"):
    settings = {"weight_sets": 2, "sandwich": 1, "causal": True, "cross_attention": True}
    return of.ODETransformer(4, 2, 2, block=block, basis=basis, mlp_ratio=1, **settings).double()


def results(model, mode, x, context):
    model.solver = SOLVERS[mode]
    x, context = x.double().requires_grad_(), context.double().requires_grad_()
    solve = partial(model.solve, x, KEEP, context, KEEP.flip(0))
    solution = solve(times=[0.7, 1.5], kinetic=mode != "adaptive")
    kinetic = solve(kinetic=True).kinetic if mode == "adaptive" else solution.kinetic
    outputs = [solution.state, solution.path, kinetic]
    loss = sum(output.sin().sum() for output in outputs)
    grads = torch.autograd.grad(loss, [x, context, *model.parameters()])
    return [torch.cat([t.detach().flatten() for t in part]).float() for part in (outputs, grads)]


@pytest.mark.parametrize(("block", "basis", "mode"), CASES)
def test_each_block_and_mode_gives_what_it_gave(block, basis, mode):
    stored, model = safetensors.torch.load_file(STORED), build(block, basis)
    sizes = [weight.numel() for weight in model.parameters()]
    for weight, values in zip(model.parameters(), stored[block].split(sizes), strict=True):
        weight.data.copy_(values.view_as(weight))
    outputs, grads = results(model, mode, stored["x"], stored["context"])
    assert gap(outputs, stored[f"{block} {basis} {mode} outputs"]) < 1e-6
    assert gap(grads, stored[f"{block} {basis} {mode} gradients"]) < 1e-6
