"""Looped language models."""

import pytest
import torch
import torch.nn.functional as F
from helpers import MODES, gap, shaken

import odeformer as of
from odeformer.diagnostics.memory import peak_bytes
from odeformer.tasks.text.decoding import Decoder
from odeformer.transformer.call import Call
from odeformer.transformer.parts import Parts

IDS = torch.randint(11, (3, 9), generator=torch.Generator().manual_seed(0))
SETTLE = 0.12  # at which the tokens of `looped` leave at different times


def looped(**settings):
    torch.manual_seed(0)
    settings = {"dim": 16, "heads": 2, "depth": 2, "rounds": 4} | settings
    return shaken(of.LanguageModeling(11, 12, **settings).model).double().eval()


def naive(model, ids, rounds):
    """From the transformer's public parts."""
    inner = model.encoder.config.settings() | {"sandwich": 0}
    middle = of.ODETransformer(**inner).double()
    middle.blocks = model.encoder.blocks
    first, last = (
        of.ODETransformer(**inner | {"depth": 1, "time_conditioning": False}).double()
        for _ in range(2)
    )
    first.blocks, last.blocks = model.encoder.before, model.encoder.after
    inputs = F.layer_norm(first(model.embedding(ids)), (16,))
    return model.head(model.norm(last(of.Loop(middle).run(inputs, rounds)[0])), model.embedding)


def test_it_is_a_layer_then_a_loop_then_a_layer():
    model = looped()
    assert gap(model(IDS), naive(model, IDS, 4)) < 1e-12
    assert gap(model(IDS, rounds=7), naive(model, IDS, 7)) < 1e-12


@pytest.mark.parametrize("mode", ["checkpoint", "adjoint", "reversible"])
def test_each_exact_mode_gives_backprops_gradient(mode):
    def gradient(name):
        model = looped(solver=MODES[mode].replace(gradient=name), dropout=0.1).train()
        return torch.autograd.grad(model(IDS).sin().sum(), list(model.parameters()))

    assert gap(gradient(mode), gradient("backprop")) < 1e-10


def test_training_memory_is_flat_in_the_rounds():
    model = looped(solver=MODES["reversible"]).train()

    def peak(rounds):
        model.zero_grad()
        return peak_bytes(lambda: model(IDS, rounds=rounds).sum().backward(), IDS.device)

    assert peak(16) <= 1.02 * peak(4)


@torch.no_grad()
def test_one_cache_serves_any_count_of_rounds():
    model, sizes = looped(), []
    for rounds in (1, 16):
        decoder = Decoder(model.encoder, model.embedding, True, rounds=model.rounds_for(rounds))
        states = torch.stack([decoder.last(IDS[:, :n]) for n in range(1, 10)], 1)
        slots = [*decoder.stepper.solve_slots, *decoder.stepper.layer_slots]
        sizes.append(sum(s.nbytes for slot in slots for pair in slot.stores.values() for s in pair))
        # At one round, and once the states are at rest, the last round's keys are every round's.
        wanted = model.read(IDS, None, model.rounds_for(rounds))[0]
        assert gap(model.norm(states), wanted) < (1e-12 if rounds == 1 else 0.02)
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize("solver", [of.Solver(), of.Solver("rk4", steps=1)])
@pytest.mark.parametrize("one_by_one", [False, True])
@torch.no_grad()
def test_a_later_token_changes_no_earlier_ones_state_or_rounds(solver, one_by_one):
    model = looped(solver=solver)
    rounds = model.rounds_for(12, SETTLE)

    def read(ids):
        if one_by_one:
            return model.read(ids, None, rounds)
        x = model.embedding(ids)
        return rounds.run(
            Parts(model.encoder, x, Call(model.encoder.config, *[None] * 3, {}), None), x, None
        )

    (states, counts), (early_states, early_counts) = read(IDS), read(IDS[:, :5])
    assert len(counts.unique()) > 1
    assert torch.equal(counts[:, :5], early_counts)
    assert gap(states[:, :5], early_states) < 1e-12


@pytest.mark.parametrize("settings", [{}, {"basis": "smooth", "weight_sets": 2}, {"rotary": None}])
def test_a_prompt_gives_the_same_alone_and_in_a_padded_batch(settings):
    model, prompts = looped(**settings), IDS[:, :5].clone()
    prompts[1, :3] = prompts[2, :4] = -1
    how = {"temperature": 0, "rounds": 12, "settle": SETTLE, "with_rounds": True}
    count = 7 if settings.get("rotary", True) is None else 14  # past the context, where it slides
    ids, counts = model.generate(prompts, count, **how)
    assert (counts != counts[0]).any()
    for n, prompt in enumerate(prompts):
        alone = model.generate(prompt[None, prompt >= 0], count, **how)
        assert torch.equal(alone[0][0, -count:], ids[n, -count:])
        assert torch.equal(alone[1][0], counts[n])


def test_a_token_that_has_left_costs_nothing_more_and_scoring_follows_generation():
    model, rows = looped(), []
    model.encoder.blocks[0].mlp.register_forward_pre_hook(lambda _, x: rows.append(len(x[0])))
    how = {"temperature": 0, "rounds": 12, "settle": SETTLE, "with_rounds": True}
    ids, counts = model.generate(IDS[:, :1], 9, **how)
    assert sum(rows) == 2 * (counts[:, 1:].sum() + 3 * counts[:, 0].max())  # two steps a round
    padded = F.pad(ids[:, :-1], (2, 0))
    mask = torch.arange(11).expand(3, -1) >= 2
    states, scored = model.read(padded, mask, model.rounds_for(12, SETTLE))
    assert torch.equal(scored[:, 2:], counts)
    assert torch.equal(model.head(states, model.embedding)[:, 2:].argmax(-1), ids[:, 1:])


def test_a_model_without_rounds_refuses_them():
    model = looped(rounds=None)
    assert not model.encoder.before
    for given in ({"rounds": 3}, {"settle": 0.1}):
        with pytest.raises(ValueError, match="has no rounds"):
            model.generate(IDS, 1, **given)
    with pytest.raises(ValueError, match="Give rounds too"):
        looped(rounds=None, settle=0.1)
