import shutil

import pytest
import torch
from helpers import shaken
from torch import nn

import odeformer as of
from odeformer.tasks.text.decoding import Decoder, Sampling
from odeformer.tasks.text.language.generation import Generation

IDS = torch.randint(10, (2, 12), generator=torch.Generator().manual_seed(0))
KEEP = torch.arange(12) >= torch.tensor([[0], [2]])


def language_model(context=12, **settings):
    torch.manual_seed(0)
    settings = {"rotary": None, "convolution": None} | settings
    task = of.LanguageModeling(10, context, dim=16, heads=4, depth=2, **settings)
    return shaken(task.model, 0.3).eval()


@torch.no_grad()
def error(model, first=3, keep=KEEP, **settings):
    """Of the cached states, against a whole pass."""
    decoder = Decoder(model.encoder, model.embedding, True, window=model.window, **settings)
    states = [
        decoder.last(IDS[:, :n], None if keep is None else keep[:, :n]) for n in range(first, 13)
    ]
    wanted = model.encode(IDS, keep)[:, first - 1 :]
    return (model.norm(torch.stack(states, 1)) - wanted).abs().max()


@pytest.mark.parametrize("block", ["parallel", "macaron", "sas"])
@pytest.mark.parametrize(("context", "first"), [(12, 3), (4, 3), (4, 7), (2, 3), (1, 3)])
@pytest.mark.parametrize("keep", [KEEP, None])
def test_the_ring_serves_a_sliding_window_with_a_convolution(block, context, first, keep):
    shape = {"rotary": 100, "kv_heads": 2, "qk_norm": True, "convolution": 3, "sandwich": 1}
    assert error(language_model(context, block=block, **shape), first, keep) < 1e-4


@pytest.mark.parametrize(
    "solver", [of.Solver("rk4", steps=1), of.Solver("heun2", steps=3, backend="torchdiffeq")]
)
def test_the_cache_serves_blended_weights(solver):
    assert error(language_model(basis="smooth", weight_sets=2, solver=solver)) < 1e-4


def test_a_cache_that_is_too_small_starts_again():
    assert error(language_model(), most=5) < 1e-4


@torch.no_grad()
def test_the_cache_is_allocated_and_the_field_bound_once():
    model = language_model()
    decoder, seen = Decoder(model.encoder, model.embedding, True, most=12), set()
    for n in range(3, 13):
        decoder.last(IDS[:, :n])
        stores = [
            store.data_ptr()
            for slot in decoder.stepper.solve_slots
            for pair in slot.stores.values()
            for store in pair
        ]
        seen.add((*stores, *[id(field) for field, _ in decoder.stepper.steps]))
    assert len(seen) == 1 and len(set(stores)) == 2 * model.stats.nfe == 4


def test_a_wrapper_that_runs_a_block_twice_is_not_cached_wrongly():
    class Twice(nn.Module):
        def __init__(self, block):
            super().__init__()
            self.block = block

        def forward(self, t, x, scope):
            return self.block(t, x + self.block(t, x, scope), scope)

    model = language_model()
    model.encoder.blocks[0] = Twice(model.encoder.blocks[0])
    assert error(model) < 1e-4


def test_a_state_that_fails_after_the_prompt_is_reported():
    model = language_model()
    model.embedding.positions.data[5] = torch.nan
    with pytest.raises(of.SolveError, match="non-finite"):
        model.generate(IDS[:, :2], 8)


def test_the_cache_runs_under_autocast():
    model = language_model(rotary=100, sandwich=1)
    with torch.autocast("cpu", torch.bfloat16):
        assert error(model) < 0.2


def test_a_repetition_penalty_covers_the_prompt_and_the_output():
    model, rows = language_model(), [[1, 2, 3], [4]]
    steps = [new.ids for new in Generation(model, 6, Sampling(0, None, None, 5.0)).tokens(rows)]
    for row, new in zip(rows, zip(*steps, strict=True), strict=True):
        ids = list(row)
        for _ in range(6):
            logits = model(torch.tensor([ids]))[0, -1].tolist()
            scores = [min(x * 5, x / 5) if n in ids else x for n, x in enumerate(logits)]
            ids.append(scores.index(max(scores)))
        assert ids[len(row) :] == list(new)


def test_one_graph_serves_every_token():
    graphs = []
    torch.compiler.reset()
    model = language_model(4, rotary=100, kv_heads=2, convolution=2)
    model.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    with torch.inference_mode():
        decoder = Decoder(model.encoder, model.embedding, True, window=4)
        states = [decoder.last(IDS[:, :n], KEEP[:, :n]) for n in range(3, 13)]
        wanted = language_model(4, rotary=100, kv_heads=2, convolution=2).encode(IDS, KEEP)
        assert (model.norm(torch.stack(states, 1)) - wanted[:, 2:]).abs().max() < 1e-4
    assert len(graphs) == 1


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@torch.no_grad()
def test_generated_code_keeps_the_cache():
    """It takes seconds, but only Inductor rewrites the step's changes to its inputs."""
    torch.compiler.reset()
    model = language_model(4, rotary=100, kv_heads=2, convolution=2)
    wanted = model.encode(IDS, KEEP)[:, 2:]
    model.compile()
    decoder = Decoder(model.encoder, model.embedding, True, window=4)
    states = [decoder.last(IDS[:, :n], KEEP[:, :n]) for n in range(3, 13)]
    assert (model.norm(torch.stack(states, 1)) - wanted).abs().max() < 1e-4
