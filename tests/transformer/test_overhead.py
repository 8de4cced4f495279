"""What a pass does besides arithmetic: frames, casts, and reads that would wait for a GPU."""

import inspect
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from helpers import FIXED, MODES, gap, shaken
from torch.utils._python_dispatch import TorchDispatchMode

import odeformer as of

KEEP = torch.tensor([[1, 1, 1, 1, 1], [0, 1, 1, 1, 0]]).bool()
SOLVERS = [*map(of.Solver, FIXED), *[solver.replace(backend="native") for solver in MODES.values()]]


def decoder(solver, **settings):
    settings = {"causal": True, "cross_attention": True, "weight_sets": 2} | settings
    return shaken(of.ODETransformer(8, 2, 2, solver=solver.replace(steps=12), **settings))


@pytest.mark.parametrize(("mode", "most"), [("backprop", 7), ("checkpoint", 9), ("reversible", 10)])
def test_a_block_lies_few_of_our_frames_deep(mode, most):
    """A hook would make the block a user's, which takes another path. A profiler does not."""
    model, depths = of.ODETransformer(8, 2, 1, solver=MODES[mode]), []
    package, forward = str(Path(of.__file__).parent), type(model.blocks[0]).forward.__code__

    def count(frame, event, _):
        if event == "call" and frame.f_code is forward:
            depths.append(sum(each.filename.startswith(package) for each in inspect.stack(0)))

    sys.setprofile(count)
    try:
        model(torch.randn(1, 2, 8))
    finally:
        sys.setprofile(None)
    assert 0 < max(depths) <= most


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.reads, self.casts = 0, Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.__name__.startswith(("_local_scalar", "nonzero", "equal")):
            self.reads += args[0].dtype != torch.uint8  # the random state, which is on the host
        if func.__name__.startswith("_to_copy") and kwargs.get("dtype") == torch.bfloat16:
            self.casts[args[0].data_ptr()] += 1
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("solver", SOLVERS, ids=lambda s: f"{s.method}-{s.gradient}")
def test_a_solve_reads_its_checks_once_each_way(solver):
    model, x = decoder(solver, dropout=0.1), 4 * torch.randn(2, 5, 8)
    with Operators() as seen:
        solution = model.solve(x, KEEP, x, KEEP, kinetic=True)
        (solution.state.sum() + solution.kinetic).backward()
    assert seen.reads == (1 if solver.gradient == "backprop" else 2)


@pytest.mark.parametrize("mode", MODES)
def test_under_autocast_each_matrix_is_cast_once(mode):
    model, x = decoder(MODES[mode], sandwich=1), torch.randn(2, 5, 8)
    with Operators() as seen:
        with torch.autocast("cpu", torch.bfloat16):
            y = model(x, KEEP, x)
        y.sum().backward()
    assert {seen.casts[p.data_ptr()] for p in model.parameters() if p.ndim == 2} == {1}


@pytest.mark.parametrize("mode", ["backprop", "checkpoint", "reversible"])
def test_under_autocast_a_matrixs_gradient_is_summed_in_float32(mode):
    """In bfloat16, a sum of 400 like terms would be far off."""
    model, x = of.ODETransformer(8, 2, 1, zero_init=True), torch.randn(1, 2, 8)
    method, grads = "leapfrog" if mode == "reversible" else "euler", []
    model.solver = of.Solver(method, steps=400, gradient=mode)
    for low in (True, False):
        with torch.autocast("cpu", torch.bfloat16, low):
            loss = model(x).sum()
        grads.append(torch.autograd.grad(loss, model.blocks[0].mlp.down.weight)[0])
    assert gap(*grads) < 0.02
