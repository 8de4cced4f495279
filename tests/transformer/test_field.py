import pytest
import torch
import torchdiffeq
from helpers import MODES, gap, shaken
from torch import nn

import odeformer as of


class Constant(nn.Module):
    """A layer whose field is its own number, so that the state adds up which sets were used."""

    def __init__(self, dim):
        super().__init__()
        self.value = nn.Parameter(torch.zeros(()))

    def forward(self, x, t, *, attention_mask, causal, context, context_mask):
        return x + self.value


class Dropping(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(dim, dim), nn.Tanh(), nn.Dropout(0.4))

    def forward(self, x, t, *, attention_mask, causal, context, context_mask):
        return x + self.inner(x if context is None else x + context.mean(1, keepdim=True))


def constants(depth, values, **settings):
    model = of.ODETransformer(2, 1, depth, block=Constant, weight_sets=len(values), **settings)
    for block, value in zip(model.blocks, values, strict=True):
        block.layer.value.data.fill_(value)
    return model.eval()


@pytest.mark.parametrize("method", ["euler", "rk4", "leapfrog"])
@pytest.mark.parametrize(("steps", "wanted"), [(1, 40), (2, 22), (4, 22), (3, 28)])
def test_a_step_uses_the_set_at_its_midpoint_and_the_later_on_a_boundary(method, steps, wanted):
    model = constants(4, [1, 10], solver=of.Solver(method, steps=steps))
    assert model(torch.zeros(1, 1, 2))[0, 0, 0].item() == pytest.approx(wanted, abs=1e-3)


@pytest.mark.parametrize("gradient", ["backprop", "adjoint"])
def test_an_adaptive_method_solves_set_by_set(gradient):
    model = constants(3, [1, 10, 100], solver=of.Solver("dopri5", gradient=gradient))
    end = model(torch.ones(1, 1, 2))[0, 0, 0]
    end.backward()
    assert end.item() == pytest.approx(112)
    assert [float(b.layer.value.grad) for b in model.blocks] == pytest.approx([1, 1, 1], abs=1e-4)
    assert model.stats.nfe < 100


def test_training_refuses_steps_that_leave_a_set_unused():
    model = of.ODETransformer(8, 2, 4, weight_sets=4, solver=of.Solver(steps=3))
    with pytest.raises(ValueError, match="at least 4 steps"):
        model(torch.randn(1, 2, 8))


def test_smooth_weights_have_no_jump_and_follow_each_set():
    field = constants(3, [1, 10, 100], basis="smooth").field()
    times = torch.linspace(0, 3, 601)
    values = torch.stack([field(t, torch.zeros(1, 1, 2))[0, 0, 0] for t in times])
    assert values.diff().abs().max() < 0.5  # piecewise weights jump by 90
    assert (values.diff() > 0).all()
    assert values[0] < 1.5 < 95 < values[-1]


@pytest.mark.parametrize("block", ["parallel", "sequential", "macaron", Dropping])
def test_dropout_is_drawn_once_for_a_solve(block):
    model = of.ODETransformer(8, 2, 2, block=block, dropout=0.3, solver=of.Solver("dopri5"))
    x, field = torch.randn(2, 5, 8), model.field()
    assert torch.equal(field(0.5, x), field(0.5, x))
    assert not torch.equal(field(0.5, x), model.field()(0.5, x))
    model(x)
    assert model.stats.nfe < 60
    assert torch.equal(model.eval()(x), model(x))


@pytest.mark.parametrize("mode", ["checkpoint", "adjoint", "backsolve", "reversible"])
def test_a_users_block_with_dropout_and_context_gets_the_right_gradient(mode):
    model = of.ODETransformer(4, 1, 2, block=Dropping).double()
    x, context = (torch.randn(2, 3, 4, dtype=torch.float64, requires_grad=True) for _ in range(2))
    results = []
    for gradient in (mode, "backprop"):
        torch.manual_seed(1)
        model.solver = MODES[mode].replace(steps=16, gradient=gradient)
        loss = model(x, context=context).sin().sum()
        results.append(torch.autograd.grad(loss, [x, context, *model.parameters()]))
    assert gap(*results) < 1e-5


def test_a_context_from_the_fields_own_weights_is_never_counted_twice():
    model, x = shaken(of.ODETransformer(8, 2, 1, cross_attention=True)), torch.randn(2, 3, 8)
    with pytest.raises(ValueError, match=r"twice. Use of\.solve"):
        torchdiffeq.odeint_adjoint(model.field(context=model(x, context=x)), x, torch.arange(2.0))

    def gradient(mode):
        field = model.field(context=model(x, context=x))
        end = of.solve(field, x, 0, 1, of.Solver(steps=3, gradient=mode)).state
        return torch.autograd.grad(end.sin().sum(), list(model.parameters()))

    assert gap(gradient("adjoint"), gradient("backprop")) < 1e-5


@pytest.mark.parametrize("odeint", [torchdiffeq.odeint, torchdiffeq.odeint_adjoint])
def test_the_field_works_with_torchdiffeq_itself(odeint):
    tight = {"rtol": 1e-8, "atol": 1e-8}
    model = of.ODETransformer(8, 2, 1, cross_attention=True, solver=of.Solver("dopri5", **tight))
    model = shaken(model).double()
    x, context = (torch.randn(2, 3, 8, dtype=torch.float64, requires_grad=True) for _ in range(2))
    keep = torch.tensor([[1, 1, 1], [1, 1, 0]])
    ours = model(x, keep, context)[keep.bool()]
    theirs = odeint(model.field(keep, context), x, x.new_tensor([0, 1]), **tight)[-1][keep.bool()]
    assert gap(theirs, ours) < 1e-6
    inputs = [x, context, *model.parameters()]
    assert gap(*(torch.autograd.grad(y.sin().sum(), inputs) for y in (theirs, ours))) < 1e-5
