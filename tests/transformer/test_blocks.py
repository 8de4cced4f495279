"""Each block against its formula, written out with explicit matrices."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import BLOCKS, gap, shaken

import odeformer as of

HEADS = 2
KEEP = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0], [0, 0, 1, 1, 1]]).bool()


def normed(norm, x):
    if norm.kind == "none":
        return x
    if norm.kind == "rms":
        return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * norm.weight
    x = x - x.mean(-1, keepdim=True)
    return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * norm.weight + norm.bias


def affine(part, x):
    return x @ part.weight.T + (0 if part.bias is None else part.bias)


def mlp(part, x):
    return affine(part.down, F.gelu(affine(part.up, x)))


def matrix(q, k, causal):
    logits = q @ k.T / math.sqrt(q.shape[1])
    later = torch.ones_like(logits).triu(1).bool()
    return logits.masked_fill(later & causal, -math.inf).softmax(1)


def attention(part, x, causal):
    q, k, v = (p.chunk(HEADS, 1) for p in affine(part.qkv, x).chunk(3, 1))
    heads = [matrix(q[h], k[h], causal) @ v[h] for h in range(HEADS)]
    return affine(part.out, torch.cat(heads, 1))


def shaped(part, x, causal, first):
    q, k = (p.chunk(HEADS, 1) for p in (x @ part.qk.weight.T).chunk(2, 1))
    if first:
        x = x @ (part.value.a * torch.eye(x.shape[1]) + part.value.b * part.value.delta.weight).T
    heads = []
    for h, own in enumerate(x.chunk(HEADS, 1)):
        a, c = matrix(q[h], k[h], causal), matrix(0 * q[h], k[h], causal)
        heads.append(
            (part.alpha[h] * torch.eye(len(x)) + part.beta[h] * a - part.gamma[h] * c) @ own
        )
    return torch.cat(heads, 1)


def layer(kind, b, x, causal, first):
    """L(X) for one sequence without padding."""
    if kind == "parallel":
        h = normed(b.norm, x)
        return x + attention(b.attention, h, causal) + mlp(b.mlp, h)
    if kind == "bounded":
        goal, pace = affine(b.gates, layer("parallel", b, x, causal, first)).chunk(2, 1)
        return x + (goal.tanh() - x) / (1 + (1 - pace).exp())
    if kind in ("sequential", "macaron"):
        if kind == "macaron":
            x = x + mlp(b.first_mlp, normed(b.first_norm, x)) / 2
        x = x + attention(b.attention, normed(b.attention_norm, x), causal)
        return x + mlp(b.mlp, normed(b.mlp_norm, x)) / (2 if kind == "macaron" else 1)
    h = normed(b.norm, x)
    y = b.attention_gain * shaped(b.attention, h, causal, first)
    return y + b.mlp_gain * mlp(b.mlp, h if kind == "sas-p" else normed(b.mlp_norm, y))


@pytest.mark.parametrize("block", [*BLOCKS, "bounded"])
@pytest.mark.parametrize("norm", ["layer", "rms", "none"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("sets", [1, 2])
def test_euler_steps_are_the_layers_of_the_formula(block, norm, causal, sets):
    settings = {"block": block, "norm": norm, "causal": causal, "weight_sets": sets}
    model = shaken(of.ODETransformer(8, HEADS, 2, time_conditioning=False, **settings), 0.2)
    x = torch.randn(3, 5, 8)
    got = model(x, KEEP)
    for row, keep in enumerate(KEEP):
        wanted = x[row, keep]
        for n in range(2):
            wanted = layer(block, model.blocks[n % sets], wanted, causal, sets == 2 and n == 0)
        assert gap(got[row, keep], wanted) < 1e-5
    assert gap(model(x[:1]), got[:1]) < 1e-5


@pytest.mark.parametrize("block", ["sas", "sas-p"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mask", [None, KEEP])
def test_shaped_attention_starts_as_the_identity(block, causal, mask):
    model = of.ODETransformer(8, HEADS, 1, block=block, norm="none", causal=causal)
    model.blocks[0].mlp_gain.data.zero_()
    x = torch.randn(3, 5, 8)
    assert gap(model(x, mask), x) < 1e-6


@pytest.mark.parametrize("block", ["sas", "sas-p"])
@pytest.mark.parametrize(
    "solver",
    [
        *map(of.Solver, ["leapfrog", "coupled"]),
        of.Solver("rk4", gradient="backsolve"),
        of.Solver(steps=2),
    ],
)
def test_blocks_without_a_skip_refuse_the_solvers_that_explode(block, solver):
    with pytest.raises(ValueError, match="checkpoint"):
        of.ODETransformer(8, HEADS, 6, block=block, solver=solver)
    model = of.ODETransformer(8, HEADS, 6, block=block, solver=of.Solver(steps=3))
    with pytest.raises(ValueError, match="checkpoint"):
        model.solver = solver


@pytest.mark.parametrize("block", BLOCKS)
def test_time_conditioning_starts_with_no_effect_and_can_gain_one(block):
    timed = of.ODETransformer(8, HEADS, 4, block=block)
    plain = of.ODETransformer(8, HEADS, 4, block=block, time_conditioning=False)
    assert not plain.load_state_dict(timed.state_dict(), strict=False).missing_keys
    x = torch.randn(2, 5, 8)
    assert gap(timed(x), plain(x)) < 1e-6
    field = shaken(timed).field()
    assert gap(field(0.0, x), field(2.0, x)) > 0.01


@pytest.mark.parametrize("block", ["sas", "sas-p"])
def test_time_never_gates_the_minus_x(block):
    model = of.ODETransformer(8, HEADS, 4, block=block)
    for name, weight in model.named_parameters():
        if name.endswith(".time"):
            weight.data[0, 2] = -1  # the gate is 1 - cos(πt / depth), which is zero at t = 0
    x = torch.randn(2, 5, 8)
    assert gap(model.field()(0.0, x), -x) < 1e-6
