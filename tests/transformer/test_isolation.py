"""A solve shares nothing with its surroundings: no random numbers, no memory, no padding."""

import threading

import pytest
import torch
import torch.nn.functional as F
from helpers import MODES, gap, shaken
from torch import nn
from torch.utils.checkpoint import checkpoint

import odeformer as of

SOLVERS = [*MODES.values(), of.Solver("dopri5"), of.Solver("dopri5", gradient="adjoint")]
DROPOUTS = {
    "module": nn.Dropout(0.4),
    "function": lambda x: F.dropout(x, 0.4),
    "as on a GPU": lambda x: torch.native_dropout(x, 0.4, True)[0],
    "noise": lambda x: x * torch.rand_like(x) * torch.rand(x.shape),
}


def draw_in_another_thread(*_):
    thread = threading.Thread(target=torch.rand, args=(int(next(draw_in_another_thread.sizes)),))
    thread.start()
    thread.join()


draw_in_another_thread.sizes = iter(range(1, 10**6))


class Layer(nn.Module):
    def __init__(self, drop, before=lambda: None):
        super().__init__()
        self.mix, self.drop, self.before = nn.Linear(4, 4), drop, before

    def forward(self, x, t, **_):
        self.before()
        return x + self.drop(self.mix(x).tanh())


@pytest.mark.parametrize("drop", DROPOUTS)
def test_a_users_dropout_repeats_while_another_thread_draws(drop):
    model = of.ODETransformer(
        4, 1, 2, block=lambda _: Layer(DROPOUTS[drop], draw_in_another_thread)
    )
    x, field = torch.randn(3, 5, 4), model.field()
    first = field(0.0, x)
    assert all(torch.equal(field(0.0, x), first) for _ in range(3))
    assert not torch.equal(model.field()(0.0, x), first)


@pytest.mark.parametrize("solver", SOLVERS[1:], ids=lambda s: f"{s.method}-{s.gradient}")
@pytest.mark.parametrize("drop", [nn.Identity(), nn.Dropout(0.3)])
def test_a_gradient_is_the_same_while_another_thread_draws(solver, drop, monkeypatch):
    """The other thread draws whenever a mask is made, and in each evaluation."""
    model = of.ODETransformer(4, 1, 2, block=lambda _: Layer(drop), weight_sets=2, dropout=0.3)
    loss, ones = model(torch.randn(2, 3, 4), solver=solver).sin().sum(), torch.ones
    quiet = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    monkeypatch.setattr(torch, "ones", lambda *a, **k: draw_in_another_thread() or ones(*a, **k))
    monkeypatch.setattr(torch.Tensor, "tanh", lambda x: draw_in_another_thread() or torch.tanh(x))
    assert gap(torch.autograd.grad(loss, list(model.parameters())), quiet) == 0


def test_another_threads_numbers_are_not_taken_for_the_fields():
    x, solver = torch.ones(2, requires_grad=True), of.Solver("dopri5", gradient="adjoint")
    end = of.solve(lambda t, x: draw_in_another_thread() or -x, x, 0, 1, solver).state
    assert gap(torch.autograd.grad(end.sum(), x)[0], end) < 1e-3


def test_dropout_under_torchs_checkpoint_gets_its_gradient_or_is_refused():
    def drop(x):
        return checkpoint(lambda x: F.dropout(x, 0.4), x, use_reentrant=False)

    model, x = (
        of.ODETransformer(4, 1, 2, block=lambda _: Layer(drop)).double(),
        torch.randn(1, 2, 4),
    )
    seeded = lambda x: (torch.manual_seed(1), model(x))[1]  # noqa: E731
    assert torch.autograd.gradcheck(seeded, x.double().requires_grad_())
    model.blocks[0].layer.before = draw_in_another_thread
    with pytest.raises(of.SolveError, match="another thread"):
        model(x.double())


@pytest.mark.parametrize("solver", SOLVERS, ids=lambda s: f"{s.method}-{s.gradient}")
def test_a_field_may_work_in_place(solver):
    mix, start, results = nn.Linear(4, 4), torch.randn(3, 4), []
    for in_place in (False, True):
        x = start.clone().requires_grad_()

        def f(t, x, in_place=in_place):
            return mix(F.elu(x, inplace=in_place))

        end = of.solve(f, x, 0, 2, solver, params=mix.parameters()).state
        results.append([end, *torch.autograd.grad(end.sum(), [x, mix.weight])])
        assert torch.equal(x, start)
    assert gap(*results) < 1e-5


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_field_may_reuse_its_output_and_its_input(mode):
    with mode():
        x, out, solver = torch.ones(3), torch.empty(3), of.Solver("rk4", steps=4)
        for f in lambda t, x: torch.neg(x, out=out), lambda t, x: x.neg_():
            assert gap(of.solve(f, x, 0, 1, solver).state, x / torch.e) < 1e-4


def test_a_field_that_begins_to_work_in_place_later_is_refused():
    with pytest.raises(ValueError, match="in place"):
        of.solve(lambda t, x: x.neg_() if t > 0 else -x, torch.ones(3), 0, 2, of.Solver())


def test_a_block_may_add_to_its_input():
    class Adding(Layer):
        def forward(self, x, t, **_):
            return x.add_(self.mix(x.tanh()))

    model, x = of.ODETransformer(4, 1, 1, block=lambda _: Adding(None)), torch.randn(2, 3, 4)
    assert gap(model(x), x + model.blocks[0].layer.mix(x.tanh())) < 1e-6


@pytest.mark.parametrize("block", ["parallel", "sas"])
def test_nan_under_the_mask_changes_no_result_and_no_gradient(block):
    model = shaken(of.ODETransformer(8, 2, 2, block=block, rotary=100, convolution=3))
    keep, results = torch.tensor([[1, 1, 0], [0, 1, 1]]).bool(), []
    x, positions, bias = torch.randn(2, 3, 8), torch.rand(2, 3), torch.randn(2, 1, 3, 3)
    pairs = (keep[:, :, None] & keep[:, None])[:, None]
    for filling in (0.0, torch.nan):
        keywords = {"positions": positions.where(keep, filling)}
        keywords["attention_bias"] = bias.where(pairs, filling)
        y = model(x.where(keep[..., None], filling), keep, **keywords)[keep]
        results.append([y, *torch.autograd.grad(y.sum(), list(model.parameters()))])
    assert gap(*results) == 0


def test_a_compiled_part_of_a_block_stays_compiled_and_drops_alike():
    graphs = []
    drop = torch.compile(nn.Dropout(0.4), backend=lambda graph, _: graphs.append(graph) or graph)
    field, x = of.ODETransformer(4, 1, 2, block=lambda _: Layer(drop)).field(), torch.randn(2, 9, 4)
    assert torch.equal(field(0.0, x), field(0.0, x))
    assert len(graphs) == 1
