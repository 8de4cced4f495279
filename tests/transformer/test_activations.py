import torch

import odeformer as of
from odeformer.transformer.activations import ACTIVATIONS


def test_relu2_has_the_derivatives_of_finite_differences_in_every_mode():
    x = torch.randn(3, 5, dtype=torch.float64, requires_grad=True)
    relu2 = ACTIVATIONS["relu2"]
    assert torch.equal(relu2(x), x.clamp(min=0) ** 2)
    assert torch.autograd.gradcheck(relu2, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(relu2, x)


def test_a_hook_keeps_what_it_saw_before_relu2_and_changes_no_gradient():
    model, seen = of.ODETransformer(8, 2, 1, activation="relu2"), []
    x = torch.randn(2, 3, 8, requires_grad=True)
    plain = torch.autograd.grad(model(x).square().sum(), x)[0]
    model.blocks[0].mlp.up.register_forward_hook(lambda _, __, y: seen.append(y))
    assert torch.equal(torch.autograd.grad(model(x).square().sum(), x)[0], plain)
    assert (seen[0] < 0).any()
