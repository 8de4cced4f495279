"""The faster kernels against torch's own, as if on the processor that gets them."""

import pytest
import torch
import torch.nn.functional as F
from helpers import MODES, gap, shaken
from torch.utils.flop_counter import FlopCounterMode

import odeformer as of
from odeformer import internals
from odeformer.training.muon import orthogonalised
from odeformer.transformer import onednn, products, short_attention
from odeformer.transformer.products import linear

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The rows of each product that goes through oneDNN."""
    rows, kernel = [], internals.onednn_linear
    monkeypatch.setattr(onednn, "MKL_ON_AMD", True)
    monkeypatch.setattr(onednn, "ZEN_5", True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(
        internals, "onednn_linear", lambda x, *a: rows.append(x.shape[:-1].numel()) or kernel(x, *a)
    )
    return rows


def inputs(shape=(4, 32, 128), outputs=256):
    sizes = shape, (outputs, shape[-1]), (outputs,)
    return [torch.randn(size, requires_grad=True) for size in sizes]


def wide(tensors):
    return [each.detach().double().requires_grad_() for each in tensors]


@pytest.mark.parametrize(
    ("shape", "outputs"),
    [
        ((4, 32, 128), 256),
        ((3, 77, 256), 128),
        ((8, 81, 64), 64),
        ((231, 128), 300),
        ((3, 512), 512),
        ((8192, 256), 1),
        ((8192, 1), 256),
    ],
)
def test_values_and_gradients_are_those_of_float64(calls, shape, outputs):
    ours = inputs(shape, outputs)
    got, wanted = linear(*ours), F.linear(*(exact := wide(ours)))
    assert calls and gap(got, wanted) < 1e-6
    with torch.no_grad():
        assert torch.equal(linear(*ours), got)
    grads = torch.autograd.grad(got.mul_(2).sin().sum(), ours)
    for grad, true in zip(grads, torch.autograd.grad((2 * wanted).sin().sum(), exact), strict=True):
        assert gap(grad, true) < 1e-4 and grad.is_contiguous()


def test_second_derivatives_and_batches_of_gradients_are_torchs():
    def derivatives(function, tensors):
        y = function(*tensors)
        seeds = torch.stack([y, y.flip(0)]).detach()
        batched = torch.autograd.grad(y, tensors, seeds, retain_graph=True, is_grads_batched=True)
        first = torch.autograd.grad(y.square().mean(), tensors, create_graph=True)
        return [*batched, *torch.autograd.grad(sum(g.square().sum() for g in first), tensors)]

    ours = inputs()
    for got, wanted in zip(
        derivatives(linear, ours), derivatives(F.linear, wide(ours)), strict=True
    ):
        assert gap(got, wanted) < 1e-5


def test_what_the_private_operator_cannot_serve_stays_with_torch(calls):
    x, weight, bias = inputs()
    wanted = F.linear(x, weight, bias)
    assert gap(torch.vmap(lambda x: linear(x, weight, bias))(x[None])[0], wanted) < 1e-6
    assert linear(*wide([x, weight, bias])).dtype == torch.float64
    with torch.autocast("cpu", torch.bfloat16):
        assert linear(x, weight, bias).dtype == torch.bfloat16
    with FlopCounterMode(display=False) as counter:
        linear(x, weight, bias)
    assert counter.get_total_flops() == 2 * 128 * weight.numel()
    with torch.backends.mkldnn.flags(enabled=False):
        linear(x, weight, bias)
    for strict in (False, True):
        exported = torch.export.export(products.Linear(128, 256), (x,), strict=strict)
        assert "aten.linear" in str(exported.graph)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        linear(x, weight.T)
    assert not calls


def test_other_processors_take_onednn_only_where_it_wins(calls, monkeypatch):
    monkeypatch.setattr(onednn, "ZEN_5", False)
    linear(*inputs((256, 512), 512)), linear(*inputs((3, 512), 512))
    monkeypatch.setattr(onednn, "MKL_ON_AMD", False)
    linear(*inputs((4, 512), 512))
    assert calls == [3]


def test_batches_of_ever_new_lengths_need_few_kernels(calls):
    weight = torch.randn(256, 128)
    for tokens in range(2, 100):
        linear(torch.zeros(10, tokens, 128), weight)
    assert set(calls) == {64, 96, 128, 192, 256, 384, 512, 768}


def test_a_compiled_graph_calls_out_to_the_same_kernels(calls):
    ours = inputs((3, 77, 128))
    got = torch.compile(linear, backend="aot_eager", fullgraph=True, dynamic=True)(*ours)
    assert calls and torch.equal(got, linear(*ours))
    grads = [torch.autograd.grad(y.square().sum(), ours) for y in (got, F.linear(*ours))]
    assert gap(*grads) < 1e-6


@pytest.mark.parametrize("mode", ["backprop", "adjoint", "reversible"])
def test_a_solve_on_packed_weights_follows_their_changes_and_has_their_gradient(calls, mode):
    settings = {"rotary": 100, "convolution": 3, "activation": "relu2", "causal": True}
    model, x = of.ODETransformer(64, 2, 2, solver=MODES[mode], **settings), torch.randn(4, 64, 64)
    model(x)
    for weight in model.parameters():
        weight.data.mul_(1.5)  # which no version counter shows
    found = []
    for dtype in (torch.float32, torch.float64):
        y = model.to(dtype)(x.to(dtype))
        found.append([y, *torch.autograd.grad(y.square().mean(), list(model.parameters()))])
    assert calls and gap(*found) < (1e-3 if mode == "reversible" else 1e-5)


def test_muons_iteration_is_that_of_float64(calls):
    matrices = torch.randn(2, 128, 160).unbind()
    assert gap(orthogonalised(matrices), orthogonalised([m.double() for m in matrices])) < 1e-4
    assert calls


@pytest.mark.parametrize("width", [8, 64])
@pytest.mark.parametrize("kind", ["all", "causal", "padded", "biased"])
def test_short_attention_is_torchs_attention(kind, width):
    ours = [torch.randn(8, 2, 48, width, requires_grad=True) for _ in range(3)]
    masks = {"padded": torch.rand(8, 1, 1, 48) < 0.7, "biased": torch.randn(1, 2, 48, 48)}
    mask, causal, exact = masks.get(kind), kind == "causal", wide(ours)
    assert short_attention.suits(ours[0], 48, mask)
    got = short_attention.attend(*ours, mask, causal)
    mask = mask.double() if kind == "biased" else mask
    wanted = F.scaled_dot_product_attention(*exact, mask, is_causal=causal)
    assert gap(got, wanted) < 1e-6
    grads = (
        torch.autograd.grad(got.sin().sum(), ours),
        torch.autograd.grad(wanted.sin().sum(), exact),
    )
    assert gap(*grads) < 1e-5


def test_a_bias_that_trains_or_hides_every_key_goes_to_torchs_attention():
    model, x = shaken(of.ODETransformer(16, 2, 1)), torch.randn(8, 48, 16)
    bias = torch.zeros(48, 48, requires_grad=True)
    assert torch.autograd.grad(model(x, attention_bias=bias).square().sum(), bias)[0].any()
    blind = torch.zeros(48, 48).index_fill(0, torch.tensor(3), -torch.inf)
    assert model(x, attention_bias=blind).isfinite().all()
