"""Compilation changes no result. The real code generator is slow, so few tests use it."""

import copy
import shutil

import pytest
import torch
from helpers import MODES, gap, shaken
from torch._dynamo.testing import CompileCounterWithBackend

import odeformer as of

KEEP = torch.tensor([[1, 1, 1, 1, 1], [0, 1, 1, 1, 0]]).bool()
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")


@pytest.fixture(autouse=True)
def no_earlier_graphs():
    torch.compiler.reset()


def decoder(**settings):
    settings = {"causal": True, "cross_attention": True, "weight_sets": 2} | settings
    return shaken(of.ODETransformer(8, 2, 2, **settings), 0.2)


def run(model, solver, call=None, autocast=False):
    torch.manual_seed(1)
    x, context = (torch.randn(2, 5, 8, requires_grad=True) for _ in range(2))
    model.solver = solver
    with torch.autocast("cpu", torch.bfloat16, autocast):
        y = (model if call is None else call)(x, KEEP, context, KEEP.flip(1))
    return [y, *torch.autograd.grad(y[KEEP].sin().sum(), [x, context, *model.parameters()])]


@needs_compiler
@pytest.mark.parametrize("autocast", [False, True])
def test_generated_code_gives_each_modes_gradient_and_rebuilds_the_start_bit_for_bit(autocast):
    eager = decoder(dropout=0.2)
    model = copy.deepcopy(eager)
    model.compile()
    for solver in (MODES[mode].replace(steps=4) for mode in MODES):
        got, wanted = (run(m, solver, autocast=autocast) for m in (model, eager))
        assert gap(got, wanted) < (0.05 if autocast else 1e-3 if "leap" in solver.method else 1e-5)
    # The reversible pass raises unless it arrives at the very start.
    exact = [
        run(model, of.Solver("leapfrog", steps=64, gradient=mode), autocast=autocast)
        for mode in ("reversible", "checkpoint", "backprop")
    ]
    assert max(gap(got, exact[-1]) for got in exact) < 1e-5


@pytest.mark.parametrize("basis", ["piecewise", "smooth"])
@pytest.mark.parametrize("mode", MODES)
def test_a_new_step_count_compiles_nothing_again(mode, basis):
    eager, counter = decoder(basis=basis, dropout=0.1), CompileCounterWithBackend("aot_eager")
    model = copy.deepcopy(eager)
    model.compile(backend=counter, fullgraph=True)
    graphs = []
    for solver in (MODES[mode].replace(steps=steps) for steps in (2, 3, 7)):
        assert gap(run(model, solver), run(eager, solver)) < 1e-5
        graphs.append(counter.frame_count)
    assert graphs == [1, 1, 1]


@pytest.mark.parametrize(
    ("block", "solver"),
    [
        ("parallel", MODES["checkpoint"]),
        ("sequential", of.Solver("leapfrog")),
        ("macaron", of.Solver()),
        ("sas", of.Solver()),
        ("sas-p", of.Solver("heun2")),
    ],
)
def test_a_fixed_grid_compiles_into_one_graph(block, solver):
    model = decoder(block=block)
    wanted, nfe = run(model, solver), model.stats.nfe
    model.stats = of.Stats()
    whole = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert gap(run(model, solver, whole), wanted) < 1e-5
    assert model.stats.nfe == nfe


@pytest.mark.parametrize("name", ["ImageClassification", "LanguageModeling", "Translation"])
def test_a_tasks_model_compiles_into_one_graph(name):
    model = getattr(of, name)(5, 4, dim=8, heads=2, depth=1).model.eval()
    ids = torch.randint(5, (2, 4))
    inputs = {"ImageClassification": [torch.rand(2, 3, 4, 4)], "Translation": [ids, ids]}
    whole = torch.compile(model, fullgraph=True, backend="eager")
    assert gap(whole(*inputs.get(name, [ids])), model(*inputs.get(name, [ids]))) < 1e-5


@needs_compiler
def test_a_solve_that_no_graph_can_hold_runs_outside_it_or_says_so():
    model, solver = decoder(dropout=0.2), MODES["reversible"].replace(steps=4)
    with pytest.raises(Exception, match=r"call model\.compile\(\)"):
        run(model, solver, torch.compile(model, fullgraph=True, backend="eager"))
    torch.compiler.reset()
    assert gap(run(model, solver, torch.compile(model, backend="eager")), run(model, solver)) < 1e-3
    assert model.stats.nfe_backward == 4
