"""What a model answers does not depend on its mode, and nothing of a translation is cut."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import gap, shaken
from vocabularies import only_characters

import odeformer as of
from odeformer.errors import UsageError
from odeformer.export.checked import export
from odeformer.tasks.text.tokens.tokenizer import Tokenizer

SMALL = {"dim": 16, "heads": 2, "depth": 1, "dropout": 0.5}
TOKENIZER = Tokenizer(only_characters("abcdefghijkl"))


def text_model(task, context=12, **settings):
    model = task(vocab_size=TOKENIZER.vocab_size, context=context, **SMALL, **settings).model
    model.tokenizer = TOKENIZER
    return shaken(model, 0.3)


@pytest.mark.parametrize(
    ("task", "answer"),
    [
        (of.LanguageModeling, lambda model: model.generate("ab", 9, seed=0)),
        (of.LanguageModeling, lambda model: list(model.stream("ab", 9, seed=0))),
        (of.LanguageModeling, lambda model: model.pooled(*model.preprocess("ab")).tolist()),
        (of.MaskedLanguageModeling, lambda model: model.generate("a" + "[MASK]" * 9)),
        (of.Translation, lambda model: model.translate(["ab", "cab"])),
    ],
    ids=["generate", "stream", "pooled", "fill", "translate"],
)
def test_a_text_model_answers_without_dropout(task, answer):
    model = text_model(task)
    assert answer(model.eval()) == answer(model.train())
    assert all(part.training for part in model.modules())


@pytest.mark.parametrize(
    ("task", "answer"),
    [
        (of.LanguageModeling, lambda model, **how: model.generate("ab", 9, temperature=0, **how)),
        (of.LanguageModeling, lambda model, **how: list(model.stream("ab", 9, seed=0, **how))),
        (
            of.MaskedLanguageModeling,
            lambda model, **how: model.generate("ab[MASK]" * 9, temperature=1, seed=0, **how),
        ),
        (of.Translation, lambda model, **how: model.translate("cab", beam=2, **how)),
    ],
    ids=["generate", "stream", "fill", "translate"],
)
def test_threads_may_share_a_model_with_a_solver_for_each_answer(task, answer):
    model, solvers = text_model(task).eval(), [of.Solver("midpoint", steps=2), of.Solver()]
    wanted = []
    for model.solver in solvers:
        wanted.append(answer(model))
    assert wanted[0] != wanted[1]
    with ThreadPoolExecutor(2) as threads:
        found = threads.map(lambda solver: answer(model, solver=solver), solvers * 2)
    assert list(found) == wanted * 2
    assert model.solver == solvers[1]


def test_pooled_pictures_have_no_dropout_but_the_call_that_trains_has():
    model = shaken(of.ImageClassification(3, 8, **SMALL).model).train()
    images = torch.rand(2, 3, 8, 8)
    assert gap(model(images), model(images)) > 0.01
    assert torch.equal(model.pooled(images), model.eval().pooled(images))


def test_an_export_has_no_dropout(tmp_path):
    model, ids = text_model(of.TextClassification, num_classes=2).train(), torch.tensor([[0, 1]])
    assert gap(model(ids), model(ids)) > 0.01
    export(model, tmp_path / "model.pt2")
    exported = torch.export.load(tmp_path / "model.pt2").module()
    torch.testing.assert_close(exported(ids, torch.ones_like(ids)), model.eval()(ids))


def test_no_part_of_a_long_sentence_goes_untranslated():
    with pytest.raises(UsageError, match="Text 2 .* context of 12"):
        text_model(of.Translation).translate(["ab", "abc" * 4])


def test_a_translation_may_be_as_long_as_the_targets_that_it_trained_on(tmp_path):
    (tmp_path / "train.src").write_text("\n".join("abcdefghij"))
    (tmp_path / "train.tgt").write_text("\n".join(letter * 40 for letter in "abcdefghij"))
    data = of.ParallelText(tmp_path, tokenizer="char")
    sizes = data.describe()
    del sizes["mask_id"]
    model = of.Translation(**sizes, **SMALL).model
    model.tokenizer = data.tokenizer
    with torch.no_grad():
        model.head.bias[data.tokenizer.encode("b")] = 99
    assert model.translate("a", beam=1).startswith("b" * 40)
