import itertools

import pytest
import torch
from helpers import BLOCKS, FIXED, gap, shaken
from torch.utils.flop_counter import FlopCounterMode
from vocabularies import only_characters

import odeformer as of
from odeformer.tasks.text.decoding import Decoder, Sampling
from odeformer.tasks.text.tokens.tokenizer import Tokenizer

SMALL = {"dim": 16, "heads": 2, "depth": 2}


def language_model(context=12, task=of.LanguageModeling, alphabet="abcdefgh \n", **settings):
    tokenizer = Tokenizer(only_characters(alphabet))  # so that each token is one character
    if task is of.MaskedLanguageModeling:
        settings["mask_id"] = tokenizer.mask_id
    model = task(tokenizer.vocab_size, context, **SMALL, **settings).model
    model.tokenizer = tokenizer
    return shaken(model, 0.3).eval()


@pytest.mark.parametrize(
    ("block", "method"),
    [
        pair
        for pair in itertools.product(BLOCKS, FIXED)
        if pair[1] != "leapfrog" or "sas" not in pair[0]
    ],
)
@pytest.mark.parametrize("padding", [0, 2])
@torch.no_grad()
def test_the_cache_gives_the_logits_of_a_whole_pass(block, method, padding):
    solver = of.Solver(method, steps=3)
    model = language_model(block=block, weight_sets=2, sandwich=1, solver=solver)
    model = model.double() if method == "leapfrog" else model
    ids, keep = torch.randint(10, (2, 8)), torch.arange(8) >= torch.tensor([[0], [padding]])
    decoder = Decoder(model.encoder, model.embedding, cache=True)
    states = [decoder.last(ids[:, :n], keep[:, :n] if padding else None) for n in range(3, 9)]
    got = model.head(model.norm(torch.stack(states, 1)), model.embedding)
    assert (got - model(ids, keep)[:, 2:]).abs().max() < 1e-4


def test_a_new_token_costs_one_tokens_work():
    model, work = language_model(context=64), []
    for cache in (True, False):
        with FlopCounterMode(display=False) as counter:
            model.generate("a", 60, cache=cache)
        work.append(counter.get_total_flops())
    assert 20 * work[0] < work[1]


@pytest.mark.parametrize("solver", [of.Solver(), of.Solver("dopri5", rtol=1e-5, atol=1e-5)])
def test_greedy_text_is_the_likeliest_token_each_time(solver):
    model = language_model(solver=solver, basis="smooth", weight_sets=2)
    ids = model.tokenizer.encode("bad")
    for _ in range(6):
        ids.append(int(model(torch.tensor([ids]))[0, -1, :10].argmax()))
    assert model.generate("bad", 6, temperature=0) == model.tokenizer.decode(ids)
    assert model.generate(torch.tensor([ids[:3]]), 6, top_k=1).tolist() == [ids]


def test_unequal_prompts_continue_as_each_would_alone_even_past_the_context():
    model, prompts = language_model().double(), ["a", "bad cafe", "head"]
    alone = [model.generate(prompt, 30, temperature=0, cache=False) for prompt in prompts]
    assert model.generate(prompts, 30, temperature=0) == alone
    assert [len(text) for text in alone] == [31, 38, 34]


def test_a_seed_repeats_the_text_whole_or_streamed_and_leaves_the_rest_alone():
    model = language_model(dropout=0.5).train()
    before = torch.get_rng_state()
    text = model.generate("a", 40, seed=3)
    assert "a" + "".join(model.stream("a", 40, seed=3)) == text != model.generate("a", 40, seed=4)
    assert torch.equal(before, torch.get_rng_state())
    assert model.encoder.training


@pytest.mark.parametrize(
    ("sampling", "wanted"),
    [
        (Sampling(1, None, None), [0.1, 0.5, 0.15, 0.25]),
        (Sampling(0.5, None, None), [0.01, 0.25, 0.0225, 0.0625]),
        (Sampling(1, 2, None), [0, 0.5, 0, 0.25]),
        (Sampling(1, 99, 0.8), [0, 0.5, 0.15, 0.25]),
        (Sampling(1e-300, None, None), [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_the_right_chances(sampling, wanted):
    drawn = sampling.draw(torch.tensor([0.1, 0.5, 0.15, 0.25]).log().expand(20_000, 4), None)
    assert gap(drawn.bincount(minlength=4) / 20_000, torch.tensor(wanted) / sum(wanted)) < 0.02


def test_odd_prompts_work_and_say_what_was_done():
    model = language_model(rotary=None)
    assert model.generate("", 5, seed=0) == model.generate("\n", 5, seed=0)[1:]
    with pytest.warns(UserWarning, match="20 tokens.*only the last 12"):
        assert model.generate("ab" * 10, 5, seed=0)[20:] == model.generate("ab" * 6, 5, seed=0)[12:]
    with pytest.raises(ValueError, match=r"cannot spell.*'\\n'"):
        language_model(alphabet="ab").generate("")


@pytest.mark.parametrize(
    "wrong", [{"temperature": -1}, {"top_k": 0}, {"top_p": 1.5}, {"max_new_tokens": -1}]
)
def test_a_wrong_setting_is_named(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        language_model().generate("a", **wrong)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (torch.zeros(1, 13).long(), "context of 12"),
        (torch.tensor([[99]]), "ids go from 0 to 12"),
        (torch.zeros(1, 3), "whole numbers"),
    ],
)
def test_wrong_ids_are_named(ids, message):
    with pytest.raises(ValueError, match=message):
        language_model(rotary=None)(ids)


def test_a_masked_model_fills_each_gap_with_its_likeliest_token():
    model = language_model(task=of.MaskedLanguageModeling)
    ids = torch.tensor(
        [[*model.tokenizer.encode("a "), model.mask_id, *model.tokenizer.encode("b")]]
    )
    best = model.tokenizer.decode([model(ids)[0, 2, :10].argmax()])
    assert model.generate("a [MASK]b") == f"a {best}b"
    assert len(model.generate("[MASK]" + "abc" * 9 + "[MASK]")) == 29
    with pytest.raises(ValueError, match=r"Write \[MASK\]"):
        model.generate("ab")


@pytest.mark.parametrize("block", BLOCKS)
@torch.no_grad()
def test_a_wide_beam_finds_what_trying_every_target_finds(block):
    model = shaken(of.Translation(3, 3, block=block, **SMALL).model, 0.4).double().eval()
    source, keep = torch.randint(3, (4, 3)), torch.arange(3) < torch.tensor([[3], [1], [2], [3]])
    targets = [[*t, 2][:3] for n in range(4) for t in itertools.product((0, 1), repeat=n)]

    def score(row, target):
        logits = model(source[row, keep[row]][None], torch.tensor([[2, *target[:-1]]]))[0]
        return float(logits.log_softmax(1)[range(len(target)), target].mean())

    wanted = [max(targets, key=lambda target: score(row, target)) for row in range(4)]
    assert model.search(source, keep, 16) == [[n for n in t if n != 2] for t in wanted]
