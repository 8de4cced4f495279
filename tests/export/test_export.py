from pathlib import Path

import onnx
import onnxruntime
import pytest
import safetensors.torch
import torch
from helpers import command, refusal, shaken

import odeformer as of
from odeformer.export import checked
from odeformer.export.tracing import trace

STORED = Path(__file__).parents[1] / "stored" / "1"
SOLVERS = {
    "ImageClassification": of.Solver("rk4", steps=1, gradient="adjoint"),
    "LanguageModeling": of.Solver("midpoint", steps=2),
    "MaskedLanguageModeling": of.Solver("heun2", steps=1, gradient="checkpoint"),
    "TextClassification": of.Solver("leapfrog", steps=3, gradient="reversible"),
    "Translation": of.Solver("euler", steps=2),
}


def run_file(path, **inputs):
    session = onnxruntime.InferenceSession(path)
    return torch.from_numpy(session.run(None, {k: v.numpy() for k, v in inputs.items()})[0])


@pytest.mark.parametrize("task", SOLVERS)
def test_onnxruntime_gives_the_logits_of_every_task(task, tmp_path):
    model, path = of.load(STORED / task), tmp_path / "model.onnx"
    model.solver = solver = SOLVERS[task]
    flags = [f"--solver.{name}={getattr(solver, name)}" for name in ("method", "steps", "gradient")]
    command("export", STORED / task, "--out", path, *flags)
    inputs = safetensors.torch.load_file(STORED / task / "expected.safetensors")
    del inputs["logits"]
    inputs = {name: value.repeat_interleave(3, 0)[1:] for name, value in inputs.items()}
    cases = [inputs]
    if "ids" in inputs:
        cases.append(inputs | {"attention_mask": torch.ones_like(inputs["ids"]).triu(-1)})
        cases[1]["attention_mask"][:, -1] = 1
    for case in cases:
        allowed = 1e-3 if solver.method == "leapfrog" else 1e-4
        assert (run_file(path, **case) - model(**case)).abs().max() < allowed
    assert str(Path(of.__file__).parent).encode() not in path.read_bytes()


@pytest.mark.parametrize(
    "settings", [{"block": "sas-p"}, {"weight_sets": 2, "basis": "smooth", "norm": "rms"}]
)
def test_shared_weights_are_stored_once(settings, tmp_path):
    model = shaken(of.LanguageModeling(9, 8, dim=48, heads=2, depth=3, **settings).model, 0.02)
    model.save_pretrained(tmp_path)
    command("export", tmp_path, "--out", path := tmp_path / "model.onnx")
    stored = sum(torch.Size(tensor.dims).numel() for tensor in onnx.load(path).graph.initializer)
    assert stored < 1.1 * sum(weight.numel() for weight in model.parameters())


@pytest.mark.parametrize("run", sorted(STORED.parent.glob("*/ImageClassification")))
def test_the_batch_stays_free_with_either_tokenizer(run):
    model = of.load(run)
    model.solver = of.Solver()
    images = torch.rand(5, model.channels, *model.image_size)
    torch.testing.assert_close(trace(model).module()(images), model(images))


def test_torch_export_takes_the_model_itself_and_the_command_writes_its_file(tmp_path):
    model = of.load(STORED / "LanguageModeling")
    model.solver = of.Solver("midpoint", steps=2)
    free = [dict.fromkeys((0, 1), torch.export.Dim.AUTO)]
    program = torch.export.export(model, (torch.randint(5, (2, 4)),), dynamic_shapes=free)
    ids = torch.randint(5, (3, 6))
    torch.testing.assert_close(program.module()(ids), model(ids))
    model.save_pretrained(tmp_path)
    command("export", tmp_path, "--out", tmp_path / "model.pt2")
    module = torch.export.load(tmp_path / "model.pt2").module()
    torch.testing.assert_close(module(ids, torch.ones_like(ids)), model(ids))


def test_an_adaptive_solver_is_refused_with_the_flag_for_a_fixed_one(tmp_path):
    flags = ["--out", tmp_path / "model.onnx", "--solver.method", "dopri5"]
    assert "--solver.method rk4" in refusal("export", STORED / "Translation", *flags)


def test_a_graph_that_disagrees_replaces_no_file(tmp_path, monkeypatch):
    def wrong(model, path):
        path.write_text("new")
        return lambda inputs: model(**inputs).detach() + 0.1

    (path := tmp_path / "model.onnx").write_text("old")
    monkeypatch.setitem(checked._WRITERS, ".onnx", wrong)
    assert "nothing was written" in refusal(
        "export", STORED / "LanguageModeling", "--out", path, "--overwrite"
    )
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
