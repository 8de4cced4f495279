"""BERT's block, against torch's own layers."""

import pytest
import torch
from helpers import gap, shaken
from torch import nn

import odeformer as of
from odeformer.tasks.text.decoding import Decoder


def test_a_step_is_a_decoder_layer_with_its_norms_last():
    torch.manual_seed(0)
    layer = shaken(nn.TransformerDecoderLayer(8, 2, 32, 0.0, "gelu", batch_first=True))
    model = of.ODETransformer(8, 2, 1, block="post-norm", cross_attention=True)
    block, cross = model.blocks[0], layer.multihead_attn
    pairs = [
        (block.attention.out, layer.self_attn.out_proj),
        (block.cross.out, cross.out_proj),
        (block.mlp.up, layer.linear1),
        (block.mlp.down, layer.linear2),
        (block.attention_norm, layer.norm1),
        (block.cross_norm, layer.norm2),
        (block.mlp_norm, layer.norm3),
    ]
    for ours, theirs in pairs:
        ours.load_state_dict(theirs.state_dict(), strict=False)
    for ours, theirs, rows in [
        (block.attention.qkv, layer.self_attn, slice(24)),
        (block.cross.q, cross, slice(8)),
        (block.cross.kv, cross, slice(8, 24)),
    ]:
        ours.load_state_dict(
            {"weight": theirs.in_proj_weight[rows], "bias": theirs.in_proj_bias[rows]}
        )
    x, context = torch.randn(2, 5, 8), torch.randn(2, 3, 8)
    assert gap(model(x, context=context), layer(x, context)) < 1e-5


def test_checkpoint_gives_the_gradients_of_backprop():
    torch.manual_seed(0)
    model = shaken(of.ODETransformer(8, 2, 3, block="post-norm", layer_scale=True, dropout=0.2))
    x, found = torch.randn(2, 5, 8), []
    for gradient in ("backprop", "checkpoint"):
        model.solver = of.Solver(gradient=gradient)
        torch.manual_seed(1)
        found.append(torch.autograd.grad((model(x) * x).sum(), list(model.parameters())))
    assert all(each.any() for each in found[0])
    assert gap(*found) < 1e-5


def test_the_cache_gives_the_whole_pass():
    torch.manual_seed(0)
    model = shaken(of.LanguageModeling(9, 8, dim=8, heads=2, depth=2, block="post-norm").model)
    ids, decoder = torch.randint(9, (2, 5)), Decoder(model.encoder, model.embedding, True)
    with torch.no_grad():
        steps = torch.stack([decoder.last(ids[:, :n]) for n in range(1, 6)], 1)
        assert gap(steps, model.encode(ids)) < 1e-5


@pytest.mark.parametrize(
    "solver", [{"method": "leapfrog"}, {"method": "rk4", "gradient": "backsolve"}, {"steps": 1}]
)
def test_solvers_that_cannot_run_it_are_refused(solver):
    with pytest.raises(ValueError, match="post-norm"):
        of.ODETransformer(8, 2, 4, block="post-norm", solver=solver)
