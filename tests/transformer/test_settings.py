"""The block's settings and the call's arguments, against formulas and layers of transformers."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import BLOCKS, MODES, gap, shaken
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import odeformer as of
from odeformer.tasks.text.decoding import Decoder
from odeformer.transformer.masks import sliding

ALL = {"rotary": 100, "kv_heads": 2, "head_dim": 6, "qk_norm": True, "convolution": 3}
ALL |= {"activation": "swiglu", "bias": True}


def build(depth=2, **settings):
    return shaken(of.ODETransformer(8, 4, depth, **(ALL | settings))).double()


def tokens(*shape):
    return torch.randn(*shape, 8, dtype=torch.float64)


def turned(vector, position, base):
    """Pair by pair, with each axis's run of pairs going from one radian a step downwards."""
    half, result = len(vector) // 2, vector.clone()
    for axis, pairs in enumerate(torch.arange(half).tensor_split(len(position))):
        for n, i in enumerate(pairs):
            angle = position[axis] / base ** (n / len(pairs))
            a, b = vector[i], vector[i + half]
            result[i] = a * math.cos(angle) - b * math.sin(angle)
            result[i + half] = a * math.sin(angle) + b * math.cos(angle)
    return result


def tap(weight, row, column, on_a_grid):
    if weight.ndim == 3:
        return weight[:, row, column]
    return weight[:, row] * weight[:, column] if on_a_grid else weight[:, column]


def naive_field(block, t, x, depth, places, sees, bias, causal):
    """The parallel block with every setting, for one sample whose tokens are at (row, column)."""
    waves = [math.cos(k * math.pi * t / depth) for k in (1, 2, 3, 4)]
    scale, shift, gate = sum(w * row for w, row in zip(waves, block.norm.time, strict=True))
    h = (x - x.mean(1, True)) / (x.var(1, False, True) + 1e-5).sqrt()
    h = h * (block.norm.weight + scale) + block.norm.bias + shift
    read, centre = h.clone(), 2 if causal else 1
    for i, here in enumerate(places):
        for j, there in enumerate(places):
            row, column = (b - a + centre for a, b in zip(here, there, strict=True))
            if sees[i, j] and 0 <= row < 3 and 0 <= column < 3:
                read[i] += tap(block.norm.convolution.weight, row, column, places[-1][0]) * h[j]
    part = block.attention
    q, k, v = (read @ part.qkv.weight.T + part.qkv.bias).view(len(x), 8, 6).split([4, 2, 2], 1)
    q, k = (
        y / (y.square().mean(2, True) + 1e-5).sqrt() * norm.weight
        for y, norm in ((q, part.q_norm), (k, part.k_norm))
    )
    axes = places if places[-1][0] else [place[1:] for place in places]
    heads = []
    for n in range(4):
        qs, ks = (
            torch.stack([turned(row, at, 100) for row, at in zip(y, axes, strict=True)])
            for y in (q[:, n], k[:, n // 2])
        )
        logits = (qs @ ks.T / math.sqrt(6) + bias[n]).masked_fill(~sees, -math.inf)
        heads.append(logits.softmax(1) @ v[:, n // 2])
    a, b = (read @ block.mlp.up.weight.T + block.mlp.up.bias).chunk(2, 1)
    mlp = (a * a.sigmoid() * b) @ block.mlp.down.weight.T + block.mlp.down.bias
    return (1 + gate) * (mlp + torch.cat(heads, 1) @ part.out.weight.T + part.out.bias)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("grid", [None, (2, 3)])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("convolution", [3, [3, 3]])
@torch.no_grad()
def test_the_field_is_its_formula(causal, grid, masked, convolution):
    model = build(3, causal=causal, convolution=convolution)
    x, bias = tokens(1, 6), torch.randn(4, 6, 6).double()
    places = [divmod(n, 3 if grid else 6) for n in range(6)]
    mask = (torch.rand(1, 6, 6) < 0.6) | torch.eye(6).bool() if masked else None
    sees = mask[0] if masked else torch.ones(6, 6).bool()
    field = model.field(mask, grid=grid, attention_bias=bias)
    for t, held in ((0.7, 0.7), (5.0, 3.0)):
        wanted = naive_field(
            model.blocks[0], held, x[0], 3, places, sees.tril() if causal else sees, bias, causal
        )
        assert gap(field(t, x)[0], wanted) < 1e-10


@pytest.mark.parametrize(("size", "grid"), [(3, None), (3, (2, 3)), ([3, 3], (2, 3))])
def test_every_weight_of_the_convolution_gets_a_gradient(size, grid):
    model = build(convolution=size)
    model(tokens(2, 6), grid=grid).sin().sum().backward()
    assert model.blocks[0].norm.convolution.weight.grad.all()


@pytest.mark.parametrize(("causal", "length", "size"), [(False, 4, 3), (True, 4, 3), (False, 2, 6)])
def test_the_tuned_operators_have_their_first_and_second_derivatives(causal, length, size):
    model = build(1, causal=causal, convolution=size, activation="relu2", qk_norm=False)
    name = "blocks.0.norm.convolution.weight"

    def call(x, taps):
        with sdpa_kernel(SDPBackend.MATH):
            return torch.func.functional_call(model, {name: taps}, (x,))

    inputs = tokens(1, length).requires_grad_(), model.get_parameter(name)
    assert torch.autograd.gradcheck(call, inputs, fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)


def test_one_size_takes_stored_weights_of_a_square():
    stored, model, x = build(convolution=[3, 3]), build(convolution=3), tokens(2, 6)
    model.load_state_dict(stored.state_dict())
    assert torch.equal(model(x, grid=(2, 3)), stored(x, grid=(2, 3)))


@pytest.mark.parametrize("shift", [0, 0.3])
def test_real_positions_turn_by_their_distances(shift):
    model, x = build(convolution=None), tokens(1, 6)
    times = torch.tensor([[0, 0.5, 0.75, 3, 3.25, 9]]).double()
    slowed = build(convolution=None, rotary_scaling={"rope_type": "linear", "factor": 4})
    slowed.load_state_dict(model.state_dict())
    wanted = slowed(x, positions=(4 * times).long())
    assert gap(model(x, positions=times + shift), wanted) < 1e-10


def test_the_settings_give_a_qwen3_layer():
    qwen = pytest.importorskip("transformers.models.qwen3.modeling_qwen3")
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 6}
    config = qwen.Qwen3Config(hidden_size=8, intermediate_size=32, num_hidden_layers=1, **sizes)
    config._attn_implementation = "sdpa"
    theirs, x = shaken(qwen.Qwen3DecoderLayer(config, 0)), torch.randn(2, 5, 8)
    positions = torch.tensor([[3, 4, 9, 10, 50]])
    turn = qwen.Qwen3RotaryEmbedding(config)(x, positions)
    wanted = theirs(x, position_embeddings=turn)

    settings = ALL | {"rotary": 10000, "convolution": None, "bias": False, "norm": "rms"}
    settings |= {"norm_eps": 1e-6, "causal": True, "time_conditioning": False}
    ours, part, mlp = (
        of.ODETransformer(8, 4, 1, block="sequential", **settings),
        theirs.self_attn,
        theirs.mlp,
    )
    sources = {
        "attention_norm": [theirs.input_layernorm],
        "attention.qkv": [part.q_proj, part.k_proj, part.v_proj],
        "attention.q_norm": [part.q_norm],
        "attention.k_norm": [part.k_norm],
        "attention.out": [part.o_proj],
        "mlp_norm": [theirs.post_attention_layernorm],
        "mlp.up": [mlp.gate_proj, mlp.up_proj],
        "mlp.down": [mlp.down_proj],
    }
    weights = {f"{name}.weight": torch.cat([m.weight for m in ms]) for name, ms in sources.items()}
    ours.blocks[0].load_state_dict(weights)
    assert (ours(x, positions=positions) - wanted).abs().max() < 1e-5


def test_relu2_is_the_square_of_relu():
    mlp, x = build(activation="relu2").blocks[0].mlp, tokens(3)
    assert gap(mlp(x), mlp.down(mlp.up(x).clamp(min=0) ** 2)) < 1e-12


@pytest.mark.parametrize("block", BLOCKS[:3])
def test_with_zero_init_the_solve_starts_as_the_identity(block):
    model = of.ODETransformer(8, 2, 2, block=block, zero_init=True, cross_attention=True)
    x = torch.randn(2, 3, 8)
    assert torch.equal(model(x, context=x), x)


@pytest.mark.parametrize("block", BLOCKS)
def test_bias_decides_for_every_matrix(block):
    for bias in (False, True):
        model = build(block=block, bias=bias, cross_attention=True)
        assert {m.bias is not None for m in model.modules() if isinstance(m, nn.Linear)} == {bias}


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("causal", [False, True])
def test_shifting_padding_and_packing_change_nothing(block, causal):
    model, a, b = (
        build(block=block, causal=causal).float(),
        torch.randn(1, 4, 8),
        torch.randn(1, 3, 8),
    )
    wanted = torch.cat([model(a), model(b)], 1)
    assert gap(model(a, positions=torch.arange(4)[None] + 100_000), model(a)) < 1e-5
    padded = F.pad(a, (0, 0, 2, 1), value=math.nan)
    assert gap(model(padded, ~padded[..., 0].isnan())[:, 2:6], model(a)) < 1e-5
    text = torch.tensor([[1, 1, 1, 1, 2, 2, 2, 0]])
    same = (text[:, :, None] == text[:, None]) & (text > 0)[:, None]
    packed = torch.cat([a, b, torch.full((1, 1, 8), math.nan)], 1)
    assert gap(model(packed, same)[:, :7], wanted) < 1e-5


def test_a_query_that_sees_nothing_sees_itself():
    model, x, mask = build(convolution=None), tokens(1, 3), torch.ones(1, 3, 3).bool()
    mask[0, 1] = False
    assert gap(model(x, mask)[:, 1], model(x[:, 1:2])[:, 0]) < 1e-10


class Gained(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.mix = nn.Linear(dim, dim)

    def forward(self, x, t, *, pair, grid, attention_mask, causal, context, context_mask):
        return x + grid[0] * pair[0] * self.mix(x + pair[1]).tanh()


@pytest.mark.parametrize("basis", ["piecewise", "smooth"])
@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("mode", ["checkpoint", "adjoint", "backsolve", "reversible"])
def test_every_mode_gives_the_calls_tensors_their_gradient(mode, own, basis):
    shared = {"weight_sets": 2, "basis": basis}
    model = of.ODETransformer(8, 2, 2, block=Gained, **shared) if own else build(**shared)
    x, given, results = tokens(2, 6), 0.3 * torch.randn(6, 8 if own else 6).double(), []
    inputs = [x.requires_grad_(), given.requires_grad_(), *model.double().parameters()]
    for gradient in (mode, "backprop"):
        model.solver = MODES[mode].replace(steps=6, gradient=gradient)
        extra = {"pair": (given, given.sin())} if own else {"attention_bias": given}
        y = model(x, torch.ones(2, 6, 6).tril(), grid=(2, 3), until=2.5, **extra)
        results.append(torch.autograd.grad(y.sin().sum(), inputs))
    bound = 0.05 if mode == "backsolve" else 1e-10
    assert gap(*results) < bound and gap(results[0][1], results[1][1]) < bound


@pytest.mark.parametrize("method", ["euler", "rk4", "leapfrog", "dopri5"])
@torch.no_grad()
def test_until_stops_on_the_way(method):
    steps = {"rtol": 1e-8, "atol": 1e-8} if method == "dopri5" else {"steps": 4}
    model, x = build(weight_sets=2, solver=of.Solver(method, **steps)), tokens(2, 3)
    for until, wanted in zip((0, 0.5, 1.3), model.solve(x, times=[0, 0.5, 1.3]).path, strict=True):
        assert gap(model(x, until=until), wanted) < 1e-6


def test_until_goes_on_with_the_last_field_at_the_same_step_size():
    model, x = build(weight_sets=2, solver=of.Solver(steps=4)), tokens(2, 3)
    wanted = model(x)
    for size in (0.5, 0.5, 0.2):
        wanted = wanted + size * model.field()(2.0, wanted)
    assert gap(model(x, until=3.2), wanted) < 1e-10


class Given(nn.Module):
    """An embedding without positions."""

    def __init__(self):
        super().__init__()
        self.table = tokens(9)

    def forward(self, ids, keep):
        return self.table[ids]

    def at(self, ids, positions):
        return self.table[ids]


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("window", [None, 2, 4])
@torch.no_grad()
def test_the_cache_gives_the_whole_pass(block, window):
    model = build(block=block, causal=True, sandwich=1, solver=of.Solver("heun2")).eval()
    ids, embedding = torch.randint(9, (2, 9)), Given()
    keep = torch.arange(9) >= torch.tensor([[0], [2]])
    wanted = model(embedding(ids, keep), sliding(9, window or 9, keep, ids.device))
    decoder = Decoder(model, embedding, True, window=window)
    got = torch.stack([decoder.last(ids[:, :n], keep[:, :n]) for n in range(3, 10)], 1)
    assert gap(got, wanted[:, 2:]) < 1e-10


@pytest.mark.parametrize("whole", [False, True])
def test_compiled_and_exported_they_give_the_same(whole):
    model, x = build(causal=True).float(), torch.randn(2, 6, 8)
    call = {"attention_mask": torch.rand(2, 6, 6) < 0.7, "grid": (2, 3), "until": 1.5}
    call |= {"attention_bias": torch.randn(6, 6)}
    wanted, options = model(x, **call), {"backend": "eager", "fullgraph": True}
    if whole:
        assert gap(torch.export.export(model, (x,), call).module()(x, **call), wanted) < 1e-5
        model = torch.compile(model, **options)
    else:
        model.compile(**options)
    assert gap(model(x, **call), wanted) < 1e-5


@pytest.mark.parametrize(
    ("settings", "call", "message"),
    [
        ({"kv_heads": 3}, {}, "does not divide heads=4. Choose one of: 1, 2, 4"),
        ({"head_dim": 5}, {}, "even head_dim"),
        ({"block": Gained}, {}, "your own would ignore it"),
        ({"head_dim": 2}, {"grid": (2, 3)}, "head_dim to at least 4"),
        ({}, {"grid": (2, 2)}, "product is the 6 tokens"),
        ({}, {"positions": torch.arange(6)}, r"\(batch, tokens\) = \(2, 6\)"),
        ({}, {"positions": torch.rand(2, 6).bfloat16()}, "too coarse"),
        ({"rotary": None}, {"positions": torch.ones(2, 6).long()}, "built with rotary"),
        ({}, {"attention_bias": torch.rand(2, 6, 6)}, r"\(2, 4, 6, 6\)"),
        ({}, {"attention_bias": torch.ones(6, 6).bool()}, "booleans as attention_mask"),
        ({}, {"attention_mask": torch.ones(2, 5, 6)}, r"\(2, 6, 6\)"),
        ({}, {"until": -1}, "at least 0"),
        ({}, {"position": 1}, "positions, grid, attention_bias"),
    ],
)
def test_a_mistake_is_named_with_its_cure(settings, call, message):
    with pytest.raises(ValueError, match=message):
        build(**settings)(tokens(2, 6), **call)
