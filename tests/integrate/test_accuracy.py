import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from helpers import ADAPTIVE, FIXED, gap, shaken
from scipy.integrate import solve_ivp

import odeformer as of
from odeformer.integrate.methods import METHODS, Method

ORDERS = {"euler": 1, "midpoint": 2, "heun2": 2, "heun3": 3, "rk4": 4, "leapfrog": 2, "coupled": 1}
X0 = torch.tensor([[1.2, 0.0]], dtype=torch.float64)
ADAPTIVE_BACKENDS = [(method, "auto") for method in ADAPTIVE] + [("dopri5", "torchdyn")]


def pendulum(t, x):
    return torch.stack([x[..., 1], torch.cos(2 * t) - torch.sin(x[..., 0])], -1)


def by_scipy(end, start=0.0):
    def f(t, x):
        return [x[1], np.cos(2 * t) - np.sin(x[0])]

    solved = solve_ivp(f, (start, end), X0[0].numpy(), "DOP853", rtol=1e-13, atol=1e-13)
    return torch.from_numpy(solved.y[:, -1])[None]


@pytest.mark.parametrize("method", [name for name in METHODS if not METHODS[name].adaptive])
def test_a_fixed_method_converges_at_its_order(method):
    ends = [of.solve(pendulum, X0, 0, 2, of.Solver(method, steps=n)).state for n in (64, 128)]
    coarse, fine = (gap(end, by_scipy(2)) for end in ends)
    assert math.log2(coarse / fine) == pytest.approx(ORDERS[method], abs=0.1)


def test_a_new_method_needs_only_its_step(monkeypatch):
    @dataclass(frozen=True, kw_only=True, eq=False)
    class Midpoint(Method):
        def step(self, f, step, state):
            (x,), half = state, step.size / 2
            return (x + step.size * f(step.t + half, x + half * f(step.t, x)),)

    monkeypatch.setitem(METHODS, "own", Midpoint())
    model, prompt = shaken(of.LanguageModeling(9, 8, dim=8, heads=2).model), torch.tensor([[1, 2]])
    own, built_in = of.Solver("own", gradient="adjoint"), of.Solver("midpoint")
    texts = [model.generate(prompt, 4, seed=0, solver=solver) for solver in (own, built_in)]
    assert torch.equal(*texts)
    fine = [solver.replace(steps=200) for solver in (own, built_in)]
    assert gap(*[of.solve(pendulum, X0, 0, 2, s, kinetic=True).kinetic for s in fine]) < 0.01


@pytest.mark.parametrize(("method", "backend"), ADAPTIVE_BACKENDS)
@pytest.mark.parametrize("tolerance", [1e-3, 1e-5])
def test_an_adaptive_method_is_within_ten_times_its_tolerance(method, backend, tolerance):
    solver = of.Solver(method, rtol=tolerance, atol=tolerance, backend=backend)
    solution = of.solve(pendulum, X0, 0, 3, solver, times=[0.7, 1.9, 3])
    for time, state in zip([0.7, 1.9, 3], solution.path, strict=True):
        assert (state - by_scipy(time)).abs().max() < 10 * tolerance


@pytest.mark.parametrize(("method", "backend"), ADAPTIVE_BACKENDS)
@pytest.mark.parametrize("end", [1, 2, 5])
@pytest.mark.parametrize("tolerance", [1e-3, 1e-4])
def test_errors_that_add_up_over_the_steps_stay_within_that(method, backend, end, tolerance):
    solver = of.Solver(method, rtol=tolerance, atol=tolerance, backend=backend)
    wanted = by_scipy(end)
    error = (of.solve(pendulum, X0, 0, end, solver).state - wanted).abs()
    assert (error < 10 * tolerance * wanted.abs().clamp(min=1)).all()


@pytest.mark.parametrize("method", FIXED[:-1])
def test_the_back_ends_of_a_fixed_method_agree_to_rounding(method):
    ours, theirs = (
        of.solve(pendulum, X0, 0.3, 2, of.Solver(method, steps=7, backend=backend))
        for backend in ("native", "torchdiffeq")
    )
    assert gap(ours.state, theirs.state) < 1e-14
    assert ours.stats == theirs.stats


@pytest.mark.parametrize("method", FIXED + ADAPTIVE)
def test_time_can_run_backwards(method):
    solver = of.Solver(method, **({"steps": 2000} if method in FIXED else {}))
    assert gap(of.solve(pendulum, X0, 2, 0.5, solver).state, by_scipy(0.5, 2)) < 5e-3


@pytest.mark.parametrize(("method", "backend"), [(m, "auto") for m in FIXED] + ADAPTIVE_BACKENDS)
def test_every_evaluation_is_counted_and_lies_in_the_interval(method, backend):
    seen = []

    def f(t, x):
        assert t.ndim == 0
        seen.append(float(t))
        return pendulum(t, x)

    assert of.solve(f, X0, 0.5, 3.25, of.Solver(method, backend=backend)).stats.nfe == len(seen)
    assert 0.5 <= min(seen) <= max(seen) <= 3.25


@pytest.mark.parametrize("steps", [3, 7, 10, 49, 93])
def test_the_grid_has_exactly_the_steps_asked_for(steps):
    assert of.solve(pendulum, X0.float(), 0, 0.7, of.Solver(steps=steps)).stats.nfe == steps


@pytest.mark.parametrize(("start", "end", "steps"), [(0, 2.5, 3), (1.4, 4.4, 3), (0, 0.1, 1)])
def test_the_default_is_a_step_per_unit_of_time_rounded_up(start, end, steps):
    assert of.solve(pendulum, X0, start, end, of.Solver()).stats.nfe == steps


def test_times_between_nodes_keep_the_order_and_leave_the_end_alone():
    solver = of.Solver("rk4", steps=20)
    solution = of.solve(pendulum, X0, 0, 2, solver, times=[1.234, 0, 2])
    assert gap(solution.path[0], by_scipy(1.234)) < 1e-5
    assert torch.equal(solution.path[1], X0)
    assert torch.equal(solution.path[2], of.solve(pendulum, X0, 0, 2, solver).state)


@pytest.mark.parametrize("method", ADAPTIVE)
def test_an_adaptive_method_starts_afresh_at_a_break(method):
    def jumping(t, x):
        return torch.ones_like(x) * (1.0 if t < 0.3 else -2.0)

    solution = of.solve(jumping, X0, 0, 1, of.Solver(method), breaks=[0.3])
    assert gap(solution.state, X0 + 0.3 - 1.4) < 1e-9


def test_easy_batch_mates_do_not_loosen_a_hard_sample():
    rates = torch.zeros(400, 1, dtype=torch.float64)
    rates[0] = 3
    solver = of.Solver("bosh3")
    together = of.solve(lambda t, x: rates * x, torch.ones_like(rates), 0, 1, solver)
    alone = of.solve(lambda t, x: 3 * x, torch.ones_like(rates[:1]), 0, 1, solver)
    assert gap(together.state[:1], alone.state) < 1e-9


def test_state_and_time_stay_wide_for_a_bfloat16_start():
    solution = of.solve(
        lambda t, x: torch.ones_like(x), torch.zeros(2).bfloat16(), 0, 600, of.Solver()
    )
    assert solution.state.tolist() == [600, 600]  # bfloat16 stops counting at 256


@pytest.mark.parametrize(
    "solver",
    [
        *[of.Solver("dopri5", gradient=mode) for mode in ("backprop", "adjoint")],
        *[of.Solver(method, per_sample=True) for method in ("bosh3", "dopri5")],
        of.Solver("euler", steps=5),
    ],
)
def test_many_times_take_no_more_evaluations(solver):
    times = torch.linspace(0, 3, 64, dtype=torch.float64)
    few, many = (of.solve(pendulum, X0, 0, 3, solver, times=each) for each in (None, times))
    assert many.stats.nfe == few.stats.nfe
    assert torch.equal(many.state, few.state)
    if solver.adaptive:
        wanted = torch.stack([X0, *map(by_scipy, times[9::9].tolist())])
        assert (many.path[::9] - wanted).abs().max() < 1e-2
    else:
        assert gap(many.path[1], X0 + times[1] * pendulum(times[0], X0)) < 1e-14
