"""`fully_shard`. One start of two processes serves all these tests, since a start is slow."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import torch
from cli.stops import outcome
from helpers import QUIET, TINY, gap, refusal
from training import two_nodes

import odeformer as of
from odeformer.fields.scope import tensors_in
from odeformer.training.sharding import check_shardable


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    settings = {"PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[1:3]))}
    settings |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "OMP_NUM_THREADS": "1"}
    words = [sys.executable, two_nodes.__file__, folder]
    nodes = [subprocess.Popen(words, env=os.environ | settings | {"NODE_RANK": n}) for n in "01"]
    try:
        assert [node.wait(300) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.kill()
    return folder


@pytest.fixture(params=[0, 1])
def found(folder, request):
    return torch.load(folder / f"{request.param}.pt")


def test_the_gradients_are_those_of_one_process(found):
    assert max(found[name][0] for name in two_nodes.CASES) < 1e-10
    assert max(found["own field"], found["own method"]) < 1e-10
    assert found["bfloat16"][0] < 0.03


@pytest.mark.parametrize("name", [*two_nodes.SOLVERS, "smooth"])
def test_each_weight_set_is_gathered_once_a_pass(found, name):
    units = 2 + 2  # the weight sets and the sandwich layers
    assert found[name][1:] == ((units, 0), (units, units))


def test_what_would_hang_or_be_partial_is_refused(found):
    assert [name for name, message in found["refusals"].items() if name not in message] == []


def test_a_sharded_run_is_that_of_ddp_and_its_files_are_whole(folder):
    ours, theirs = (torch.load(folder / run / "checkpoint.ckpt") for run in ("whole", "ddp"))
    for part in ("state_dict", "optimizer_states", "callbacks"):
        got, wanted = tensors_in(ours[part]), tensors_in(theirs[part])
        assert [(type(t), t.shape) for t in got] == [(torch.Tensor, t.shape) for t in wanted]
        assert gap(got, wanted) < 1e-9
    ours, theirs = (list(of.load(folder / run).parameters()) for run in ("whole", "ddp"))
    assert gap(ours, theirs) < 1e-6


def test_a_signal_to_one_node_even_before_an_update_stops_both_and_the_run_resumes(folder):
    first = torch.load(folder / "0.pt")
    assert first["stopped"] == first["early"] == 143
    assert outcome(folder / "stopped") == outcome(folder / "whole")


def test_in_a_validation_each_device_halts_by_itself(folder):
    assert [torch.load(folder / f"{rank}.pt")["halting"] for rank in (0, 1)] == [1, 4]


def test_adapters_are_stored_merged_though_nothing_was_validated(folder):
    before, after = (of.load(folder / run).encoder.blocks[0] for run in ("whole", "tuned"))
    assert 0 < gap(after.mlp.up.weight, before.mlp.up.weight) < 0.1


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--model.solver.method", "dopri5"], "not dopri5"),
        (["--model.solver.gradient", "backsolve"], "not gradient='backsolve'"),
        (["--model.block", "sas"], "sas and sas-p"),
    ],
)
def test_fit_refuses_by_name_before_it_starts_a_process(tmp_path, flags, named):
    fit = ["fit", "--model", "ImageClassification", *TINY, "--data", "Digits", "--out", tmp_path]
    fit += ["--trainer.accelerator", "cpu", "--trainer.devices", 2]
    assert named in refusal(*fit, "--trainer.strategy", "fully_shard", *flags)


def test_a_scaled_loss_and_manual_optimization_are_refused():
    task = of.LanguageModeling(10, 8, dim=16, heads=2, depth=2)
    scaled = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu")
    with pytest.raises(ValueError, match="Use bf16-mixed"):
        check_shardable(task, lightning.Trainer(strategy="fully_shard", plugins=scaled, **QUIET))
    trainer = lightning.Trainer(strategy="fully_shard", precision="bf16-mixed", **QUIET)
    check_shardable(task, trainer)
    task.automatic_optimization = False
    with pytest.raises(ValueError, match="manual optimization"):
        check_shardable(task, trainer)
