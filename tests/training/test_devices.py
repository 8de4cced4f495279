"""DDP and `fully_shard`. One start of two processes serves most tests, since a start is slow."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import torch
from cli.stops import outcome, signal_in
from helpers import QUIET, TINY, gap, refusal
from training import two_nodes

import odeformer as of
from odeformer.runs.folder import Folder
from odeformer.training.sharding import check_shardable
from odeformer.transformer.scope import tensors_in

SETTINGS = {"PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[1:3]))}
SETTINGS |= {"OMP_NUM_THREADS": "1"}


def python(*words, status=0):
    command = [sys.executable, *map(str, words)]
    assert subprocess.run(command, env=os.environ | SETTINGS, timeout=600).returncode == status


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    settings = SETTINGS | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    words = [sys.executable, two_nodes.__file__, folder]
    nodes = [subprocess.Popen(words, env=os.environ | settings | {"NODE_RANK": n}) for n in "01"]
    try:
        assert [node.wait(600) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.kill()
    return folder


@pytest.fixture(params=[0, 1])
def found(folder, request):
    return torch.load(folder / f"{request.param}.pt")


def both(folder, name):
    return [torch.load(folder / f"{rank}.pt")[name] for rank in (0, 1)]


@pytest.mark.parametrize("name", two_nodes.DDP_SOLVERS)
def test_the_averaged_gradient_is_that_of_one_process(folder, name):
    solver = two_nodes.DDP_SOLVERS[name]
    (wanted,) = two_nodes.train(1, 1, solver=solver, kinetic=0.1).gradients
    first, second = (each[name] for each in both(folder, "ddp"))
    assert gap(first[-1], second[-1]) == 0
    assert gap(first[0], wanted) < (1e-5 if solver.adaptive else 1e-10)


def test_each_token_weighs_the_same_whichever_device_and_batch_it_is_in(found):
    assert gap(*found["padded"], *two_nodes.train(1, 1, padded=True).gradients) < 1e-10


def test_the_devices_share_the_data_out_and_validate_each_example_once(folder):
    (first, mean), (second, _) = both(folder, "shared out")
    assert (len(first), len(second), set(first + second)) == (3, 3, set(range(5)))
    assert mean == pytest.approx(2)


def test_devices_with_different_seeds_draw_the_same_elastic_steps(folder):
    first, second = both(folder, "elastic")
    assert first == second
    assert len(set(first)) > 1


def test_each_device_goes_on_with_its_own_examples_after_a_resume(folder):
    first, second = both(folder, "rounds")
    for seen, _ in (first, second):
        assert len(seen) == 3
        assert torch.equal(seen[0], seen[2])
    assert not torch.equal(first[0][0], second[0][0])
    assert gap(first[1], second[1]) == 0


def test_a_looped_language_model_gets_the_gradients_of_one_process(folder):
    for first, second, wanted in zip(*both(folder, "looped"), two_nodes.looped(1), strict=True):
        assert gap(first, second) == 0
        assert gap(first, wanted) < 1e-8
    drawn = {row["train/rounds"] for row in Folder(folder / "looped").metrics()}
    assert {float(count) for count in drawn if count} == {1, 2, 3}


@pytest.mark.parametrize("name", ["texts", "looped"])
def test_under_ddp_a_signal_to_one_device_stops_both_and_the_run_resumes_exactly(folder, name):
    assert both(folder, f"stopped {name}")[0] == 143
    assert outcome(folder / f"stopped {name}") == outcome(folder / name)


@pytest.mark.parametrize("state", ["hidden", "observed"])
def test_under_ddp_a_forecaster_is_scored_and_calibrated_on_every_window_once(folder, state):
    run = of.Run(folder / state)
    alone = run.score("val")
    for name in ("mse", "coverage"):
        assert run.best()[name] == pytest.approx(alone[name], rel=1e-4)


def test_after_sharded_training_the_model_is_whole_and_can_be_sharded_again(folder):
    (earlier, later), (_, elsewhere) = both(folder, "twice")
    assert gap(*earlier) == gap(*later) == gap(later, elsewhere) == 0 < gap(earlier, later)


def test_the_sharded_gradients_are_those_of_one_process(found):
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


def test_a_signal_to_one_node_stops_both_and_a_sharded_run_resumes_exactly(folder):
    assert both(folder, "stopped")[0] == 143
    assert outcome(folder / "stopped") == outcome(folder / "whole")


def test_in_a_validation_each_device_halts_by_itself(folder):
    assert both(folder, "halting") == [1, 4]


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


def test_spawned_processes_train_on_text_and_save_on_a_signal(tmp_path):
    corpus = Path(__file__).parents[1] / "stopped/inputs/corpus.txt"
    fit = ["fit", "--model", "LanguageModeling", *TINY, "--data", "TextCorpus", "--data.path"]
    fit += [corpus, "--trainer.accelerator", "cpu", "--trainer.devices", 2, "--out", tmp_path]
    python("-m", "odeformer", *fit, "--trainer.strategy", "ddp_spawn", *signal_in(3), status=143)
    assert torch.load(tmp_path / "checkpoint.ckpt")["global_step"] == 3
    assert Folder(tmp_path).metrics()[-1]["val/loss"]


def test_the_second_process_of_the_command_does_not_refuse_its_own_run(tmp_path):
    flags = ["--trainer.accelerator", "cpu", "--trainer.devices", 2, "--trainer.max_steps", 2]
    fit = ["fit", "--model", "ImageClassification", *TINY, "--data", "Digits", *flags]
    python("-m", "odeformer", *fit, "--out", tmp_path / "run")
    assert of.load(tmp_path / "run").classes == list("0123456789")


def test_another_strategy_that_shards_the_weights_is_refused(tmp_path):
    fit = ["fit", "--model", "ImageClassification", "--data", "Digits", "--out", tmp_path]
    assert "'fully_shard', or 'ddp'" in refusal(*fit, "--trainer.strategy", "fsdp")
    strategy = lightning.pytorch.strategies.ModelParallelStrategy(1, 1)
    with pytest.raises(ValueError, match="shards the weights"):
        lightning.Trainer(strategy=strategy, devices=1, **QUIET).fit(
            of.ImageClassification(10, 8, 1), of.Digits()
        )
    # Lightning leaves its process group open, and would warn of it in any later test.
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
