import pytest
import torch
import torch.nn.functional as F
from helpers import MODES, gap, shaken

import odeformer as of
from odeformer.errors import UsageError


def near(kinds=None, depth=1, **settings):
    torch.manual_seed(0)
    settings = {"block": "near", "edge_kinds": kinds, "time_conditioning": False} | settings
    return shaken(of.ODETransformer(8, 2, depth, **settings)).double()


def tokens(*shape):
    return torch.randn(*shape, 8, dtype=torch.float64)


def layer(block, x, read):
    h = F.layer_norm(x, (8,), block.norm.weight, block.norm.bias)
    return x + block.mlp(h + read(h, block.neighbours.weight.unflatten(1, (-1, 8))))


def test_on_a_grid_it_is_a_convolution_in_the_shape_of_a_cross():
    def read(h, weights):
        kernel = weights.new_zeros(8, 8, 3, 3)
        for kind, (row, column) in enumerate([(1, 0), (1, 2), (0, 1), (2, 1)]):
            kernel[:, :, row, column] = weights[:, kind]
        return F.conv2d(h.mT.unflatten(2, (3, 4)), kernel, padding=1).flatten(2).mT

    model, x = near(4), tokens(2, 12)
    assert gap(model(x, grid=(3, 4)), layer(model.blocks[0], x, read)) < 1e-12


def test_in_use_a_large_grid_gives_the_same_as_in_training():
    model, x = near(4, depth=2), tokens(2, 47 * 53)
    with torch.no_grad():
        in_use = model(x, grid=(47, 53))
    assert gap(in_use, model(x, grid=(47, 53))) < 1e-12


def test_on_a_graph_it_is_a_product_with_each_kinds_adjacency_matrix():
    edges = torch.tensor([[[0, 1, 0], [2, 1, 0], [1, 3, 2]], [[3, 3, 1], [-1] * 3, [-1] * 3]])
    adjacent = torch.zeros(2, 3, 4, 4, dtype=torch.float64)
    for sample, (source, reader, kind) in [(0, edge) for edge in edges[0]] + [(1, edges[1, 0])]:
        adjacent[sample, kind, reader, source] = 1

    def read(h, weights):
        return torch.einsum("bkrs,bsd,okd->bro", adjacent, h, weights)

    model, x = near(3), tokens(2, 4)
    assert gap(model(x, edges=edges), layer(model.blocks[0], x, read)) < 1e-12


@pytest.mark.parametrize("block", ["near", "near-attention"])
def test_a_sequence_gives_the_same_alone_and_padded(block):
    model, x = near(depth=3, block=block), tokens(2, 6)
    mask = torch.arange(6) < torch.tensor([[6], [4]])
    assert gap(model(x, mask)[1, :4], model(x[1:, :4])[0]) < 1e-12


@pytest.mark.parametrize("mode", ["checkpoint", "adjoint", "reversible"])
def test_each_gradient_mode_gives_backprops_gradient(mode):
    x, edges, found = tokens(2, 5), torch.randint(5, (2, 9, 2)), []
    for solver in (MODES[mode], MODES[mode].replace(gradient="backprop")):
        model = near(1, 3, solver=solver)
        found.append(torch.autograd.grad(model(x, edges=edges).sin().sum(), model.parameters()))
    assert gap(*found) < 1e-4


@pytest.mark.parametrize(
    ("settings", "keywords", "cause"),
    [
        ({}, {"grid": (2, 2)}, "edge_kinds=4"),
        ({}, {"edges": torch.tensor([[[0, 4]]])}, "token 4"),
        ({}, {"edges": torch.tensor([[[0, 1, 2]]])}, "from 0 to 1"),
        ({}, {"edges": torch.tensor([[0, 1]])}, "shape"),
        ({}, {"attention_bias": torch.zeros(4, 4)}, "edges="),
        ({"rotary": 100}, {}, "rotary"),
        ({"causal": True}, {}, "causal"),
        ({"block": "parallel"}, {"edges": torch.tensor([[[0, 1]]])}, "block='near'"),
    ],
)
def test_what_it_cannot_use_is_refused(settings, keywords, cause):
    with pytest.raises(UsageError, match=cause):
        near(**settings)(tokens(1, 4), **keywords)


def test_the_compiled_sum_repeats_its_bits_where_a_scatter_adds_in_any_order():
    class AsOnAGPU(torch.fx.Interpreter):
        def call_method(self, target, args, kwargs):
            if target.startswith(("scatter_add", "index_add")):
                order = torch.randperm(len(args[2]))
                args = *args[:2], args[2][order], args[3][order]
            return super().call_method(target, args, kwargs)

    model, x, edges = near(1, 2).float(), tokens(2, 5).float(), torch.randint(-1, 5, (2, 60, 2))
    eager = model(x, edges=edges)
    model.compile(backend=lambda graph, _: AsOnAGPU(graph).run, fullgraph=True)
    assert torch.equal(model(x, edges=edges), model(x, edges=edges))
    assert gap(model(x, edges=edges), eager) < 1e-6
    model(x, edges=edges, solver=of.Solver("leapfrog", gradient="reversible")).sum().backward()
