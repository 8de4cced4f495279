"""torch's keywords for masks, and the weights of attention."""

import pytest
import torch
from helpers import gap, shaken
from torch import nn

import odeformer as of

PADDING = torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1]]).bool()
CAUSAL = nn.Transformer.generate_square_subsequent_mask(4)
DRAWN = torch.randn(4, 4, 4, generator=torch.Generator().manual_seed(0))
PER_HEAD = (DRAWN > 0) & (torch.arange(4) > 0)


def transformer():
    return shaken(nn.Transformer(8, 2, 2, 1, 16, 0.0, batch_first=True, norm_first=True))


pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor")


@pytest.mark.parametrize(
    "masks",
    [
        {"mask": CAUSAL},
        {"mask": CAUSAL.isinf(), "src_key_padding_mask": PADDING},
        {"mask": CAUSAL, "is_causal": True},
        {"mask": DRAWN[0], "src_key_padding_mask": PADDING * -1e9},
        {"mask": DRAWN},
        {"mask": PER_HEAD, "src_key_padding_mask": PADDING},
        {"src_key_padding_mask": PADDING, "mask": None, "is_causal": None},
        {"src_key_padding_mask": DRAWN[0, :2]},
    ],
)
def test_the_masks_mean_what_they_do_in_torch(masks):
    encoder, x = transformer().encoder, torch.randn(2, 4, 8)
    assert gap(of.ODETransformer.from_torch(encoder)(x, **masks), encoder(x, **masks)) < 1e-5


def test_it_drops_into_torchs_transformer():
    model, x = transformer(), torch.randn(2, 4, 8)
    masks = {"src_mask": CAUSAL.isinf(), "src_key_padding_mask": PADDING}
    wanted = model(x, x, **masks)
    model.encoder = of.ODETransformer.from_torch(model.encoder)
    assert gap(model(x, x, **masks), wanted) < 1e-5


@pytest.mark.parametrize("masks", [{"mask": CAUSAL}, {"is_causal": True}])
def test_a_causal_mask_hides_later_tokens_from_the_convolution_too(masks):
    model, x = shaken(of.ODETransformer(8, 2, 2, convolution=3)), torch.randn(2, 4, 8)
    other = torch.cat([x[:, :2], torch.randn(2, 2, 8)], 1)
    assert gap(model(x, **masks)[:, :2], model(other, **masks)[:, :2]) < 1e-6


def test_a_mask_in_the_wrong_place_or_shape_is_named():
    model, x = of.ODETransformer(8, 2, 2), torch.randn(4, 4, 8)
    with pytest.raises(ValueError, match="causal mask as mask="):
        model(x, CAUSAL)
    with pytest.raises(ValueError, match=r"src_key_padding_mask must have shape \(4, 4\)"):
        model(x, src_key_padding_mask=PADDING)


def test_the_attention_weights_are_those_of_torchs_layers():
    encoder, x, wanted = transformer().encoder, torch.randn(2, 4, 8), []
    masks = {"mask": CAUSAL.isinf(), "src_key_padding_mask": PADDING}
    got = of.ODETransformer.from_torch(encoder).attention_weights(x, **masks)
    for layer in encoder.layers:
        h = layer.norm1(x)
        wanted.append(layer.self_attn(h, h, h, PADDING, True, masks["mask"], False)[1])
        x = layer(x, *masks.values())
    assert gap(got, torch.stack(wanted)) < 1e-5


@pytest.mark.parametrize("settings", [{"kv_heads": 1}, {"block": "sas"}, {"basis": "smooth"}])
def test_each_sample_gets_the_attention_weights_at_its_own_times(settings):
    model = shaken(of.ODETransformer(8, 2, 2, weight_sets=2, causal=True, **settings))
    x, times = torch.randn(2, 4, 8), torch.tensor([[0.5, 1.0], [1.5, torch.nan]])
    got = model.attention_weights(x, times=times)
    assert gap(got[:, :1], model.attention_weights(x[:1], times=[0.5, 1.0])) < 1e-5
    assert gap(got[:1, 1:], model.attention_weights(x[1:], times=[1.5])) < 1e-5
    assert not got[1, 1].any()
    assert not got.triu(1).any()
