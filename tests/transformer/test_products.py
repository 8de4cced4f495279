import pytest
import torch
import torch.nn.functional as F
from helpers import gap

from odeformer import internals
from odeformer.transformer import products

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.mark.parametrize("biased", [False, True])
def test_only_the_few_rows_of_generation_go_through_onednn(monkeypatch, biased):
    calls, onednn = [], internals.onednn_linear
    monkeypatch.setattr(products, "_MKL_ON_AMD", True)
    monkeypatch.setattr(internals, "onednn_linear", lambda *a: calls.append(1) or onednn(*a))
    weight, bias = torch.randn(512, 512), torch.randn(512) if biased else None
    few, many = torch.randn(3, 1, 512), torch.randn(3, 20, 512)
    products.linear(few, weight, bias)
    with torch.inference_mode():
        products.linear(many, weight, bias)
        with torch.autocast("cpu", torch.bfloat16):
            assert products.linear(few, weight, bias).dtype == torch.bfloat16
        assert not calls
        assert gap(products.linear(few, weight, bias), F.linear(few, weight, bias)) < 1e-5
    assert calls == [1]
