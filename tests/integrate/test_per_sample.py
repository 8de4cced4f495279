"""Intervals, times, step sizes and arguments for each sample."""

import pickle

import pytest
import torch
from helpers import ADAPTIVE, FIXED, gap
from torch import nn

import odeformer as of
from odeformer.diagnostics.memory import peak_bytes
from odeformer.integrate.recording import recording

NAN = torch.nan
T0 = torch.tensor([0.0, 0.5, 2.0, 1.0], dtype=torch.float64)
T1 = torch.tensor([2.5, 1.5, 0.25, 1.0], dtype=torch.float64)  # one backwards, and one empty
TIMES = [
    [0, 0.3, 0.31, 1.25, 2.5],
    [0.7, 0.7, NAN, NAN, NAN],
    [1.9, 1, 0.5, NAN, NAN],
    [1] + [NAN] * 4,
]


def each(method="dopri5", tolerance=None, **settings):
    return of.Solver(method, per_sample=True, rtol=tolerance, atol=tolerance, **settings)


def spring(t, x, rate):
    return rate * torch.stack([x[:, 1], -x[:, 0]], 1)


def swung(x, angle):
    """The closed form of `spring`."""
    cos, sin = angle.cos(), angle.sin()
    return torch.stack([x[:, 0] * cos + x[:, 1] * sin, x[:, 1] * cos - x[:, 0] * sin], -1)


def springs(dtype=torch.float64):
    rate = torch.tensor([[0.3], [4.0], [1.0], [2.0]], dtype=dtype)
    return (1 + torch.rand(4, 2, dtype=dtype)).requires_grad_(), rate.requires_grad_()


class Forced(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(2, 2, dtype=torch.float64)

    def forward(self, t, x, rate):
        t = t.reshape(-1, 1)
        return rate * self.mix(x).tanh() + t.cos() + (t > 1.25)


def together_and_alone(solver, alone):
    """The results and the gradients of a batch, and of its samples under the solver `alone`."""
    f, (x, rate), extra = Forced(), springs(), {"breaks": [1.25], "kinetic": True}

    def outcome(state, path, kinetic):
        loss = state.sin().sum() + path.cos().sum() + kinetic
        return [state, path, kinetic, *torch.autograd.grad(loss, [x, rate, *f.parameters()])]

    whole = of.solve(f, x, T0, T1, solver, args=(rate,), times=TIMES, **extra)
    parts = []
    for n, times in enumerate(torch.tensor(TIMES, dtype=torch.float64)):
        extra |= {"args": (rate[n : n + 1],), "times": times.nan_to_num(T1[n].item())}
        parts.append(of.solve(f, x[n : n + 1], T0[n].item(), T1[n].item(), alone, **extra))
    states, paths = torch.cat([p.state for p in parts]), torch.cat([p.path for p in parts], 1)
    energy = sum(part.kinetic for part in parts) / len(parts)
    return outcome(whole.state, whole.path, whole.kinetic), outcome(states, paths, energy)


@pytest.mark.parametrize("method", ADAPTIVE)
@pytest.mark.parametrize("gradient", ["backprop", "checkpoint", "adjoint"])
def test_a_sample_gets_in_a_batch_what_it_gets_alone(method, gradient):
    solver = each(method, 1e-2 if method == "adaptive_heun" else None)
    assert gap(*together_and_alone(solver.replace(gradient=gradient), solver)) < 1e-9


@pytest.mark.parametrize("method", [*FIXED, "coupled"])
@pytest.mark.parametrize(("gradient", "steps"), [("checkpoint", 6), ("adjoint", None)])
def test_on_a_fixed_grid_the_steps_divide_each_samples_own_interval(method, gradient, steps):
    solver = of.Solver(method, steps=steps)
    assert gap(*together_and_alone(solver.replace(gradient=gradient), solver)) < 1e-9


@pytest.mark.parametrize("method", ["bosh3", "dopri5", "dopri8"])
def test_a_sample_takes_the_steps_that_torchdiffeq_takes_for_it(method):
    x, rate = springs()
    solution = of.solve(spring, x, 0, 3, each(method), args=(rate,))
    for n in range(4):
        alone = of.solve(spring, x[n : n + 1], 0, 3, of.Solver(method), args=(rate[n : n + 1],))
        assert gap(solution.state[n], alone.state[0]) < 1e-9
        assert solution.stats.nfe_per_sample[n] == alone.stats.nfe
        assert alone.stats.nfe_per_sample is None


@pytest.mark.parametrize("method", ADAPTIVE)
@pytest.mark.parametrize("gradient", ["backprop", "adjoint"])
def test_the_path_and_its_gradient_equal_the_closed_form(method, gradient):
    (x, rate), tolerance = springs(), 1e-3 if method == "adaptive_heun" else 1e-6
    times = torch.linspace(0, 1, 21, dtype=torch.float64)
    solver = each(method, tolerance, gradient=gradient)
    path = of.solve(spring, x, 0, 1, solver, args=(rate,), times=times).path
    wanted = torch.stack([swung(x, time * rate[:, 0]) for time in times])
    assert (path - wanted).abs().max() < 20 * tolerance
    grads = [torch.autograd.grad(side.sin().sum(), [x, rate]) for side in (path, wanted)]
    assert gap(*grads) < 20 * tolerance


def test_a_sample_leaves_when_it_ends_and_each_evaluation_is_counted():
    seen, (x, rate) = torch.zeros(4, dtype=torch.long), springs()

    def f(t, x, rate, row):
        assert t.shape == row.shape
        assert ((t - T0[row]) * (T1[row] - t) >= 0).all()
        seen[row] += 1
        return spring(t, x, rate)

    with recording() as record:
        stats = of.solve(f, x, T0, T1, each(), args=(rate, torch.arange(4))).stats
    assert stats.nfe_per_sample.tolist() == seen.tolist()
    assert seen[3] == 0 < seen[0] < seen[1]
    assert record.nfe == stats.nfe == seen.double().mean()


def test_the_mean_count_does_not_depend_on_the_batchs_size_or_the_mode():
    x, rate = springs()
    once = of.solve(spring, x, 0, 2, each(), args=(rate,)).stats
    solver = each(gradient="adjoint")
    twice = of.solve(spring, x.repeat(2, 1), 0, 2, solver, args=(rate.repeat(2, 1),))
    twice.state.sum().backward()
    assert once.nfe == twice.stats.nfe
    assert once.nfe_backward == 0 < once.nfe < twice.stats.nfe_backward


@pytest.mark.parametrize(
    "solver", [of.Solver("rk4", steps=80), of.Solver("dopri5", rtol=1e-5, atol=1e-5)]
)
def test_without_per_sample_the_field_always_gets_the_whole_batch(solver):
    x, rate = springs()
    solver, wanted = solver.replace(gradient="adjoint"), swung(x, (T1 - T0) * rate[:, 0])
    solution = of.solve(lambda t, x: spring(t, x, rate), x, T0, T1, solver, params=[rate])
    assert solution.stats.nfe_per_sample is None
    grads = [torch.autograd.grad(end.sin().sum(), [x, rate]) for end in (solution.state, wanted)]
    assert gap([solution.state, *grads[0]], [wanted, *grads[1]]) < 1e-4


@pytest.mark.parametrize("gradient", ["backprop", "checkpoint", "adjoint", "backsolve"])
def test_args_get_their_gradients_where_samples_share_their_steps(gradient):
    x, rate = springs()
    solver = of.Solver("dopri5", rtol=1e-7, atol=1e-7, gradient=gradient)
    ends = of.solve(spring, x, 0, 1, solver, args=(rate.sqrt() ** 2,)).state, swung(x, rate[:, 0])
    assert gap(*[torch.autograd.grad(end.sin().sum(), [x, rate]) for end in ends]) < 1e-5


@pytest.mark.parametrize("solver", [each("bosh3", 1e-9), of.Solver("bosh3", rtol=1e-9, atol=1e-9)])
def test_a_least_step_bounds_the_work(solver):
    x, rate = springs()
    solution = of.solve(spring, x, 0, 1, solver.replace(min_step=1 / 32), args=(rate,))
    assert solution.stats.nfe == 2 + 3 * 32
    assert gap(solution.state, swung(x, rate[:, 0])) < 1e-3


def test_a_trial_that_overflows_spoils_no_gradient():
    """The first sample rests for so long that its steps outgrow the cubic."""
    drive, starts = torch.tensor(8.0, requires_grad=True), torch.tensor([6.0, -1.0])

    def f(t, x, start):
        return drive * torch.sigmoid(30 * (t - start)) - x**3

    end = of.solve(f, torch.zeros(2), 0, 9, each(), args=(starts,)).state
    assert end.tolist() == pytest.approx([2, 2], abs=0.01)
    assert torch.autograd.grad(end.sum(), drive)[0].item() == pytest.approx(2 / 12, rel=0.05)


@pytest.mark.parametrize("solver", [each(), of.Solver("rk4", steps=20)])
def test_each_sample_keeps_its_digits(solver):
    t0, x = torch.tensor([1.7e9, 1.8e9], dtype=torch.float64), torch.tensor([[1.0], [1e-6]])

    def f(t, x, t0):
        return (t0 - t)[:, None] * x

    end = of.solve(f, x, t0, t0 + 2, solver, args=(t0,)).state
    assert (end / x * torch.e**2 - 1).abs().max() < 5e-3


@pytest.mark.parametrize("solver", [each("bosh3", min_step=0.1), of.Solver()])
def test_under_adjoint_memory_is_flat_in_the_horizon(solver):
    net, x = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 4)), torch.randn(64, 4)

    def peak(horizon):
        ends = horizon * torch.linspace(0.9, 1, 64)
        extra = {"params": net.parameters(), "times": ends[:, None] * 0 + 1.5}
        exact = solver.replace(gradient="adjoint")

        def work():
            of.solve(lambda t, x: net(x) - x, x, 0, ends, exact, **extra).path.sum().backward()

        return peak_bytes(work, x.device)

    assert peak(120) <= 1.05 * peak(40)


@pytest.mark.parametrize(
    ("solver", "cause"),
    [
        (each(), "non-finite"),
        (each(min_step=0.05), "non-finite"),
        (each(max_nfe=100), "max_nfe=100"),
        (of.Solver("rk4", steps=40), "non-finite"),
    ],
)
def test_a_sample_that_fails_is_named_by_its_row(solver, cause):
    x = torch.tensor([[-1.0], [0.1], [1.0], [0.0]])
    with pytest.raises(of.SolveError, match=f"{cause}.* row 2 of") as caught:
        of.solve(lambda t, x: x * x, x, 0, torch.tensor([0.1, 2, 2, 2]), solver)
    assert caught.value.rows == pickle.loads(pickle.dumps(caught.value)).rows == [2]


def test_under_one_step_size_the_sample_that_stops_it_is_named():
    with pytest.raises(of.SolveError, match="row 2 of"):
        of.solve(lambda t, x: x * x, torch.tensor([-1, 0.1, 1, 0]), 0, 2, of.Solver("dopri5"))


def test_a_tensor_that_cannot_leave_with_its_sample_is_named_with_the_cure():
    x, rate = springs()
    with pytest.raises(RuntimeError, match="only if it is in args="):
        of.solve(lambda t, x: spring(t, x, rate), x, 0, 2, each())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"t1": torch.ones(3)}, r"t1 must .* \(batch,\) = \(2,\), not \(3,\)"),
        ({"t0": torch.zeros(2, 1)}, r"t0 must .* \(batch,\) = \(2,\)"),
        ({"t1": torch.tensor([1, NAN])}, "finite.*row 1"),
        ({"t1": torch.ones(2, requires_grad=True)}, "cannot get a gradient"),
        ({"times": [[0.1, 0.2], [0.4, 0.3]]}, r"\(batch, n\).*in order.*row 1"),
        ({"times": [[0.5, NAN, 0.2], [0, 0, 0]]}, "in order.*row 0"),
        ({"times": torch.zeros(3, 2)}, r"\(batch, n\) = \(2, n\)"),
        ({"times": [[0.5], [1.5]]}, "row 1 must lie between 0 and 1"),
        ({"times": [[0.5], [0.2, 0.3]]}, "Pad with NaN"),
        ({"args": (torch.ones(3),)}, r"args\[0\].*row for each sample"),
        ({"args": torch.ones(2)}, "tuple of tensors"),
        ({"x0": torch.ones(())}, "a row of x0"),
        ({"t1": torch.ones(2), "solver": of.Solver(gradient="backsolve")}, "Use 'adjoint'"),
    ],
)
def test_a_wrong_argument_is_named_with_the_shape_that_is_wanted(changes, message):
    good = {"f": lambda t, x: x, "x0": torch.ones(2, 3), "t0": 0, "t1": 1, "solver": each()}
    with pytest.raises(ValueError, match=message):
        of.solve(**(good | changes))


@pytest.mark.parametrize("solver", [each(), of.Solver()])
@pytest.mark.parametrize("batch", [0, 2])
def test_nothing_to_solve_gives_the_start(solver, batch):
    x, times = torch.ones(batch, 3), torch.zeros(batch, 1)
    solution = of.solve(lambda t, x: x, x, 0, torch.zeros(batch), solver, times=times)
    assert torch.equal(solution.path, x[None])
    assert solution.stats.nfe == 0
