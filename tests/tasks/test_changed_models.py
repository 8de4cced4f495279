"""A model that was changed after it was built loads as it was, or is not saved."""

import pytest
import torch
from helpers import gap, shaken
from torch import nn
from torch.nn.utils import parametrizations, prune

import odeformer as of

IDS = torch.tensor([[1, 2, 3, 4], [4, 0, 2, 2]])


def classifier(**settings):
    return shaken(of.TextClassification(3, 5, 4, dim=8, depth=2, weight_sets=2, **settings).model)


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.extra = base, nn.Linear(base.in_features, base.out_features)

    def forward(self, x):
        return self.base(x) + self.extra(x)


def up(model):
    return model.encoder.blocks[0].mlp.up


def swap(name, make):
    def change(model):
        mlp = model.encoder.blocks[0].mlp
        setattr(mlp, name, make(getattr(mlp, name)))

    return change


STORABLE = {
    "weight_norm": lambda model: parametrizations.weight_norm(up(model)),
    "spectral_norm": lambda model: parametrizations.spectral_norm(up(model)),
    "pruned": lambda model: prune.l1_unstructured(up(model), "weight", 0.5),
    "dropout": swap("up", lambda layer: nn.Sequential(nn.Dropout(0.5), layer)),
    "compiled": swap("up", lambda layer: torch.compile(layer, backend="eager")),
    "torch's layer": swap("up", lambda layer: nn.Linear(8, 32, layer.bias is not None)),
    "tied": lambda model: model.encoder.blocks.__setitem__(1, model.encoder.blocks[0]),
    "new head": lambda model: setattr(model, "head", nn.Linear(8, 7)),
}
REFUSED = {
    "mlp.up is a Adapted": swap("up", Adapted),
    "mlp.up is a Sequential": swap("up", lambda layer: nn.Sequential(layer, nn.Tanh())),
    "mlp.activation is": swap("activation", lambda _: torch.tanh),
    "norm.eps is 0.5": lambda model: setattr(model.norm, "eps", 0.5),
    "probe.weight was added": lambda model: setattr(model, "probe", nn.Linear(2, 2)),
    "blocks.1 is a NoneType": lambda model: model.encoder.blocks.__delitem__(1),
}


@pytest.mark.parametrize("change", STORABLE)
def test_it_loads_as_it_was(change, tmp_path):
    model = classifier()
    STORABLE[change](model)
    shaken(model).save_pretrained(tmp_path)
    assert gap(of.load(tmp_path)(IDS), model.eval()(IDS)) < 1e-6


@pytest.mark.parametrize("fault", REFUSED)
def test_it_is_refused_with_the_cure_and_nothing_is_written(fault, tmp_path):
    model = classifier()
    REFUSED[fault](model)
    with pytest.raises(ValueError, match=f"{fault}.*save_model"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_translator_whose_sides_differ_is_refused(tmp_path):
    model = of.Translation(5, 4, dim=8).model
    model.decoder.solver = of.Solver("rk4")
    with pytest.raises(ValueError, match="decoder"):
        model.save_pretrained(tmp_path)


def test_a_setting_changed_on_the_transformer_is_stored(tmp_path):
    task = shaken(of.LanguageModeling(5, 4, dim=10)).eval()
    task.model.encoder.depth = 8
    task.model.save_pretrained(tmp_path)
    assert of.load(tmp_path).settings["depth"] == 8
    assert torch.equal(of.load(tmp_path)(IDS), task(IDS))
    checkpoint = {"hyper_parameters": dict(task.hparams)}
    task.on_save_checkpoint(checkpoint)
    assert checkpoint["hyper_parameters"]["depth"] == 8


@pytest.mark.parametrize("pruned", [False, True])
def test_a_hook_refuses_the_save_until_it_is_removed(pruned, tmp_path):
    model = classifier()
    if pruned:
        STORABLE["pruned"](model)
    handle = up(model).register_forward_hook(lambda module, inputs, output: 2 * output)
    with pytest.raises(ValueError, match=r"mlp.up has a hook.*remove\(\)"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    handle.remove()
    model.save_pretrained(tmp_path)


def test_a_model_built_on_the_meta_device_or_averaged_is_whole(tmp_path):
    model = classifier().eval()
    with torch.device("meta"):
        empty = classifier().eval()
    with pytest.raises(ValueError, match="meta device"):
        empty.save_pretrained(tmp_path)
    empty.to_empty(device="cpu").load_state_dict(model.state_dict())
    average = torch.optim.swa_utils.AveragedModel(model, use_buffers=True)
    for _ in range(7):
        average.update_parameters(model)
    assert gap([average(IDS), empty(IDS)], [model(IDS)] * 2) < 1e-6


def test_vmap_gives_each_texts_logits_and_refuses_an_unknown_id():
    model, keep = classifier().eval(), IDS > 0
    each = torch.func.vmap(lambda ids, keep: model(ids[None], keep[None])[0])
    assert gap(each(IDS, keep), model(IDS, keep)) < 1e-6
    with pytest.raises(IndexError):
        each(IDS + 5, keep)


def test_vmap_gives_each_pictures_logits():
    model, images = shaken(of.ImageClassification(3, 8, 1, dim=16).model), torch.rand(2, 1, 8, 8)
    assert gap(torch.func.vmap(lambda one: model(one[None])[0])(images), model(images)) < 1e-5
