"""The tasks' models without learned positions."""

import pytest
import torch
from helpers import gap, shaken

import odeformer as of
from odeformer.export.checked import export

SMALL = {"dim": 8, "heads": 2, "depth": 2, "rotary": 100, "convolution": None}


def language_model(context=4, **settings):
    return shaken(of.LanguageModeling(9, context, **SMALL | settings).model, 0.4).eval()


@pytest.mark.parametrize("tokenizer", ["conv", "patch"])
def test_a_picture_is_a_grid_of_rows_and_columns(tokenizer):
    model = shaken(of.ImageClassification(3, [4, 6], 1, tokenizer=tokenizer, **SMALL).model)
    assert not [name for name in model.state_dict() if "positions" in name or "class_t" in name]
    images = torch.rand(2, 1, 4, 6)
    places = torch.cartesian_prod(torch.arange(2), torch.arange(3)).expand(2, -1, -1)
    states = model.norm(model.encoder(model.embed(images), positions=places))
    pooled = states.mean(1) if tokenizer == "patch" else model.tokens.pool(states)
    assert gap(model(images), model.head(pooled)) < 1e-6


def test_past_its_context_one_layer_sees_the_last_context_tokens():
    model, ids = language_model(depth=1), torch.randint(9, (2, 11))
    wanted = torch.stack([model(ids[:, max(0, n - 4) : n])[:, -1] for n in range(1, 12)], 1)
    assert gap(model(ids), wanted) < 1e-5


def test_a_masked_model_sees_as_far_on_both_sides():
    model = shaken(of.MaskedLanguageModeling(9, 3, **SMALL | {"depth": 1}).model)
    ids = torch.zeros(1, 9, dtype=torch.long)
    changed = (model(ids) - model(ids.index_fill(1, torch.tensor(4), 1))).abs().amax(2)[0] > 1e-5
    assert changed.nonzero()[:, 0].tolist() == [2, 3, 4, 5, 6]


@pytest.mark.parametrize("settings", [{}, {"convolution": 3}])
def test_padding_changes_nothing_past_the_context(settings):
    model, ids = language_model(**settings), torch.randint(9, (1, 12))
    keep = (torch.arange(12) >= 2) & (torch.arange(12) < 11)
    assert gap(model(ids, keep[None])[:, keep], model(ids[:, keep])) < 1e-5


@pytest.mark.parametrize("settings", [{}, {"convolution": 3, "kv_heads": 1, "sandwich": 1}])
@pytest.mark.parametrize("cache", [True, False])
def test_generation_slides_as_reading_does_at_one_tokens_work(cache, settings):
    model, lengths = language_model(**settings), []
    prompts = torch.tensor([[1, 2, 3, 4, 5, 6], [-1, -1, -1, -1, 7, 8]])
    model.embedding.norm.register_forward_hook(lambda _, x, y: lengths.append(y.shape[1]))
    written = model.generate(prompts, 14, temperature=0, cache=cache)
    assert lengths == ([6] + [1] * 13 if cache else list(range(6, 20)))
    for row in written:
        row = row[row >= 0]
        assert model(row[None, :-1])[0, -14:].argmax(1).tolist() == row[-14:].tolist()


def test_an_exported_model_slides_too(tmp_path):
    model = language_model(depth=1, tied_head=False)
    export(model, tmp_path / "a.pt2")
    ids = torch.randint(9, (2, 11))
    program = torch.export.load(tmp_path / "a.pt2").module()
    assert gap(program(ids, torch.ones_like(ids)), model(ids)) < 1e-5
