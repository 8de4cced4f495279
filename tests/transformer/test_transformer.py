import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import BLOCKS, gap, shaken
from torch import nn

import odeformer as of

KEEP = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]]).bool()


def torch_encoder(final_norm=False, **settings):
    settings = {"norm_first": True, "batch_first": True, "dropout": 0.0} | settings
    layer = nn.TransformerEncoderLayer(16, 4, 24, **settings)
    norm = nn.LayerNorm(16) if final_norm else None
    return shaken(nn.TransformerEncoder(layer, 3, norm, enable_nested_tensor=False))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"activation": "gelu", "final_norm": True},
        {"activation": nn.SiLU(), "layer_norm_eps": 0.1},
        {"activation": nn.GELU("tanh"), "bias": False},
        {"batch_first": False},
    ],
)
def test_from_torch_gives_the_encoders_outputs(settings):
    encoder, x = torch_encoder(**settings), torch.randn(2, 5, 16)
    turn = (lambda x: x) if settings.get("batch_first", True) else (lambda x: x.transpose(0, 1))
    wanted = turn(encoder(turn(x), src_key_padding_mask=~KEEP))
    model = of.ODETransformer.from_torch(encoder)
    assert (model(x, KEEP) - wanted)[KEEP].abs().max() < 1e-5
    assert model.stats.nfe == 3


def test_from_torch_with_a_causal_mask():
    encoder, x = torch_encoder(), torch.randn(2, 5, 16)
    wanted = encoder(x, nn.Transformer.generate_square_subsequent_mask(5))
    assert gap(of.ODETransformer.from_torch(encoder, causal=True)(x), wanted) < 1e-5


def test_from_torch_takes_torchs_default_post_norm_layers():
    encoder, x = torch_encoder(norm_first=False), torch.randn(2, 5, 16)
    wanted = encoder(x, src_key_padding_mask=~KEEP)
    assert (of.ODETransformer.from_torch(encoder)(x, KEEP) - wanted)[KEEP].abs().max() < 1e-5


@pytest.mark.parametrize("basis", ["piecewise", "smooth"])
@pytest.mark.parametrize("autocast", [False, True])
def test_threads_may_share_a_model_with_a_solver_for_each_call(basis, autocast):
    model = shaken(of.ODETransformer(8, 2, 2, weight_sets=2, basis=basis, sandwich=1)).eval()
    x, own = torch.randn(2, 5, 8), model.solver
    solvers = [of.Solver(method, steps=n) for method in ("euler", "rk4") for n in range(1, 9)]

    def answer(solver):
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, autocast and solver.steps > 4):
            return model(x, solver=solver)

    def alone(solver):
        other = copy.deepcopy(model)
        other.solver = solver
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, autocast and solver.steps > 4):
            return other(x)

    with ThreadPoolExecutor(8) as pool:
        assert gap(list(pool.map(answer, solvers)), list(map(alone, solvers))) == 0
    assert model.solver is own
    assert model.solve(x, solver=of.Solver("rk4", steps=3)).stats.nfe == 12


def test_a_solver_for_one_call_is_checked_like_the_models_own():
    with pytest.raises(ValueError, match="no skip"):
        of.ODETransformer(8, 2, 2, block="sas")(torch.randn(1, 2, 8), solver=of.Solver("leapfrog"))


def test_cross_attention_is_that_of_torchs_decoder_layer():
    theirs = shaken(nn.TransformerDecoderLayer(8, 2, 32, 0.0, "gelu", 1e-5, True, True))
    settings = {"causal": True, "cross_attention": True, "time_conditioning": False}
    model = of.ODETransformer(8, 2, 1, block="sequential", **settings)
    names = {
        "attention_norm.": "norm1.",
        "cross_norm.": "norm2.",
        "mlp_norm.": "norm3.",
        "attention.qkv.": "self_attn.in_proj_",
        "attention.out.": "self_attn.out_proj.",
        "cross.out.": "multihead_attn.out_proj.",
        "mlp.up.": "linear1.",
        "mlp.down.": "linear2.",
    }
    old, new = theirs.state_dict(), {}
    for kind in ("weight", "bias"):
        new |= {ours + kind: old[name + kind] for ours, name in names.items()}
        both = old[f"multihead_attn.in_proj_{kind}"]
        new |= {f"cross.q.{kind}": both[:8], f"cross.kv.{kind}": both[8:]}
    model.blocks[0].load_state_dict(new)
    x, context = torch.randn(2, 3, 8), torch.randn(2, 5, 8)
    causal = nn.Transformer.generate_square_subsequent_mask(3)
    wanted = theirs(x, context, causal, memory_key_padding_mask=~KEEP)
    assert gap(model(x, context=context, context_mask=KEEP), wanted) < 1e-5


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("filling", [3.0, float("nan")])
def test_padding_on_either_side_changes_no_result(block, causal, filling):
    model = of.ODETransformer(
        8, 2, 2, block=block, causal=causal, sandwich=1, solver=of.Solver("rk4")
    )
    x = torch.randn(1, 4, 8)
    padded = nn.functional.pad(x, (0, 0, 2, 3), value=filling)
    keep = torch.tensor([[0, 0, 1, 1, 1, 1, 0, 0, 0]])
    got, wanted = shaken(model).solve(padded, keep, kinetic=True), model.solve(x, kinetic=True)
    assert gap(got.state[:, 2:6], wanted.state) < 1e-5
    assert gap(got.kinetic, wanted.kinetic) < 1e-5


@pytest.mark.parametrize("block", BLOCKS)
def test_later_tokens_change_no_result_under_a_causal_mask(block):
    model = shaken(of.ODETransformer(8, 2, 3, block=block, causal=True, solver=of.Solver("heun2")))
    x = torch.randn(2, 6, 8)
    assert gap(model(x)[:, :4], model(x[:, :4])) < 1e-5


def test_an_adaptive_method_ignores_padding_when_it_chooses_steps():
    model = shaken(of.ODETransformer(8, 2, 3, solver=of.Solver("dopri5"))).double()
    x = torch.randn(1, 9, 8, dtype=torch.float64)
    x[:, 4:] *= 1e-3  # a stiff field there
    padded = model.solve(x, (torch.arange(9) < 4)[None])
    alone = model.solve(x[:, :4])
    assert padded.stats == alone.stats
    assert gap(padded.state[:, :4], alone.state) < 1e-9


@pytest.mark.parametrize("block", BLOCKS)
def test_a_row_of_nothing_but_padding_spoils_no_gradient(block):
    model = of.ODETransformer(8, 2, 2, block=block, cross_attention=True)
    keep = torch.tensor([[1, 1, 1], [0, 0, 0]])
    model(torch.randn(2, 3, 8), keep, torch.randn(2, 3, 8), keep)[0].sum().backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())


def test_sandwich_layers_are_ordinary_layers_around_the_solve():
    plain = shaken(of.ODETransformer(8, 2, 3, weight_sets=3, time_conditioning=False))
    model = of.ODETransformer(8, 2, 1, sandwich=1, time_conditioning=False)
    for ours, theirs in zip(
        [*model.before, *model.blocks, *model.after], plain.blocks, strict=True
    ):
        ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 5, 8)
    assert gap(model(x), plain(x)) < 1e-6
    assert model.stats.nfe == 1


def test_the_solver_can_be_replaced_and_the_model_copied_after_a_call():
    model, x = of.ODETransformer(8, 2, 2), torch.randn(2, 5, 8)
    model.solver = of.Solver("rk4", steps=16, gradient="adjoint")
    fine = model(x)
    other = copy.deepcopy(model)
    other.solver = of.Solver("dopri5", rtol=1e-6, atol=1e-6)
    assert gap(other(x), fine) < 1e-4
    assert model.stats.nfe == 64


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"heads": 3}, "dim=8 is not divisible by heads=3"),
        ({"depth": 0}, "depth must be a whole number"),
        ({"block": "post"}, "parallel, sequential"),
        ({"weight_sets": 3}, "1 to depth=2"),
        ({"basis": "cubic"}, "piecewise, smooth"),
        ({"dropout": 1.0}, "dropout"),
        ({"solver": "rk4"}, "must be a Solver"),
    ],
)
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        of.ODETransformer(**({"dim": 8, "heads": 2, "depth": 2} | settings))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"x": torch.zeros(5, 8)}, r"\(batch, tokens, dim=8\)"),
        ({"x": torch.zeros(2, 5, 8).long()}, "Embed token ids"),
        ({"attention_mask": KEEP.T}, r"attention_mask has shape \(5, 2\)"),
        ({"attention_mask": KEEP.float().log()}, "additive mask"),
        ({"context": torch.zeros(2, 5, 8)}, "cross_attention=True"),
    ],
)
def test_a_wrong_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        of.ODETransformer(8, 2, 2)(**({"x": torch.zeros(2, 5, 8)} | call))
