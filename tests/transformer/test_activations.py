import torch

from odeformer.transformer.activations import ACTIVATIONS


def test_relu2_has_the_derivatives_of_finite_differences_in_every_mode():
    x = torch.randn(3, 5, dtype=torch.float64, requires_grad=True)
    relu2 = ACTIVATIONS["relu2"]
    assert torch.equal(relu2(x), x.clamp(min=0) ** 2)
    assert torch.autograd.gradcheck(relu2, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(relu2, x)
