"""What only a CUDA device can show."""

import copy

import pytest
import torch
from helpers import MODES, TINY, command, gap, shaken, write_corpus, write_pairs, write_table
from updates import TASKS, fit, task_and_batch, trained

import odeformer as of
from odeformer.errors import UsageError

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
MODERN = {"rotary": 100, "kv_heads": 1, "qk_norm": True, "convolution": 3, "activation": "relu2"}


def build(**settings):
    settings = {"causal": True, "cross_attention": True, "weight_sets": 2} | settings
    return shaken(of.ODETransformer(32, 2, 2, **settings), 0.05)


def run(model, solver, dtype=None, **call):
    torch.manual_seed(1)
    device = next(model.parameters()).device
    x, context, bias = (torch.randn(2, 8, n).to(device).requires_grad_() for n in (32, 32, 8))
    keep = (torch.arange(8) < torch.tensor([[8], [5]])).to(device)
    model.solver = solver
    with torch.autocast(device.type, dtype, dtype is not None):
        y = model(x, keep, context, keep, attention_bias=bias[:, None], **call)
    return [y, *torch.autograd.grad(y.sin().sum(), [x, context, bias, *model.parameters()])]


@pytest.mark.parametrize("solver", [*MODES.values(), of.Solver("dopri5", gradient="adjoint")])
@pytest.mark.parametrize("settings", [{}, MODERN])
def test_a_gpu_gives_what_a_cpu_gives(solver, settings):
    model = build(**settings)
    wanted = run(model, solver)
    assert gap([each.cpu() for each in run(model.cuda(), solver)], wanted) < 5e-3


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_exact_modes_equal_backprop(dtype, compiled):
    model = build(dropout=0.1, **MODERN).cuda()
    if compiled:
        model.compile()
    wanted, *others = (
        run(model, of.Solver("leapfrog", steps=8, gradient=mode), dtype)
        for mode in ("backprop", "checkpoint", "reversible")
    )
    assert max(gap(got, wanted) for got in others) < (1e-4 if dtype is None else 1e-2)


def test_dropout_in_an_adapter_is_drawn_alike_both_ways():
    model = build().cuda()
    model.blocks[0].mlp.up = torch.nn.Sequential(torch.nn.Dropout(0.3), model.blocks[0].mlp.up)
    solver = of.Solver("leapfrog", steps=4)
    assert gap(run(model, solver.replace(gradient="reversible")), run(model, solver)) < 1e-4


@pytest.mark.parametrize("mode", MODES)
def test_a_replica_of_data_parallel_gets_its_gradient(mode):
    model = build().cuda()
    wanted, other = run(model, MODES[mode]), copy.deepcopy(model)
    (replica,) = torch.nn.parallel.replicate(other, [0])
    replica.parameters = other.parameters
    assert gap(run(replica, MODES[mode]), wanted) < 1e-4


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.parametrize(
    ("task", "data", "write", "use"),
    [
        (
            "ImageClassification",
            "Digits",
            None,
            ["sweep", "--steps", "2", "--methods", "euler"],
        ),
        ("LanguageModeling", "TextCorpus", write_corpus, ["generate", "--prompt", "the"]),
        ("MaskedLanguageModeling", "TextCorpus", write_corpus, ["gradcheck"]),
        ("TextClassification", "LabelledText", write_table, ["predict", "red dog"]),
        ("Translation", "ParallelText", write_pairs, ["translate", "red dog"]),
    ],
)
def test_each_task_trains_resumes_and_is_used(tmp_path, task, data, write, use, precision):
    fit = ["fit", "--model", task, *TINY, "--data", data, "--out", tmp_path / "run", "--resume"]
    fit += ["--trainer.accelerator", "gpu", "--trainer.precision", precision]
    fit += ["--model.solver.method", "leapfrog", "--model.solver.gradient", "reversible"]
    if write is not None:
        fit += ["--data.path", write(tmp_path / ("input.csv" if "Lab" in data else "input"))]
    if task == "Translation":
        fit += ["--data.source", "src", "--data.target", "tgt"]
    losses = []
    for steps in (1, 40):
        command(*fit, "--trainer.max_steps", steps)
        losses.append(command("validate", tmp_path / "run", "--json").json["loss"])
    assert losses[1] < losses[0]
    assert command(use[0], tmp_path / "run", *use[1:]).out


ON_GPU = {"accelerator": "gpu", "devices": 1}


@pytest.mark.parametrize(
    ("name", "mode"),
    [(name, "backprop") for name in TASKS] + [("language", mode) for mode in list(MODES)[1:]],
)
def test_reduce_overhead_trains_as_plain_compiling_does(name, mode):
    settings = {"trainer": ON_GPU | {"accumulate_grad_batches": 2}, "solver": MODES[mode]}
    got, wanted = (trained(name, compile=how, **settings) for how in ("reduce-overhead", True))
    assert gap(got, wanted) < 1e-4


def test_a_bad_batch_gets_its_error_and_leaves_the_gpu_usable():
    task, (ids, labels) = task_and_batch("table")
    with pytest.raises(UsageError, match="these go from 0 to 8"):
        fit(task, [(2 * ids, labels)], **ON_GPU)
    assert all(weight.isfinite().all() for weight in task.cuda().parameters())
