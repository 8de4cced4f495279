"""Times, steps and conditions for each sample of a transformer."""

import pytest
import torch
from helpers import MODES, gap, shaken
from torch import nn

import odeformer as of
from odeformer.transformer.blocks import BLOCKS

EACH = of.Solver("bosh3", per_sample=True, rtol=1e-2, atol=1e-2)
KEEP = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0], [0, 1, 1, 1]]).bool()
UNTIL = torch.tensor([0.4, 2.0, 3.5], dtype=torch.float64)
TIMES = torch.tensor([[0.1, torch.nan], [0.0, 1.0], [1.3, 3.5]], dtype=torch.float64)


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


class Driven(nn.Module):
    returns_slope = True

    def __init__(self, dim):
        super().__init__()
        self.mix = nn.Linear(dim + 2, dim)

    def forward(self, x, t, *, attention_mask, condition, pace, shared, **_):
        mean = (x * attention_mask[..., None]).mean(1, keepdim=True)
        goal = self.mix(torch.cat([x + mean, condition], -1)).tanh() * t.reshape(-1, 1, 1).cos()
        return pace["of each"].sigmoid() * (goal + shared - x)


def assert_alike_alone(model, solver, x, **keywords):
    """Alone, a sample has plain numbers as its times."""

    def outcome(state, path):
        loss = state[KEEP].sin().sum() + path[:, KEEP].cos().sum()
        sources = [each for each in tensors if each.requires_grad]
        return [state[KEEP], path[:, KEEP], *torch.autograd.grad(loss, [*sources, *weights])]

    tensors = [x, *torch.utils._pytree.tree_leaves(keywords)]
    weights, parts = list(model.parameters()), []
    for n, end in enumerate(UNTIL.tolist()):
        own = torch.utils._pytree.tree_map(
            lambda a, n=n: a[n : n + 1] if len(a) > 1 else a, keywords
        )
        own |= {"until": end, "times": TIMES[n].nan_to_num(end)}
        alone = solver.replace(gradient="backprop")
        parts.append(model.solve(x[n : n + 1], KEEP[n : n + 1], solver=alone, **own))
    whole = model.solve(x, KEEP, until=UNTIL, times=TIMES, solver=solver, **keywords)
    wanted = outcome(torch.cat([p.state for p in parts]), torch.cat([p.path for p in parts], 1))
    assert gap(outcome(whole.state, whole.path), wanted) < 1e-9


@pytest.mark.parametrize("gradient", ["backprop", "checkpoint", "adjoint"])
@pytest.mark.parametrize("solver", [EACH, of.Solver("midpoint"), of.Solver("leapfrog")])
def test_everything_of_a_sample_stays_with_it_in_a_users_block(solver, gradient):
    model = of.ODETransformer(1, 1, 2, block=Driven, weight_sets=2, condition_dim=2).double()
    x, condition, pace, shared = leaves((3, 4, 1), (3, 4, 2), (3, 1, 1), (1, 4, 1))
    keywords = {"condition": condition, "pace": {"of each": pace}, "shared": shared}
    assert_alike_alone(model, solver.replace(gradient=gradient), x, **keywords)


@pytest.mark.parametrize(
    ("settings", "gradient"),
    [
        ({"weight_sets": 2, "sandwich": 1, "rotary": 100, "convolution": 3}, "adjoint"),
        ({"block": "sas", "norm": "rms"}, "backprop"),
        ({"block": "post-norm", "causal": True}, "checkpoint"),
        ({"block": "near-attention"}, "backprop"),
        ({"weight_sets": 2, "basis": "smooth"}, "adjoint"),
    ],
)
def test_everything_of_a_sample_stays_with_it_in_a_built_in_block(settings, gradient):
    model = of.ODETransformer(4, 2, 2, cross_attention=True, condition_dim=2, **settings)
    x, context, condition, bias = leaves((3, 4, 4), (3, 4, 4), (3, 2), (3, 1, 4, 4))
    keywords = {"context": context, "context_mask": KEEP.flip(0), "condition": condition}
    solver = EACH.replace(gradient=gradient, min_step=0.25)
    assert_alike_alone(shaken(model).double(), solver, x, attention_bias=bias, **keywords)


def test_steps_divide_each_samples_own_interval():
    model, (x,) = shaken(of.ODETransformer(4, 2, 2)).double(), leaves((3, 4, 4))
    solver = of.Solver("rk4", steps=3)
    ends = model(x, until=UNTIL, solver=solver)
    assert model.stats.nfe == 12
    assert gap(ends[2:], of.solve(model.field(), x[2:], 0, 3.5, solver).state) < 1e-12


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("gradient", ["backprop", "checkpoint", "adjoint"])
def test_a_sample_keeps_its_dropout_when_others_leave(own, gradient):
    class Dropped(nn.Dropout):
        def forward(self, x, t, **_):
            return x + super().forward(x.sin())

    settings = {"block": lambda dim: Dropped(0.5)} if own else {"dropout": 0.5}
    model, (x,) = of.ODETransformer(4, 2, 2, weight_sets=2, **settings).double(), leaves((3, 4, 4))
    results = []
    for until, mode in (UNTIL, gradient), (UNTIL[2].item(), "backprop"):
        torch.manual_seed(1)
        end = model(x, until=until, solver=EACH.replace(gradient=mode))[2]
        results.append([end, *torch.autograd.grad(end.sin().sum(), x)])
    assert gap(*results) < 1e-9


def test_what_cannot_trace_times_for_each_sample_says_so():
    model, x = of.ODETransformer(4, 2, 2), torch.randn(3, 4, 4)
    with pytest.raises(ValueError, match="times that all samples share"):
        torch.export.export(model, (x,), {"until": UNTIL})
    with pytest.raises(ValueError, match="vmap cannot batch until"):
        torch.vmap(lambda x, until: model(x[None], until=until))(x, UNTIL)


def test_a_slope_is_not_rounded_by_the_state_and_sees_the_true_time():
    class Creeping(nn.Module):
        returns_slope = True

        def forward(self, x, t, **_):
            return torch.stack([0 * t, 1e-12 * t], -1)[:, None] * x[..., :1].sign()

    model = of.ODETransformer(2, 1, 1, block=lambda dim: Creeping(), solver=of.Solver("midpoint"))
    end = model(torch.tensor([[[1.0, 1e-3]]]), until=torch.tensor([1000.0]))
    assert (end[0, 0, 1] - 1e-3).item() == pytest.approx(5e-7, rel=0.02)


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("shape", [(3, 2), (3, 4, 2)])
def test_a_condition_starts_with_no_effect_and_then_acts_as_t_does(block, shape):
    def build(**settings):
        torch.manual_seed(0)
        return of.ODETransformer(4, 2, 1, block=block, **settings).double()

    plain, model = build(), build(condition_dim=2)
    x, condition = leaves((3, 4, 4), shape)
    assert gap(model(x, condition=condition), plain(x)) < 1e-12
    for name, weight in model.named_parameters():
        if name.endswith("condition"):  # at t = 0 each wave is 1
            nn.init.normal_(weight)
            plain.get_parameter(name.replace("condition", "time")).data[0] = weight.sum(1).view(
                3, 4
            )
    assert gap(model(x, condition=torch.ones_like(condition)), plain(x)) < 1e-12


@pytest.mark.parametrize("mode", ["checkpoint", "adjoint", "backsolve", "reversible"])
def test_a_conditions_gradient_is_backprops(mode):
    model = shaken(of.ODETransformer(4, 2, 2, condition_dim=2, sandwich=1)).double()
    (x, source), results = leaves((3, 4, 4), (3, 4, 2)), []
    for gradient in (mode, "backprop"):
        condition = source.exp().where(KEEP[..., None], torch.nan)
        solver = MODES[mode].replace(steps=16, gradient=gradient)
        loss = model(x, KEEP, condition=condition, solver=solver)[KEEP].sin().sum()
        results.append(torch.autograd.grad(loss, [source, *model.parameters()]))
    assert gap(*results) < (1e-4 if mode == "backsolve" else 1e-10)


def test_a_conditioned_transformer_is_stored_with_its_solver(tmp_path):
    model = shaken(of.ODETransformer(4, 2, 2, condition_dim=2, solver=EACH.replace(min_step=0.1)))
    model.save_pretrained(tmp_path)
    loaded, x, condition = of.load(tmp_path), torch.randn(3, 4, 4), torch.randn(3, 2)
    assert loaded.solver == model.solver
    assert torch.equal(loaded(x, condition=condition), model(x, condition=condition))


@pytest.mark.parametrize(
    ("settings", "call", "message"),
    [
        ({}, {"until": torch.ones(2)}, r"until must .* \(batch,\) = \(3,\)"),
        ({}, {"until": -torch.ones(3)}, "until must be a number of at least 0"),
        ({}, {"condition": torch.ones(3, 2)}, "built with condition_dim"),
        ({"condition_dim": 2}, {"condition": torch.ones(3, 5)}, r"= \(3, 2\) or .* \(3, 4, 2\)"),
        ({"condition_dim": 2}, {"condition": torch.ones(3, 2).long()}, "Embed a class"),
        ({"condition_dim": 2}, {}, "zeros for no condition"),
        ({"block": Driven, "solver": EACH}, {"shared": torch.ones(4, 4)}, "first dimension of 1"),
    ],
)
def test_a_wrong_input_is_named_with_the_shape_that_is_wanted(settings, call, message):
    with pytest.raises(ValueError, match=message):
        of.ODETransformer(4, 2, 2, **settings)(torch.randn(3, 4, 4), **call)
