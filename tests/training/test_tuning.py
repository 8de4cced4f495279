import copy
import shutil

import lightning
import pytest
import torch
from helpers import gap, shaken
from torch.utils.data import DataLoader

import odeformer as of
from odeformer.cli.main import main
from odeformer.errors import UsageError

IDS = torch.randint(10, (4, 9), generator=torch.Generator().manual_seed(0))
SMALL = {"dim": 16, "heads": 2, "depth": 2, "weight_sets": 2}


def language_model(**settings):
    torch.manual_seed(0)
    settings = {"tied_head": True, "convolution": None} | settings
    return shaken(of.LanguageModeling(10, 8, **SMALL | settings).model, 0.1)


def adapted(model, **settings):
    task = of.LanguageModeling.from_model(model, **settings)
    with torch.no_grad():
        for name, weight in task.named_parameters():
            if name.endswith(".up"):
                weight.normal_(0, 0.2)
    return task


def trained_names(task):
    return {name for name, weight in task.named_parameters() if weight.requires_grad}


def test_adapters_start_by_changing_nothing_and_train_with_the_head_alone():
    model = language_model(sandwich=1)
    before = model(IDS[:, :8])
    task = of.LanguageModeling.from_model(model, lora=3)
    assert torch.equal(model(IDS[:, :8]), before)
    names = trained_names(task)
    head = {f"model.head.{name}" for name in ("bias", "project.weight", "project.bias")}
    assert head < names and len(names) == 3 + 4 * 4 * 2  # blocks, matrices, factors


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
@pytest.mark.parametrize(
    "shape", [{"sandwich": 1}, {"basis": "smooth"}, {"block": "sas"}, {"norm": "none"}]
)
def test_the_stored_model_is_merged(tmp_path, shape, dtype):
    model = language_model(**shape, time_conditioning=False)
    before, names = model(IDS[:, :8]), set(model.state_dict())
    adapted(model, lora=2, frozen_dtype=dtype).model.save_pretrained(tmp_path)
    stored = of.load(tmp_path)
    assert set(stored.state_dict()) == names
    assert (
        gap(stored(IDS[:, :8]), model(IDS[:, :8])) < 1e-5 < 1e-2 < gap(stored(IDS[:, :8]), before)
    )
    assert torch.equal(*[m.generate(IDS[:, :2], 5, temperature=0) for m in (model, stored)])


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
@pytest.mark.parametrize(
    ("solver", "bound"),
    [
        (of.Solver("euler"), 1e-5),
        (of.Solver("euler", gradient="checkpoint"), 1e-5),
        (of.Solver("leapfrog", gradient="reversible"), 1e-4),
        (of.Solver("euler", gradient="adjoint"), 1e-5),
        (of.Solver("rk4", steps=6, gradient="backsolve"), 1e-2),
    ],
)
def test_an_adapters_gradient_is_the_merged_matrixs_by_the_chain_rule(
    tmp_path, solver, bound, dtype
):
    task = adapted(language_model(solver=solver, sandwich=1), lora=2, frozen_dtype=dtype)
    task.model.save_pretrained(tmp_path)
    whole = of.LanguageModeling.from_model(of.load(tmp_path))
    whole.solver = solver.replace(gradient="backprop")
    for each in task, whole:
        each.step(IDS)["loss"].backward()
    for name in "before.0.mlp.up", "blocks.0.attention.qkv", "blocks.1.mlp.down":
        ours = task.model.encoder.get_submodule(name)
        grad = whole.model.encoder.get_submodule(name).weight.grad
        assert ours.weight.grad is None
        assert gap([ours.up.grad, ours.down.grad], [grad @ ours.down.T, ours.up.T @ grad]) < bound


@pytest.mark.parametrize("gradient", ["backprop", "checkpoint", "adjoint", "reversible"])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_frozen_model_trains_its_head_in_every_mode(gradient, autocast):
    solver = of.Solver("leapfrog" if gradient == "reversible" else "euler", gradient=gradient)
    task = adapted(language_model(solver=solver), freeze=True, frozen_dtype="bfloat16")
    with torch.autocast("cpu", torch.bfloat16, autocast):
        loss = task.step(IDS)["loss"]
    loss.backward()
    reached = {name for name, weight in task.named_parameters() if weight.grad is not None}
    assert reached == {name for name, _ in task.model.head.named_parameters("model.head")}


def test_no_wide_copy_of_a_narrow_matrix_is_kept_for_the_backward_pass():
    task, kept = adapted(language_model(), lora=2, frozen_dtype="bfloat16"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        task.step(IDS[:1, :4])
    assert {t.dtype for t in kept if t.shape in ((64, 16), (16, 64))} == {torch.bfloat16}


def test_a_checkpoint_holds_what_trains_and_goes_on_only_from_the_same_model(tmp_path):
    def fit(model, steps, path=None):
        task = of.LanguageModeling.from_model(model, lora=2, schedule="constant", warmup=0)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(max_steps=steps, enable_model_summary=False, **quiet)
        trainer.fit(task.train(), DataLoader(IDS, 4), ckpt_path=path)
        return trainer

    path, first = tmp_path / "checkpoint.ckpt", fit(language_model(), 2)
    first.save_checkpoint(path)
    assert set(torch.load(path)["state_dict"]) == trained_names(adapted(language_model(), lora=2))
    resumed, whole = fit(language_model(), 4, path), fit(language_model(), 4)
    assert gap(resumed.model(IDS[:, :8]), whole.model(IDS[:, :8])) < 1e-6
    with pytest.raises(UsageError, match="frozen weights are not those"):
        fit(shaken(language_model(), 0.01), 4, path)


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        ({}, {"lora": 0}, "lora"),
        ({}, {"lora": 2, "freeze": True}, "Give one"),
        ({}, {"frozen_dtype": "bfloat16"}, "needs frozen weights"),
        (
            {"tied_head": True, "head_projection": False, "head_bias": False},
            {"freeze": True},
            "nothing to train",
        ),
        ({"block": lambda dim: torch.nn.Linear(dim, dim)}, {"lora": 2}, "built-in block"),
    ],
)
def test_what_cannot_work_is_refused_and_changes_nothing(shape, settings, message):
    model = language_model(**shape)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(UsageError, match=message):
        of.LanguageModeling.from_model(model, **settings)
    assert model.state_dict().keys() == before.keys()
    assert all(weight.requires_grad for weight in model.parameters())


def test_the_command_tunes_resumes_and_stores_a_merged_model(tmp_path, capsys):
    text, base, run = tmp_path / "text.txt", tmp_path / "base", tmp_path / "run"
    text.write_text("a bad cafe had a head\n" * 40)

    def fit(*words):
        return main(["fit", *map(str, words)])

    data = ["--data", "TextCorpus", "--data.path", text, "--data.context", 8]
    new = ["--model", "LanguageModeling", "--model.dim", 20, "--model.heads", 2, *data]
    assert fit(*new, "--model.lora", 2, "--out", run) and "--init" in capsys.readouterr().err
    assert not fit(*new, "--trainer.max_steps", 2, "--out", base)
    assert not fit("--init", base, *data, "--model.lora", 2, "--trainer.max_steps", 3, "--out", run)
    old, tuned = of.load(base).state_dict(), of.load(run).state_dict()
    for name, weight in old.items():
        change = tuned[name] - weight
        if name.startswith("encoder.") and weight.ndim == 2 and "convolution" not in name:
            assert torch.linalg.matrix_rank(change, rtol=1e-2) == 2
        else:
            assert change.any() == name.startswith("head.")
    shutil.move(base, tmp_path / "moved")
    more = ["--resume", "--out", run, "--trainer.max_steps", 5]
    assert fit(*more) and "is gone" in capsys.readouterr().err
    assert not fit(*more, "--init", tmp_path / "moved")
    assert torch.load(run / "checkpoint.ckpt")["global_step"] == 5
