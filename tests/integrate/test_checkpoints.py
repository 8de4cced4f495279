"""`checkpoints=N`, and the memory of `checkpoint`."""

import mmap
import platform
import weakref
from functools import cache
from pathlib import Path

import pytest
import torch
from helpers import ADAPTIVE, FIXED, TINY, command, gap, shaken
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import odeformer as of
from odeformer.diagnostics.memory import peak_bytes
from odeformer.integrate.gradients.schedule import Checkpoints

pytestmark = pytest.mark.filterwarnings("ignore:Leapfrog's resolution")
KEEP = torch.tensor([[1, 1, 1], [0, 1, 1]]).bool()


def limited(method="euler", checkpoints=3, **settings):
    return of.Solver(method, gradient="checkpoint", checkpoints=checkpoints, **settings)


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def against_backprop(solver, gradients):
    found = []
    for each in (solver, solver.replace(gradient="backprop")):
        torch.manual_seed(1)
        found.append(gradients(each))
    return max(gap(a, b) for a, b in zip(*found, strict=True) if b.norm() > 1e-9)


@cache
def fewest(states, slots):
    """The steps that it takes to visit that many states backwards, by trying every split."""
    if states == 1 or slots == 1:
        return states * (states - 1) // 2
    return min(m + fewest(states - m, slots - 1) + fewest(m, slots) for m in range(1, states))


@pytest.mark.parametrize("slots", [1, 2, 3, 5, 8])
def test_the_schedule_takes_the_fewest_steps_within_its_slots(slots):
    for steps in range(1, 60):
        trail, taken = Checkpoints(0, slots, steps), []
        for n in range(steps):
            if trail.wants(n):
                trail.keep(n, n)

        def advance(n, state, trail=trail, taken=taken):
            taken.append(len(trail.kept))
            return state + 1

        assert [trail.recall(n, advance) for n in reversed(range(steps))] == [*range(steps)][::-1]
        assert steps + len(taken) == fewest(steps + 1, slots)
        assert max(taken, default=0) <= slots


@pytest.mark.parametrize(
    ("method", "backend"),
    [(m, "auto") for m in (*FIXED, "coupled", *ADAPTIVE)]
    + [("rk4", "torchdiffeq"), ("dopri5", "torchdyn")],
)
@pytest.mark.parametrize(("t0", "t1"), [(0, 2), (2, 0)])
def test_every_method_gives_backprops_gradient(method, backend, t0, t1):
    x, weight = leaves((2, 3), (3, 3))

    def gradients(solver):
        def f(t, x):
            return torch.tanh(x @ weight) * t.cos() + (t > 1)

        extra = {"times": [0, 0.5, 1.23, 2], "breaks": [1.0], "kinetic": True}
        solution = of.solve(f, x, t0, t1, solver, **extra)
        loss = solution.path.sin().sum() + solution.kinetic
        return [solution.path, *torch.autograd.grad(loss, [x, weight])]

    settings = {"rtol": 1e-2, "atol": 1e-2} if method in ADAPTIVE else {"steps": 8}
    assert against_backprop(limited(method, backend=backend, **settings), gradients) < 1e-10


@pytest.mark.parametrize(
    ("solver", "settings", "autocast"),
    [
        (limited("rk4", 1, steps=4), {"sandwich": 1}, False),
        (limited("leapfrog", 4, steps=9), {}, False),
        (limited("bosh3", 2, rtol=0.1, atol=0.1), {}, False),
        (limited("euler", 2, steps=7), {"basis": "smooth"}, False),
        (limited("midpoint", 2, steps=6), {}, True),
    ],
)
def test_a_transformer_gets_backprops_gradient(solver, settings, autocast):
    settings = settings | {"dropout": 0.2, "causal": True, "cross_attention": True}
    dtype = torch.float32 if autocast else torch.float64
    model = shaken(of.ODETransformer(8, 2, 3, weight_sets=3, **settings)).to(dtype)
    x, context = (each.to(dtype) for each in leaves((2, 3, 8), (2, 3, 8)))

    def gradients(solver):
        model.solver = solver
        with torch.autocast("cpu", torch.bfloat16, autocast):
            solution = model.solve(x, KEEP, context, KEEP, times=[0.4, 2], kinetic=True)
        loss = solution.state.sin().sum() + solution.path.cos().sum() + solution.kinetic
        grads = torch.autograd.grad(loss, [x, context, *model.parameters()])
        return [*grads[:2], torch.cat([grad.flatten() for grad in grads[2:]])]

    assert against_backprop(solver, gradients) < (1e-5 if autocast else 1e-10)


def test_a_closure_needs_no_list_and_its_hooks_run_once():
    x, source = leaves(3, 3)

    def gradients(solver):
        derived, seen = source.exp(), []
        derived.register_hook(seen.append)

        def f(t, x):
            return torch.stack([derived, source]).sum(0) * torch.dropout(x, 0.3, True).cos()

        state = of.solve(f, x * source, 0, 1, solver, breaks=[0.5], times=[0.3]).state
        grads = torch.autograd.grad(state.sum(), [x, source, derived])
        assert len(seen) == 1
        return [*grads, torch.rand(3)]

    assert against_backprop(limited("heun3", 2, steps=6), gradients) < 1e-12


def test_running_statistics_take_no_second_update_and_a_second_pass_agrees():
    norm, (x,) = nn.BatchNorm1d(3).double(), leaves((4, 3))

    class Field(nn.Sequential):
        def forward(self, t, x):
            return super().forward(x)

    loss = of.solve(Field(norm, nn.Tanh()), x, 0, 1, limited(steps=9), breaks=[0.5]).state.sum()
    first, second = (torch.autograd.grad(loss, norm.weight, retain_graph=True) for _ in range(2))
    assert gap(first, second) == 0
    assert norm.num_batches_tracked == 9


@pytest.mark.parametrize(("method", "stages"), [("euler", 1), ("rk4", 4)])
def test_the_evaluations_are_the_fewest_possible(method, stages):
    solver = limited(method, 4, steps=30)
    solution = of.solve(lambda t, x: x.sin(), *leaves(3), 0, 3, solver, breaks=[1, 2])
    solution.state.sum().backward()
    again = fewest(31, 4) - 30  # and to reverse a step, all its stages but the last run twice
    assert solution.stats == of.Stats(30 * stages, again * stages + 30 * (2 * stages - 1))


@pytest.mark.parametrize(("method", "working"), [("euler", 1), ("leapfrog", 2)])
@pytest.mark.parametrize("checkpoints", [1, 3, 7])
def test_no_more_states_live_than_were_allowed(method, working, checkpoints):
    storages, counts = weakref.WeakSet(), []

    def f(t, x):
        storages.add(x.untyped_storage())
        counts.append(len(storages))
        return x.sin()

    (x,) = leaves(3)
    solver = limited(method, checkpoints, steps=20)
    of.solve(f, x, 0, 4, solver, breaks=[1, 2, 3]).state.sum().backward()
    # Beside those kept are the ones that a step works on, its segment's start, and the caller's.
    assert checkpoints - working < max(counts) <= checkpoints + working + 2


def test_memory_does_not_grow_with_the_steps():
    def peak(solver):
        model, x = of.ODETransformer(16, 2, 4, solver=solver), torch.randn(4, 32, 16)
        return peak_bytes(lambda: model(x).square().mean().backward(), x.device)

    assert peak(limited(steps=24)) <= 1.01 * peak(limited(steps=8))


@pytest.mark.parametrize("method", ["euler", "bosh3"])
def test_a_field_that_changes_before_the_backward_pass_is_an_error(method):
    rate = [0.5]
    solution = of.solve(lambda t, x: rate[0] * t * x.sin(), *leaves(3), 0, 3, limited(method))
    rate[0] = 0.2
    with pytest.raises(of.SolveError, match="repeat its own result"):
        solution.state.sum().backward()


def test_what_needs_the_whole_graph_is_refused_with_the_cure():
    (x,), inside = leaves(3), []
    state = of.solve(lambda t, x: inside.append(x.sin()) or x, x, 0, 2, limited()).state
    with pytest.raises(RuntimeError, match=r"checkpoints=3 has no second.*checkpoints=None"):
        torch.autograd.grad(state.sum(), x, create_graph=True)
    with pytest.raises(of.SolveError, match=r"inside the field.*checkpoints=None"):
        inside[1].sum().backward()


def test_a_run_stores_its_checkpoints(tmp_path):
    fit = ["fit", "--model", "ImageClassification", *TINY, "--data", "Digits", "--out", tmp_path]
    flags = ["--model.solver.gradient", "checkpoint", "--model.solver.checkpoints", 2]
    command(*fit, *flags, "--trainer.max_steps", 1, "--trainer.limit_val_batches", 1)
    model = of.load(tmp_path)
    assert model.solver == limited(checkpoints=2)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators leave no holes")
def test_the_process_grows_by_little_more_than_the_states_that_checkpoint_keeps():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    def f(t, x):
        return x.repeat(4).sin().cos().view(4, -1).mean(0)

    x, solver = torch.randn(2**18, requires_grad=True), of.Solver(gradient="checkpoint")
    of.solve(f, x, 0, 8, solver)
    before = resident()
    solution = of.solve(f, x, 0, 96, solver)
    assert resident() - before < 3 * solution.stats.nfe * x.nbytes


@pytest.mark.parametrize("method", ["euler", "midpoint"])
def test_a_built_in_block_keeps_its_second_derivative(method):
    model = shaken(of.ODETransformer(8, 2, 2, cross_attention=True)).double()
    x, context = leaves((2, 3, 8), (2, 3, 8))
    sources = [x, context, *model.parameters()]

    def gradients(solver):
        model.solver = solver
        with sdpa_kernel(SDPBackend.MATH):
            solution = model.solve(x, KEEP, context, kinetic=True)
            loss = solution.state.sin().sum() + solution.kinetic
            first = torch.autograd.grad(loss, sources, create_graph=True)
            second = torch.autograd.grad(sum(grad.square().sum() for grad in first), sources)
        return [torch.cat([grad.flatten() for grad in grads]) for grads in (first, second)]

    assert against_backprop(limited(method, None, steps=4), gradients) < 1e-10
