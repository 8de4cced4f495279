"""Every mode on whole transformers."""

import pytest
import torch
from helpers import BLOCKS, FIXED, MODES, gap, shaken
from hypothesis import given, strategies as st

import odeformer as of
from odeformer.diagnostics.memory import peak_bytes
from odeformer.transformer import blocks

pytestmark = pytest.mark.filterwarnings("ignore:Leapfrog's resolution")
KEEP = torch.tensor([[1, 1, 1, 1, 1], [0, 1, 1, 1, 0]]).bool()


def decoder(dtype=torch.float64, **settings):
    settings = {"dropout": 0.2, "causal": True, "cross_attention": True} | settings
    return shaken(of.ODETransformer(8, 2, 2, **settings), 0.2).to(dtype)


def run(model, solver, keep=KEEP, autocast=False):
    """The output, and the gradients in the input, the context and each parameter."""
    torch.manual_seed(1)
    dtype = next(model.parameters()).dtype
    x, context = (torch.randn(*keep.shape, 8, dtype=dtype, requires_grad=True) for _ in range(2))
    model.solver = solver
    with torch.autocast("cpu", torch.bfloat16, autocast):
        solution = model.solve(x, keep, context, keep.flip(1), kinetic=True)
    loss = solution.state[keep].sin().sum() + solution.kinetic
    return solution.state, torch.autograd.grad(loss, [x, context, *model.parameters()])


@pytest.mark.parametrize(
    ("method", "mode"),
    [("leapfrog", "checkpoint"), ("leapfrog", "reversible"), ("coupled", "reversible")],
)
@pytest.mark.parametrize("steps", [1, 2, 7, 128])
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.float64, 1e-10)])
def test_exact_modes_equal_backprop_in_every_tensor(method, mode, steps, dtype, bound):
    model = decoder(dtype, weight_sets=min(2, steps))
    wanted_output, wanted = run(model, of.Solver(method, steps=steps))
    output, got = run(model, of.Solver(method, steps=steps, gradient=mode))
    assert torch.equal(output, wanted_output)
    assert max(gap(a, b) for a, b in zip(got, wanted, strict=True) if b.any()) < bound


@given(
    block=st.sampled_from(BLOCKS),
    method=st.sampled_from(["euler", "heun3", "leapfrog", "coupled", "bosh3"]),
    steps=st.integers(2, 6),
    sets=st.integers(1, 2),
    basis=st.sampled_from(["piecewise", "smooth"]),
    sandwich=st.integers(0, 1),
    causal=st.booleans(),
    shape=st.tuples(st.integers(1, 3), st.integers(1, 6)),
    seed=st.integers(0, 999),
)
def test_exact_modes_equal_backprop_on_any_model(
    block, method, steps, sets, basis, sandwich, causal, shape, seed
):
    torch.manual_seed(seed)
    method = "midpoint" if method in ("leapfrog", "coupled") and "sas" in block else method
    model = decoder(block=block, weight_sets=sets, basis=basis, sandwich=sandwich, causal=causal)
    keep = torch.rand(shape) < 0.7
    keep[0, 0] = True
    solver = of.Solver(method, steps=None if method == "bosh3" else steps)
    mode = "checkpoint" if method == "bosh3" or seed % 3 == 0 else "adjoint"
    wanted = run(model, solver, keep)[1]
    assert gap(run(model, solver.replace(gradient=mode), keep)[1], wanted) < 1e-10


def train(model, loss, updates):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(updates):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


@pytest.mark.parametrize("block", blocks.BLOCKS)
def test_after_training_the_adjoint_equals_backprop_for_every_fixed_method(block):
    x, model = torch.randn(2, 4, 8).double(), of.ODETransformer(8, 2, 2, block=block).double()

    def loss():
        return (model(x) - 2 * x.roll(1, 2).sin()).square().mean()

    train(model, loss, 10)
    undone = [] if block in ("sas", "sas-p", "post-norm", "bounded") else ["leapfrog", "coupled"]
    for method in [*FIXED[:-1], *undone]:
        found = []
        for mode in ("adjoint", "backprop"):
            model.solver = of.Solver(method, steps=10, gradient=mode)  # more than its checkpoints
            found.append(torch.autograd.grad(loss(), list(model.parameters())))
        assert gap(*found) < 1e-10, method


@pytest.mark.parametrize("kind", ["images", "text"])
def test_after_training_the_adjoint_under_dopri5_is_within_five_percent(kind):
    shape = {"dim": 16, "heads": 2, "depth": 4}
    if kind == "images":
        model = of.ImageClassification(4, 8, 1, **shape).model
        inputs, targets = torch.rand(8, 1, 8, 8), torch.randint(4, (8,))
    else:
        model = of.LanguageModeling(12, 8, **shape).model
        inputs, targets = torch.randint(12, (2, 4, 8))

    def loss():
        return torch.nn.functional.cross_entropy(model(inputs).movedim(-1, 1), targets)

    start, found = loss().item(), []
    train(model, loss, 30)
    assert loss() < start / 2
    for mode in ("adjoint", "backprop"):
        model.solver = of.Solver("dopri5", gradient=mode)
        found.append(torch.autograd.grad(loss(), list(model.encoder.parameters())))
    assert gap(*found) < 0.05


@pytest.mark.parametrize("layers", [4, 48])
def test_coupled_is_reversed_through_unshared_layers(layers):
    settings = {"weight_sets": layers, "dropout": 0.1, "cross_attention": True}
    model = shaken(of.ODETransformer(8, 2, layers, **settings)).double()
    got = run(model, of.Solver("coupled", gradient="reversible"))[1]
    assert gap(got, run(model, of.Solver("coupled"))[1]) < 1e-10


@pytest.mark.parametrize(("method", "basis"), [("dopri5", "smooth"), ("tsit5", "piecewise")])
def test_the_adjoint_equals_backprop_at_a_tight_tolerance(basis, method):
    model, solver = decoder(weight_sets=2, basis=basis), of.Solver(method, rtol=1e-8, atol=1e-8)
    assert gap(run(model, solver.replace(gradient="adjoint"))[1], run(model, solver)[1]) < 1e-4


def test_backprop_equals_finite_differences():
    model = decoder(dropout=0.0, solver=of.Solver("rk4"))
    x, context = (torch.randn(1, 2, 8, dtype=torch.float64, requires_grad=True) for _ in range(2))
    assert torch.autograd.gradcheck(lambda x, c: model(x, context=c), (x, context), rtol=1e-4)


@pytest.mark.parametrize("mode", ["checkpoint", "adjoint", "backsolve", "reversible"])
def test_under_autocast_the_field_runs_in_bfloat16_both_ways_and_the_state_does_not(mode):
    model, seen = decoder(torch.float32), []
    model.blocks[0].mlp.up.register_forward_hook(lambda _, __, out: seen.append(out.dtype))
    solver = MODES[mode].replace(steps=16)
    output, got = run(model, solver, autocast=True)
    assert seen == [torch.bfloat16] * (model.stats.nfe + model.stats.nfe_backward)
    assert output.dtype == torch.float32
    wanted = run(model, solver.replace(gradient="backprop"), autocast=True)[1]
    assert gap(got, wanted) < (0.05 if mode == "backsolve" else 1e-5)


@pytest.mark.parametrize("mode", MODES)
def test_a_second_call_before_the_backward_pass_changes_no_gradient(mode):
    model, x = decoder(solver=MODES[mode]), torch.randn(2, 5, 8, dtype=torch.float64)
    results = []
    for again in (False, True):
        torch.manual_seed(1)
        loss = model(x, KEEP, x).sin().sum()
        if again:
            model(2 * x, KEEP.flip(0), -x)
        results.append(torch.autograd.grad(loss, list(model.parameters())))
    assert gap(*results) == 0


def peak(solver, steps):
    torch.manual_seed(0)
    model = of.ODETransformer(32, 2, 4, dropout=0.1, solver=solver.replace(steps=steps))
    x = torch.randn(4, 32, 32)

    def work():
        solution = model.solve(x, kinetic=True)
        (solution.state.square().mean() + solution.kinetic).backward()

    return peak_bytes(work, x.device)


@pytest.mark.parametrize(
    ("mode", "most"), [("adjoint", 16), ("backsolve", 16), ("reversible", 256)]
)
def test_memory_is_flat_in_steps(mode, most):
    assert peak(MODES[mode], most) <= 1.02 * peak(MODES[mode], 4)


def test_the_default_adjoint_is_flat_from_16_steps_to_256():
    solver = of.Solver(gradient="adjoint")
    assert peak(solver, 256) <= 1.02 * peak(solver, 16)


@pytest.mark.parametrize(
    ("solver", "fewest"),
    [(of.Solver("coupled", gradient="reversible"), 4), (of.Solver(gradient="adjoint"), 20)],
)
def test_activations_are_flat_in_unshared_layers(solver, fewest):
    def beside_the_gradients(layers):
        settings = {"weight_sets": layers, "dropout": 0.1, "cross_attention": True}
        model = of.ODETransformer(8, 2, layers, solver=solver, **settings)
        x = torch.randn(16, 32, 8)
        held = peak_bytes(lambda: model(x, context=x).square().mean().backward(), x.device)
        return held - sum(weight.nbytes for weight in model.parameters())

    assert beside_the_gradients(48) <= 1.02 * beside_the_gradients(fewest)


def test_the_default_adjoint_stays_exact_in_training():
    x = torch.randn(8, 4, 16)
    model = of.ODETransformer(16, 2, 12, solver=of.Solver(gradient="adjoint"))

    def loss():
        return (model(x) - 2 * x.roll(1, 2).sin()).square().mean()

    train(model, loss, 10)
    exact, continuous = of.check_gradients(
        model, loss, [model.solver, of.Solver(gradient="backsolve")]
    )
    assert exact["relative_error"] < 1e-5 < 0.1 < continuous["relative_error"]


def test_reversible_takes_a_tenth_of_backprops_memory_and_checkpoint_lies_between():
    peaks = [
        peak(of.Solver("leapfrog", gradient=m), 64)
        for m in ("reversible", "checkpoint", "backprop")
    ]
    assert 10 * peaks[0] < peaks[2]
    assert peaks == sorted(peaks)
