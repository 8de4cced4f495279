import sys

import pytest
import torch
from helpers import ADAPTIVE, FIXED

import odeformer as of

ONE = torch.ones(1)


@pytest.mark.parametrize("method", FIXED + ADAPTIVE)
def test_a_field_that_turns_nan_is_named_with_the_time(method):
    solver = of.Solver(method, **({"steps": 40} if method in FIXED else {}))
    with pytest.raises(of.SolveError, match=r"non-finite.*t=\d"):
        of.solve(lambda t, x: x * (2 - t).sqrt(), ONE, 0, 4, solver)


@pytest.mark.parametrize("method", FIXED + ADAPTIVE)
def test_a_blow_up_is_a_solve_error(method):
    solver = of.Solver(method, max_nfe=2000, **({"steps": 40} if method in FIXED else {}))
    with pytest.raises(of.SolveError, match=r"t=\d"):
        of.solve(lambda t, x: x * x, ONE, 0, 4, solver)


@pytest.mark.parametrize("method", ADAPTIVE)
def test_a_solve_that_will_not_end_stops_at_the_limit(method):
    calls = []

    def stiff(t, x):
        calls.append(t)
        return -1e4 * (x - torch.cos(t))

    with pytest.raises(of.SolveError, match=r"max_nfe=100 .*t=.*Loosen rtol"):
        of.solve(stiff, ONE, 0, 10, of.Solver(method, max_nfe=100))
    assert len(calls) == 100


def test_too_many_fixed_steps_are_refused_before_any_is_taken():
    with pytest.raises(of.SolveError, match="max_nfe=10000"):
        of.solve(lambda t, x: pytest.fail("evaluated"), ONE, 0, 1, of.Solver(steps=10**9))


@pytest.mark.parametrize("method", ["dopri5", "tsit5"])
def test_the_limit_holds_in_the_backward_pass(method):
    x = torch.zeros(1, requires_grad=True)  # at rest forwards, but the adjoint oscillates
    solver = of.Solver(method, max_nfe=100, gradient="adjoint")
    solution = of.solve(lambda t, x: 40 * torch.cos(200 * t) * x, x, 0, 10, solver)
    with pytest.raises(of.SolveError, match="backward pass.*max_nfe=100"):
        solution.state.backward()


@pytest.mark.parametrize("gradient", ["backprop", "reversible"])
@pytest.mark.parametrize(("start", "slope"), [(5000.0, 0.0), (0.0, 2000.0)])
def test_a_state_outside_leapfrogs_range_is_an_error(gradient, start, slope):
    x = torch.full((1,), start, requires_grad=True)
    with pytest.raises(of.SolveError, match="range of ±4096.*resolution"):
        of.solve(lambda t, x: 0 * x + slope, x, 0, 4, of.Solver("leapfrog", gradient=gradient))


def test_a_resolution_that_was_asked_for_is_named_where_it_is_too_coarse():
    solver = of.Solver("leapfrog", steps=4096, resolution=2**-12)
    with pytest.warns(UserWarning, match="resolution"):
        of.solve(lambda t, x: -x, ONE, 0, 1, solver)
    with pytest.raises(of.SolveError, match="resolution rounds it away"):
        of.solve(lambda t, x: -x, 1e-4 * ONE, 0, 1, solver.replace(steps=4))


def test_a_small_state_is_refused_where_the_solve_cannot_be_repeated():
    def end(x):
        return of.solve(lambda t, x: -x, x, 0, 1, of.Solver("leapfrog")).state

    for run in torch.vmap(end), torch.compile(end, backend="eager", fullgraph=True):
        with pytest.raises(RuntimeError, match="resolution rounds it away"):
            run(torch.full((2, 1), 1e-4))


@pytest.mark.filterwarnings("error")
def test_leapfrog_does_not_warn_of_a_field_that_barely_moves_the_state():
    state = of.solve(lambda t, x: -1e-4 * x, ONE, 0, 1, of.Solver("leapfrog", steps=4)).state
    assert (state - ONE).abs().max() < 1e-3


def test_without_the_extra_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchdyn.numerics", None)
    with pytest.raises(ImportError, match=r"pip install .*\[torchdyn\]"):
        of.solve(lambda t, x: x, ONE, 0, 1, of.Solver("tsit5"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"f": lambda t, x: x.sum()}, r"state's shape \(1,\)"),
        ({"x0": torch.ones(1, dtype=torch.long)}, "floating-point"),
        ({"t1": float("inf")}, "finite"),
        ({"t1": torch.ones(2)}, "t1 must be one number"),
        ({"solver": "rk4"}, r"Solver\('rk4'\)"),
        ({"times": [2.0]}, "between 0 and 1"),
        ({"times": 0.5}, "flat list"),
    ],
)
def test_a_wrong_argument_is_named(changes, message):
    good = {"f": lambda t, x: x, "x0": ONE, "t0": 0, "t1": 1, "solver": of.Solver()}
    with pytest.raises(ValueError, match=message):
        of.solve(**(good | changes))


@pytest.mark.parametrize("gradient", ["backprop", "adjoint"])
@pytest.mark.parametrize("method", ADAPTIVE)
def test_a_trial_step_that_overflows_is_rejected(method, gradient):
    """The state rests for so long that the steps outgrow the cubic, which then settles at 2."""
    drive = torch.tensor(8.0, requires_grad=True)

    def f(t, x):
        return drive * torch.sigmoid(30 * (t - 6)) - x**3

    end = of.solve(f, 0 * ONE, 0, 9, of.Solver(method, gradient=gradient), params=[drive]).state
    assert end.item() == pytest.approx(2, abs=0.02)
    if gradient == "backprop":
        assert torch.autograd.grad(end, drive)[0].isfinite()
