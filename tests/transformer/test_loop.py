import pytest
import torch
import torch.nn.functional as F
from helpers import MODES, gap, shaken
from torch import nn

import odeformer as of
from odeformer.errors import UsageError


def looped(**settings):
    torch.manual_seed(0)
    return of.Loop(shaken(of.ODETransformer(8, 2, 2, **settings)).double())


def after(counts):
    """A halt that stops each sample at its count, and notes how many it was shown."""

    def halt(state, rows):
        halt.shown.append(len(state))
        return torch.tensor(counts)[rows] == len(halt.shown)

    halt.shown = []
    return halt


def test_a_round_is_the_formula():
    loop, x = looped(), torch.randn(2, 5, 8).double()
    state = torch.zeros_like(x)
    for _ in range(3):
        state = F.layer_norm(loop.module(state + x), (8,))
    assert gap(loop(x, loop(x, loop(x))), state) < 1e-12
    found, rounds = loop.run(x, rounds=3)
    assert gap(found, state) < 1e-12
    assert rounds.tolist() == [3, 3]
    assert gap(loop.run(x, 2, state=loop(x))[0], state) < 1e-12


@pytest.mark.parametrize("mode", ["backprop", "checkpoint", "reversible"])
def test_a_sample_that_halts_leaves_with_its_rows_and_is_as_if_alone(mode):
    loop = looped(rotary=10, cross_attention=True, solver=MODES[mode])
    x, counts = torch.randn(4, 4, 8).double().requires_grad_(), [3, 1, 9, 2]
    own = {
        "attention_mask": torch.arange(4) < torch.tensor([[4], [2], [3], [1]]),
        "positions": torch.randint(9, (4, 4)),
        "context": torch.randn(4, 3, 8).double(),
    }
    bias = torch.randn(4, 4).double()  # (queries, keys), as long as the batch by chance
    sizes, halt = [], after(counts)
    loop.module.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    state, rounds = loop.run(x, 4, halt, with_rows=True, attention_bias=bias, **own)
    assert rounds.tolist() == [3, 1, 4, 2]
    assert sizes == halt.shown == [4, 3, 2, 1]
    alone = [
        loop.run(x[[n]], count, attention_bias=bias, **{k: v[[n]] for k, v in own.items()})[0]
        for n, count in enumerate(rounds.tolist())
    ]
    assert gap(state, torch.cat(alone)) < 1e-9
    grads = [torch.autograd.grad(s.sin().sum(), x)[0] for s in (state, torch.cat(alone))]
    assert gap(*grads) < 1e-8


def test_it_stops_when_all_have_halted():
    halt = after([1, 2])
    assert looped().run(torch.randn(2, 3, 8).double(), 99, halt, with_rows=True)[1].tolist() == [
        1,
        2,
    ]
    assert halt.shown == [2, 1]


def test_any_module_will_do_and_a_shared_keyword_stays_whole():
    layer = nn.TransformerEncoderLayer(8, 2, 8, 0, batch_first=True)
    loop, x = of.Loop(nn.TransformerEncoder(layer, 1)), torch.randn(3, 3, 8)
    mask = torch.randn(3, 3)
    state, _ = loop.run(x, 2, after([1, 2, 2]), with_rows=True, shared=["mask"], mask=mask)
    assert gap(state[1:], loop.run(x, 2, mask=mask)[0][1:]) < 1e-5


class Scale(nn.Module):
    def forward(self, x, gain):
        self.sizes.append(len(x))
        return x * gain


@pytest.mark.parametrize(
    ("shape", "lists", "sizes"),
    [
        ((4,), {}, [4, 4, 4]),
        ((4,), {"shared": ["gain"]}, [4, 2, 1]),
        ((4, 1, 1), {}, [4, 4, 4]),
        ((4, 1, 1), {"per_sample": ["gain"]}, [4, 2, 1]),
    ],
)
def test_no_tensor_is_cut_by_a_guess_from_its_length(shape, lists, sizes):
    loop, x, gain = of.Loop(Scale()), torch.randn(4, 2, 4), torch.randn(shape)
    loop.module.sizes, counts = [], [1, 2, 1, 3]
    state, _ = loop.run(x, 3, after(counts), with_rows=True, gain=gain, **lists)
    assert loop.module.sizes == sizes
    assert (
        gap(state, torch.stack([loop.run(x, c, gain=gain)[0][n] for n, c in enumerate(counts)]))
        == 0
    )


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda loop, x: loop.run(x, 0), "rounds"),
        (lambda loop, x: loop.run(x, 2, lambda s: s.sum((1, 2))), "boolean"),
        (lambda loop, x: loop.run(x, 2, lambda s: torch.tensor([True, False])), "with_rows"),
        (lambda loop, x: loop(x, torch.ones(2, 3)), "masks by keyword"),
        (lambda loop, x: loop(x[0]), "batch, tokens, dim"),
        (lambda loop, x: of.Loop(nn.Linear(8, 1).double())(x), "keep the shape"),
    ],
)
def test_a_mistake_is_named(call, named):
    with pytest.raises(UsageError, match=named):
        call(looped(), torch.randn(2, 3, 8).double())
