from functools import partial

import pytest
import torch
from helpers import shaken

import odeformer as of

VECTORS = [[0, 1], [3, 4]]


def block(vectors):
    return shaken(of.PairSum(5, condition_dim=1, width=8, vectors=vectors).double())


@pytest.mark.parametrize("vectors", [[], VECTORS])
def test_a_tokens_slope_is_its_own_plus_one_term_for_each_other(vectors):
    law, x, c = block(vectors), torch.randn(1, 4, 5).double(), torch.randn(1, 4, 1).double()

    def first(tokens):
        return law(x[:, tokens], 0, condition=c[:, tokens])[0, 0]

    wanted = first([0]) + sum(first([0, n]) - first([0]) for n in (1, 2, 3))
    assert torch.allclose(first([0, 1, 2, 3]), wanted)
    assert not torch.allclose(wanted, first([0]))


def test_padding_exerts_no_force():
    make = partial(of.PairSum, condition_dim=1, vectors=VECTORS)
    enc = shaken(of.ODETransformer(5, 1, 2, block=make, condition_dim=1))
    x, c, real = torch.randn(1, 4, 5), torch.randn(1, 4, 1), torch.tensor([[1, 1, 1, 0]]).bool()
    assert torch.allclose(
        enc(x, real, condition=c)[:, :3], enc(x[:, :3], condition=c[:, :3]), atol=1e-5
    )


def test_the_bounded_block_keeps_a_state_within_one():
    enc = shaken(of.ODETransformer(8, 2, 200, block="bounded"), 3)
    assert enc(torch.randn(2, 5, 8).tanh()).abs().max() <= 1
