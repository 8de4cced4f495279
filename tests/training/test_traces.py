"""A task leaves nothing behind, on its model or its trainer, that another would inherit."""

import copy

import lightning
import pytest
import torch
from helpers import QUIET, gap
from torch.utils.data import DataLoader
from updates import IDS, fit, small

import odeformer as of
from odeformer.errors import UsageError

TUNINGS = [{"freeze": True}, {"lora": 2}, {"freeze": True, "frozen_dtype": "bfloat16"}]


def new_model(**settings):
    return small(of.LanguageModeling, 5, 6, tied_head=False, **settings).model


def task_of(model, **settings):
    return of.LanguageModeling.from_model(model, **settings)


def moved_by(task):
    """The names of the weights that an update changes, once any adapters are in place."""

    class Before(lightning.Callback):
        def on_train_start(self, trainer, task):
            before.update(copy.deepcopy(task.model.state_dict()))

    before = {}
    fit(task, [IDS] * 2, Before())
    return {name for name, now in task.model.state_dict().items() if not now.equal(before[name])}


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("tuning", TUNINGS)
def test_after_a_partial_task_a_full_one_trains_every_weight(tuning, trained):
    model = new_model()
    names, first = set(model.state_dict()), task_of(model, **tuning)
    if trained:
        fit(first, [IDS])
        assert all(weight.requires_grad for weight in model.parameters() if weight.numel())
    assert moved_by(task_of(model)) == names


def test_each_task_trains_its_own_part_in_whichever_order_they_were_made():
    model = new_model()
    names = set(model.state_dict())
    full, head = task_of(model), task_of(model, freeze=True)
    assert moved_by(full) == names
    assert moved_by(head) == {name for name in names if name.startswith("head.")}


def test_adapters_of_another_rank_start_from_what_the_earlier_ones_learnt():
    model = new_model()
    fit(task_of(model, lora=2, lr=0.1), [IDS] * 3)
    before = model(IDS.abs())
    task_of(model, lora=3)
    assert len(model.encoder.blocks[0].mlp.up.down) == 3
    assert gap(model(IDS.abs()), before) < 1e-5


@pytest.mark.parametrize("tuning", TUNINGS)
def test_what_the_user_froze_stays_frozen(tuning):
    model, own = new_model(), {"head.bias", "encoder.blocks.0.mlp.up.weight"}
    names = set(model.state_dict())
    for name in own:
        model.get_parameter(name).requires_grad_(False)
    assert not own & moved_by(task_of(model, **tuning))
    assert moved_by(task_of(model)) == names - own


def test_a_model_that_is_all_frozen_is_refused():
    with pytest.raises(UsageError, match="no weight that requires a gradient"):
        fit(task_of(new_model().requires_grad_(False)), [IDS])


def test_a_failed_training_thaws_too():
    model = new_model()
    with pytest.raises(UsageError, match="a target is 8"):
        fit(task_of(model, freeze=True), [2 * IDS])
    assert all(weight.requires_grad for weight in model.parameters())


def test_an_earlier_tasks_gradients_do_not_count_in_clipping():
    fresh, used = new_model(), new_model()
    for weight in used.parameters():
        weight.grad = torch.full_like(weight, 1e9)
    for model in fresh, used:
        fit(task_of(model, freeze=True), [IDS] * 2)
    assert gap(list(used.parameters()), list(fresh.parameters())) == 0


def test_a_model_in_evaluation_mode_trains_as_any_other_and_goes_back_to_it():
    models = [new_model(dropout=0.5).train(mode) for mode in (True, False)]
    for model in models:
        torch.manual_seed(0)
        fit(task_of(model, kinetic=0.1), [IDS] * 2)
    assert gap(*[list(model.parameters()) for model in models]) == 0
    assert [model.training for model in models] == [True, False]


def test_a_model_is_compiled_only_while_its_task_runs(monkeypatch):
    calls = []

    def counting(work, **_):
        return lambda *args: calls.append(1) or work(*args)

    monkeypatch.setattr(torch, "compile", counting)
    model = new_model()
    fit(task_of(model, compile=True), [IDS])
    during = len(calls)
    model(IDS.abs())
    assert len(calls) == during > 0


def test_a_trainer_keeps_nothing_of_an_earlier_task():
    first, data = small(of.LanguageModeling, 5, 6, ema=0.9), DataLoader([IDS] * 3, None)
    trainer = lightning.Trainer(max_epochs=1, **QUIET)
    trainer.fit(first, data)
    averaged = copy.deepcopy(list(first.parameters()))
    trainer.validate(small(of.LanguageModeling, 5, 6), data, verbose=False)
    assert gap(list(first.parameters()), averaged) == 0
