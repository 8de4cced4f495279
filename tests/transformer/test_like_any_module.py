"""PyTorch's habits. In each gradient mode the answer is backprop's, or an error with the cause."""

import copy
from contextlib import nullcontext

import pytest
import torch
from helpers import MODES, gap, shaken
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.func import functional_call, grad, jvp, vmap
from torch.nn.utils import parametrizations, prune

import odeformer as of

OTHERS = ["checkpoint", "adjoint", "backsolve", "reversible"]
BASES = ["piecewise", "smooth"]


def build(**settings):
    torch.manual_seed(0)
    model = of.ODETransformer(8, 2, 2, **({"weight_sets": 2, "sandwich": 1} | settings))
    return shaken(model).double(), torch.randn(2, 4, 8, dtype=torch.float64)


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.drop = base, nn.Dropout(0.3)
        self.extra = nn.Linear(base.in_features, base.out_features, dtype=torch.float64)

    def forward(self, x):
        return self.base(x) + 0.3 * self.extra(self.drop(x))


class Wrapper(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block, self.gain = block, nn.Parameter(torch.tensor(0.7, dtype=torch.float64))

    def forward(self, *args):
        return self.gain * self.block(*args)


def swapped(model, x):
    weights = {name: 1.1 * weight for name, weight in model.named_parameters()}
    return functional_call(model, weights, (x,))


def hooked_gradients(model, x):
    for weight in model.parameters():
        weight.register_hook(lambda grad: grad / 2)
    return model(x)


def hooked_for_the_forward_pass(model, x):
    parts = [block.mlp for block in (*model.blocks, *model.after)]
    hooks = [part.register_forward_hook(lambda _, __, out: 2 * out) for part in parts]
    y = model(x)
    for hook in hooks:
        hook.remove()
    return y


def adapted_and_then_evaluating(model, x):
    for block in (*model.blocks, *model.before):
        block.mlp.up = Adapter(block.mlp.up)
    y = model(x)
    model.eval()
    return y


def wrapped(model, x):
    model.blocks = nn.ModuleList(map(Wrapper, model.blocks))
    return model(x)


def reparametrized(model, x):
    for block in model.blocks:
        parametrizations.weight_norm(block.mlp.up)
        prune.l1_unstructured(block.mlp.down, "weight", 0.3)
    return model(x)


def frozen_afterwards(model, x):
    y = model(x)
    model.blocks[0].mlp.requires_grad_(False)
    return y


def replicated(model, x):
    """As `nn.DataParallel` does it, which needs GPUs."""

    def replica_of(module):
        replica = module._replicate_for_data_parallel()
        replica._former_parameters = {n: w.clone() for n, w in module.named_parameters("", False)}
        vars(replica).update(dict.fromkeys(module._parameters) | replica._former_parameters)
        replica._modules = {name: replica_of(part) for name, part in module.named_children()}
        return replica

    return replica_of(model)(x)


@pytest.mark.parametrize("basis", BASES)
@pytest.mark.parametrize("mode", OTHERS)
@pytest.mark.parametrize(
    "habit",
    [
        swapped,
        hooked_gradients,
        hooked_for_the_forward_pass,
        adapted_and_then_evaluating,
        wrapped,
        reparametrized,
        frozen_afterwards,
        replicated,
    ],
)
def test_the_gradient_is_backprops(habit, mode, basis):
    results = []
    for gradient in (mode, "backprop"):
        model, x = build(basis=basis, solver=MODES[mode].replace(steps=4, gradient=gradient))
        habit(model, x.requires_grad_()).sin().sum().backward()
        results.append([x.grad, *[p.grad for p in model.parameters() if p.requires_grad]])
    assert gap(*results) < (0.02 if mode == "backsolve" else 1e-10)


def test_smooth_weights_refuse_a_change_to_a_later_set_alone():
    for change in (
        lambda mlp: mlp.register_forward_hook(print),
        lambda mlp: mlp.add_module("a", nn.ReLU()),
    ):
        model, x = build(basis="smooth")
        change(model.blocks[1].mlp)
        with pytest.raises(ValueError, match="only some sets"):
            model(x)


@pytest.mark.parametrize("kind", [CheckpointImpl.NO_REENTRANT, CheckpointImpl.REENTRANT])
def test_smooth_weights_refuse_a_block_that_recomputes_itself(kind):
    model, x = build(basis="smooth")
    model.blocks = nn.ModuleList(checkpoint_wrapper(block, kind) for block in model.blocks)
    with pytest.raises(ValueError, match="cannot use torch's checkpoint"):
        model(x)


@pytest.mark.parametrize("mode", OTHERS)
def test_a_loss_collected_inside_the_field_is_right_or_refused(mode):
    def gradient(name):
        (model, x), side = build(solver=MODES[mode].replace(gradient=name)), []
        model.blocks[0].mlp.register_forward_hook(
            lambda _, __, out: side.append(out.square().sum())
        )
        return torch.autograd.grad(model(x).sum() + sum(side), list(model.blocks.parameters()))

    refused = pytest.raises(of.SolveError, match="from inside the field")
    with nullcontext() if mode == "checkpoint" else refused:
        assert gap(gradient(mode), gradient("backprop")) < 1e-10


@pytest.mark.parametrize("mode", OTHERS[1:])
def test_a_tensor_that_a_hook_brings_in_is_refused(mode):
    (model, x), steer = build(solver=MODES[mode]), torch.ones(8, requires_grad=True)
    model.blocks[1].mlp.register_forward_hook(lambda _, __, out: out + steer)
    with pytest.raises(ValueError, match="parameter of the block"):
        model(x)


class Normalised(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.norm, self.calls = nn.BatchNorm1d(dim), 0

    def forward(self, x, t, **_):
        self.calls += 1
        return x + self.norm(x.mT).mT.tanh()


@pytest.mark.parametrize("mode", OTHERS)
def test_the_backward_pass_leaves_running_statistics_alone_and_counters_running(mode):
    model, x = build(block=Normalised, solver=MODES[mode])
    y, layer = model(x), model.blocks[0].layer
    wanted, layer.calls = copy.deepcopy(model.state_dict()), 0
    y.sum().backward()
    assert all(torch.equal(value, wanted[name]) for name, value in model.state_dict().items())
    assert layer.calls > 0


@pytest.mark.parametrize("mode", OTHERS)
def test_buffers_that_change_the_result_are_refused(mode):
    model, x = build(solver=MODES[mode], sandwich=0)
    up = parametrizations.spectral_norm(model.blocks[0].mlp.up)
    nn.init.normal_(up.parametrizations.weight.original)  # far from what its vectors estimate
    with pytest.raises(of.SolveError, match="repeat its own result"):
        model(x).sum().backward()


def test_the_state_dict_and_the_config_hold_everything(tmp_path):
    model, x = build()
    with torch.device("meta"):
        empty = of.ODETransformer.from_config(model.config).double()
        assert empty(x.to("meta")).shape == x.shape
    empty.to_empty(device="cpu").load_state_dict(model.state_dict())
    assert torch.equal(empty(x), model(x))
    model.depth, model.causal = 8, True
    deep = of.ODETransformer(8, 2, 8, weight_sets=2, sandwich=1, causal=True).double()
    deep.load_state_dict(model.state_dict())
    assert torch.equal(deep(x), model(x))
    with pytest.raises(ValueError, match="needs other weights"):
        model.weight_sets = 1


@pytest.mark.parametrize("basis", BASES)
@pytest.mark.parametrize("method", ["euler", "heun2", "leapfrog"])
def test_torch_func_works_on_a_fixed_grid(method, basis):
    model, x = build(basis=basis, solver=of.Solver(method), rotary=100, convolution=3, causal=True)
    weights, keep = dict(model.named_parameters()), torch.tensor([[1, 1, 1, 0], [1, 1, 1, 1]])

    def loss(weights, x, keep):
        return functional_call(model, weights, (x[None], keep[None])).sin().sum()

    each = vmap(grad(loss), (None, 0, 0))(weights, x, keep)
    wanted = torch.autograd.grad(loss(weights, x[1], keep[1]), list(weights.values()))
    assert gap([value[1] for value in each.values()], wanted) < 1e-9
    direction = torch.randn_like(x)
    slope = (model(x + 1e-4 * direction) - model(x - 1e-4 * direction)) / 2e-4
    assert gap(jvp(model, (x,), (direction,))[1], slope) < 1e-5


def test_under_vmap_a_failure_is_still_an_error():
    model, x = build()
    x[1] = torch.nan
    with pytest.raises(of.SolveError, match="non-finite"):
        vmap(model)(x[:, None])
    for solver in (*[MODES[mode] for mode in OTHERS], of.Solver("dopri5")):
        model.solver = solver
        with pytest.raises(ValueError, match="backprop|fixed method"):
            vmap(model)(x[:, None])


@pytest.mark.parametrize(
    "solver", [*MODES.values(), *[of.Solver(m, gradient="adjoint") for m in ("dopri5", "tsit5")]]
)
def test_an_overflow_that_the_scaler_expects_skips_an_update(solver):
    model, x = of.ODETransformer(8, 2, 2, solver=solver), torch.randn(2, 4, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    scaler, moved = torch.amp.GradScaler("cpu", 2.0**40, backoff_factor=2.0**-36), []
    for _ in range(2):
        before = model.blocks[0].mlp.up.weight.clone()
        with torch.autocast("cpu", torch.float16):
            loss = (model(x) @ torch.eye(8)).float().square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        moved.append(not torch.equal(before, model.blocks[0].mlp.up.weight))
    assert moved == [False, True]


@pytest.mark.parametrize("mode", MODES)
def test_the_output_can_be_changed_in_place(mode):
    model, x = build(solver=MODES[mode], sandwich=0)
    grads = [
        torch.autograd.grad(f(model(x)).sum(), model.parameters())
        for f in (torch.relu, torch.relu_)
    ]
    assert gap(*grads) == 0
