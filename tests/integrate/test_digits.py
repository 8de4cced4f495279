"""Times far from zero and states far below 1 keep their digits."""

import math

import pytest
import torch
from helpers import ADAPTIVE, FIXED, MODES, gap

import odeformer as of

pytestmark = pytest.mark.filterwarnings("error")
UNIX = 1_700_000_000.0
FAR = [
    *[solver.replace(steps=120) for solver in MODES.values()],
    of.Solver("rk4", steps=60, backend="torchdiffeq"),
    *[of.Solver(method, gradient="adjoint") for method in ("dopri5", "tsit5")],
    of.Solver("bosh3", gradient="checkpoint", checkpoints=4),
]


@pytest.mark.parametrize("solver", FAR, ids=lambda s: f"{s.method}-{s.gradient}")
def test_a_minute_of_unix_time_is_solved_in_float32(solver):
    rate = torch.ones(1, requires_grad=True)

    def ramp(t, x):
        return rate * (t - UNIX) / 60 + (t > UNIX + 45)

    extra = {"params": [rate], "times": [UNIX + 30], "breaks": [UNIX + 45]}
    solution = of.solve(ramp, torch.zeros(1), UNIX, UNIX + 60, solver, **extra)
    got = [solution.path[0], solution.state, *torch.autograd.grad(solution.state, rate)]
    assert solution.state.dtype == torch.float32
    assert torch.cat(got).tolist() == pytest.approx([7.5, 45, 30], rel=0.02)


def test_a_failure_far_from_zero_is_named_with_its_time():
    with pytest.raises(of.SolveError, match="t=170000000[01]"):
        of.solve(lambda t, x: x * x, torch.ones(1), UNIX, UNIX + 4, of.Solver("dopri5"))


@pytest.mark.parametrize("method", ["leapfrog", "coupled", *ADAPTIVE])
@pytest.mark.parametrize("size", [1e-2, 1e-4, 1e-9])
def test_a_small_state_is_as_close_as_one_near_1(method, size):
    solver = of.Solver(method, steps=None if method in ADAPTIVE else 256)
    start = torch.tensor([size, 0.0])
    end = of.solve(lambda t, x: torch.stack([x[1], -x[0]]), start, 0, 6, solver).state
    assert gap(end, size * torch.tensor([math.cos(6), -math.sin(6)])) < 0.02


@pytest.mark.parametrize("gradient", ["backprop", "reversible"])
def test_leapfrog_keeps_a_small_sample_beside_a_large_one(gradient):
    x = torch.tensor([[1.0], [1e-3]], requires_grad=True)
    solver = of.Solver("leapfrog", steps=32, gradient=gradient)
    end = of.solve(lambda t, x: -x, x, 0, 1, solver).state
    for ratio in end / x, *torch.autograd.grad(end.sum(), x):
        assert (ratio * math.e - 1).abs().max() < 5e-3


@pytest.mark.parametrize("method", FIXED[-2:])
def test_small_increments_add_up(method):
    solver = of.Solver(method, steps=2000)
    end = of.solve(lambda t, x: -x, torch.ones(1), 0, 0.5, solver).state
    assert end.item() == pytest.approx(math.exp(-0.5), rel=1e-3)
    end = of.solve(lambda t, x: 0 * x + 1e-6, torch.zeros(1), 0, 1, solver.replace(steps=8)).state
    assert end.item() == pytest.approx(1e-6, rel=5e-3)
