"""A setting that is declared once reaches each constructor, flag and stored file."""

import inspect
from dataclasses import fields

import lightning
import pytest
import torch
import torch.nn.functional as F
from helpers import QUIET, command, gap, shaken, write_corpus

import odeformer as of
from odeformer.tasks.series.model import SeriesModel
from odeformer.tasks.table import TASKS
from odeformer.transformer.config import TransformerConfig

IDS = torch.tensor([[1, 2, 3, 4]])


@pytest.mark.parametrize("name", TASKS)
def test_each_field_is_a_keyword_and_a_flag_with_its_help(name):
    task, model = getattr(of, name), getattr(of, name).model_class
    text = " ".join(command("fit", "--model.help", name).out.split())
    keywords = inspect.signature(task).parameters
    shapes = () if issubclass(model, SeriesModel) else fields(TransformerConfig)  # it sets those
    for declared in (*shapes, *fields(model.config_class)):
        assert (declared.name in keywords) == (declared.name not in model.fixed)
        if declared.name in keywords:
            assert f"--model.{declared.name} " in text
            assert declared.metadata["help"][:20] in text
    assert set(inspect.signature(of.Task).parameters) <= set(keywords)
    assert "--model.warmup WARMUP The updates over which" in text


def test_the_ends_take_their_own_norm_and_the_head_its_own_vectors(tmp_path):
    ends = {"end_norm": "rms", "end_norm_eps": 0.1, "tied_head": False}
    model = shaken(of.LanguageModeling(5, 4, dim=10, rotary=None, **ends).model).eval()
    x = model.embedding.tokens[IDS] + model.embedding.positions
    x = model.encoder(F.rms_norm(x, (10,), model.embedding.norm.weight, 0.1))
    x = model.head.project(F.rms_norm(x, (10,), model.norm.weight, 0.1))
    model.save_pretrained(tmp_path)
    assert gap(of.load(tmp_path)(IDS), x @ model.head.tokens.T + model.head.bias) < 1e-6


def test_pixels_are_centred_unless_told_not_to():
    centred, raw = (of.ImageClassification(2, 4, 1, centre_pixels=on).model for on in (True, False))
    raw.load_state_dict(centred.state_dict())
    images = torch.rand(2, 1, 4, 4)
    assert torch.equal(centred(images), raw(4 * images - 2))


SUBCLASS = """
import odeformer as of
from odeformer.tasks.series.model import SeriesModel

class Scaled(of.LanguageModeling):
    def __init__(self, scale: float = 1.0, **kwargs):
        super().__init__(**kwargs)
        self.save_hyperparameters()
        self.model.head.project = of.ODETransformer(kwargs["dim"], 1, 1).blocks[0].mlp
"""


def test_a_users_subclass_takes_every_flag_and_its_changed_model_is_stored(tmp_path, monkeypatch):
    (tmp_path / "scaled.py").write_text(SUBCLASS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    named = ["--model", "scaled.Scaled"]
    flags = ["--model.scale", 2, "--model.dim", 10, "--model.norm", "rms", "--model.clip", 2]
    data = ["--data", "TextCorpus", "--data.path", write_corpus(tmp_path / "a.txt")]
    command("fit", *named, *flags, *data, "--trainer.max_steps", 2, "--out", "run")
    kind = __import__("scaled").Scaled
    task = kind.load_from_checkpoint("run/checkpoint.ckpt", weights_only=True)
    assert (task.hparams.scale, task.model.settings["norm"], task.clip) == (2, "rms", 2)
    (scores,) = lightning.Trainer(**QUIET).validate(task, of.TextCorpus("a.txt"), verbose=False)
    got = command("validate", "run", *named, "--json").json
    assert got["loss"] == pytest.approx(scores["val/loss"])


def test_data_with_another_tokenizer_is_refused_until_it_follows_the_model(tmp_path):
    first = of.TextCorpus(write_corpus(tmp_path / "a.txt"), context=8)
    (tmp_path / "b.txt").write_text("the dog\n" * 50)
    other, trainer = of.TextCorpus(tmp_path / "b.txt"), lightning.Trainer(**QUIET)
    task = of.LanguageModeling(first.spec.vocab_size, 8, dim=10)
    task.model.spec = first.spec
    with pytest.raises(ValueError, match="another tokenizer"):
        trainer.validate(task, other, verbose=False)
    other.follow(task.model.spec)
    trainer.validate(task, other, verbose=False)
    assert first.tokenizer.decode(other.part("val").batch([0])[0, :7].tolist()) == "the dog"
