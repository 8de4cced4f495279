import math

import pytest
import torch
import torchdiffeq
from helpers import ADAPTIVE, FIXED, MODES, gap
from torch import nn

import odeformer as of

FLAT = [MODES[name] for name in ("adjoint", "backsolve", "reversible")]


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3, dtype=torch.float64)

    def forward(self, t, x):
        return torch.tanh(self.layer(x)) * torch.cos(t)


def start():
    return torch.randn(2, 3, dtype=torch.float64, requires_grad=True)


def gradients(f, x, solver, scale=1.0, **extra):
    solution = of.solve(f, x, 0, 2, solver, **extra)
    out = solution.state if solution.path is None else solution.path
    return torch.autograd.grad(scale * out.sin().sum(), [x, *f.parameters()])


@pytest.mark.parametrize("method", FIXED[:-1])
def test_backprop_equals_finite_differences(method):
    def end(x, weight):
        return of.solve(lambda t, x: torch.tanh(x @ weight) * t, x, 0, 2, of.Solver(method)).state

    weight = torch.randn(3, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(end, (start(), weight), rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize(
    ("method", "backend"), [("dopri5", "torchdiffeq"), ("dopri5", "torchdyn"), ("tsit5", "auto")]
)
@pytest.mark.parametrize("gradient", ["backprop", "adjoint"])
def test_adaptive_gradients_equal_those_of_a_fine_grid(method, backend, gradient):
    f, x, extra = Field(), start(), {"times": [0.5, 2]}
    solver = of.Solver(method, rtol=1e-8, atol=1e-8, backend=backend, gradient=gradient)
    wanted = gradients(f, x, of.Solver("rk4", steps=100), **extra)
    assert gap(gradients(f, x, solver, **extra), wanted) < 1e-6


@pytest.mark.parametrize("method", [*FIXED, "coupled", *ADAPTIVE])
def test_checkpoint_equals_backprop_for_every_method(method):
    f, x = Field(), start()
    wanted = gradients(f, x, of.Solver(method))
    assert gap(gradients(f, x, of.Solver(method, gradient="checkpoint")), wanted) < 1e-12


@pytest.mark.parametrize("method", [*FIXED, "coupled"])
@pytest.mark.parametrize("times", [[0, 0.5, 1.23, 2], [0.7], [1.0]])
def test_on_a_fixed_grid_the_adjoint_equals_backprop(method, times):
    f, x, extra = Field(), start(), {"times": times, "breaks": [1.0, 1.5]}
    wanted = gradients(f, x, of.Solver(method, steps=12), **extra)
    got = gradients(f, x, of.Solver(method, steps=12, gradient="adjoint"), **extra)
    assert gap(got, wanted) < 1e-12


def test_coupled_is_its_formula_and_never_starts_afresh():
    f, x = Field(), start()
    older = newer = x
    for n in range(4):
        older, newer = newer, older + 2 * 0.5 * f(torch.tensor(0.5 * n).double(), newer)
    solution = of.solve(f, x, 0, 2, of.Solver("coupled", steps=4), breaks=[1.0])
    assert gap(solution.state, (older + newer) / 2) < 1e-11


@pytest.mark.parametrize("backend", ["auto", "native"])
def test_backsolve_is_torchdiffeqs_own_adjoint(backend):
    f, x = Field(), start()
    ends, options = torch.tensor([0.0, 2.0]).double(), {"step_size": 0.5}
    end = torchdiffeq.odeint_adjoint(f, x, ends, method="midpoint", options=options)[-1]
    wanted = torch.autograd.grad(end.sin().sum(), [x, *f.parameters()])
    solver = of.Solver("midpoint", steps=4, gradient="backsolve", backend=backend)
    assert gap(gradients(f, x, solver), wanted) < 1e-12


@pytest.mark.parametrize("method", ["dopri5", "tsit5"])
def test_a_backward_solve_that_drifts_is_mended_or_refused(method):
    """x[0] is drawn to sin(t), so a backward solve is driven away from it. x[1] adds it up."""
    rate = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)

    def f(t, x):
        return torch.stack([4 * (t.sin() - x[0]), rate * x[0].cos()])

    def gradient(**settings):
        start, solver = torch.zeros(2, dtype=torch.float64), of.Solver(method, **settings)
        return torch.autograd.grad(of.solve(f, start, 0, 3, solver, params=[rate]).state[1], rate)[
            0
        ]

    wanted = gradient(rtol=1e-9, atol=1e-9)
    assert (
        gap(gradient(gradient="adjoint"), wanted)
        < 0.05
        < gap(gradient(gradient="backsolve"), wanted)
    )
    with pytest.raises(of.SolveError, match="does not come back.*gradient='checkpoint'"):
        gradient(gradient="adjoint", checkpoints=1)


def test_a_backward_solve_that_drifts_between_two_wanted_times_is_mended():
    rate = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)

    def f(t, x):
        return torch.stack([4 * (t.sin() - x[0]), rate * x[0].cos()])

    def gradient(**settings):
        start, solver = torch.zeros(2, dtype=torch.float64), of.Solver("dopri5", **settings)
        path = of.solve(f, start, 0, 3.3, solver, params=[rate], times=[0.1, 0.2, 3.2, 3.3]).path
        return torch.autograd.grad(path.sum(), rate)[0]

    wanted = gradient(rtol=1e-9, atol=1e-9)
    assert (
        gap(gradient(gradient="adjoint"), wanted)
        < 0.02
        < gap(gradient(gradient="backsolve"), wanted)
    )


def test_the_adjoints_accuracy_does_not_depend_on_the_scale_of_the_loss():
    f, x, solver = Field(), start(), of.Solver("dopri5", gradient="adjoint")
    small = [g * 2.0**30 for g in gradients(f, x, solver, scale=2.0**-30)]
    assert gap(small, gradients(f, x, solver)) < 1e-12


@pytest.mark.parametrize(
    ("mode", "forward", "backward"),
    [
        ("backprop", 2, 0),
        ("checkpoint", 4, 4),
        ("backsolve", 8, 8),
        ("reversible", 2, 2),
    ],
)
def test_the_backward_pass_fills_in_its_evaluations(mode, forward, backward):
    solution = of.solve(Field(), start(), 0, 2, MODES[mode])
    assert solution.stats == of.Stats(forward, 0)
    for _ in range(2):
        solution.state.sum().backward(retain_graph=True)
        assert solution.stats == of.Stats(forward, backward)


@pytest.mark.parametrize("solver", FLAT)
def test_an_unlisted_tensor_is_an_error_and_not_a_missing_gradient(solver):
    rate = torch.ones(3, dtype=torch.float64, requires_grad=True)
    with pytest.raises(ValueError, match=r"shape \(3,\).*not in params"):
        of.solve(lambda t, x: rate * x, start(), 0, 1, solver)


@pytest.mark.parametrize("solver", FLAT)
def test_a_tensor_listed_twice_or_beside_its_source_counts_once(solver):
    rate = torch.tensor(-0.25, dtype=torch.float64, requires_grad=True)
    double, x = 2 * rate, torch.ones(1, dtype=torch.float64)
    solution = of.solve(
        lambda t, x: (rate + double) * x,
        x,
        0,
        1,
        solver.replace(steps=200, checkpoints=None),
        params=[rate, double, rate],
    )
    solution.state.backward()
    assert float(rate.grad) == pytest.approx(3 * math.exp(-0.75), rel=1e-3)


@pytest.mark.parametrize("solver", FLAT)
def test_an_unused_parameter_gets_none_and_not_zeros(solver):
    f = Field()
    f.unused = nn.Parameter(torch.ones(1))
    of.solve(f, start(), 0, 1, solver).state.sum().backward()
    assert f.unused.grad is None
    assert f.layer.weight.grad is not None


@pytest.mark.parametrize("solver", FLAT)
def test_a_second_derivative_is_refused_where_there_is_none(solver):
    x = start()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(of.solve(Field(), x, 0, 1, solver).state.sum(), x, create_graph=True)


@pytest.mark.parametrize("mode", ["backprop", "checkpoint"])
def test_a_second_derivative_is_right_where_there_is_one(mode):
    f = Field()
    assert torch.autograd.gradgradcheck(lambda x: of.solve(f, x, 0, 2, MODES[mode]).state, start())


@pytest.mark.parametrize("solver", FLAT[1:])
def test_a_field_that_draws_random_numbers_is_an_error(solver):
    with pytest.raises(of.SolveError, match="repeat its own result"):
        of.solve(
            lambda t, x: torch.dropout(x, 0.5, True), start(), 0, 4, solver
        ).state.sum().backward()


@pytest.mark.parametrize("mode", ["checkpoint", "adjoint", "reversible"])
def test_a_field_that_changes_before_the_backward_pass_is_an_error(mode):
    rate = [0.5]
    solution = of.solve(lambda t, x: rate[0] * x.sin(), start(), 0, 4, MODES[mode])
    rate[0] = 0.6
    with pytest.raises(of.SolveError, match="repeat its own result"):
        solution.state.sum().backward()


@pytest.mark.parametrize("low_precision", [False, True])
def test_the_reversible_pass_rebuilds_every_state_bit_for_bit(low_precision):
    layer, seen = nn.Linear(8, 8), []

    def f(t, x):
        seen.append(x.detach().clone())
        return torch.tanh(layer(x))

    solver = of.Solver("leapfrog", steps=64, gradient="reversible")
    with torch.autocast("cpu", torch.bfloat16, low_precision):
        solution = of.solve(f, torch.randn(4, 8), 0, 8, solver, params=layer.parameters())
    solution.state.sum().backward()
    assert len(seen) == 128
    assert torch.equal(torch.stack(seen[:64]), torch.stack(seen[64:][::-1]))


@pytest.mark.parametrize(
    "solver",
    [MODES[mode].replace(steps=200) for mode in ("checkpoint", "backsolve", "reversible")]
    + [of.Solver("heun2", steps=200, gradient="adjoint")]
    + [of.Solver(name, rtol=1e-8, atol=1e-8) for name in ("dopri5", "tsit5")]
    + [of.Solver("dopri5", rtol=1e-8, atol=1e-8, gradient="adjoint")],
)
def test_kinetic_energy_and_its_gradient_equal_the_closed_form(solver):
    rate = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
    x = start()
    energy = of.solve(lambda t, x: rate * x, x, 0, 1, solver, params=[rate], kinetic=True).kinetic
    wanted = x.square().mean() * rate * (torch.exp(2 * rate) - 1) / 2
    assert gap(energy, wanted) < 1e-4
    assert gap(*(torch.autograd.grad(e, [rate, x]) for e in (energy, wanted))) < 1e-4
