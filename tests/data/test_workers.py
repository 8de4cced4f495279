"""Workers change no batch, no random number and nothing that a run stores."""

import multiprocessing
import os
from pathlib import Path

import pytest
import torch
from cli.stops import outcome, signal_in
from helpers import attempt, command
from lightning.fabric.utilities.data import _replace_dunder_methods
from lightning.pytorch.utilities.data import _update_dataloader
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

import odeformer as of
from odeformer.data import base, workers
from odeformer.errors import UsageError
from odeformer.fields.scope import tensors_in
from odeformer.training import run_folder

INPUTS = Path(__file__).parents[1] / "stopped" / "inputs"
DATA = {
    "images": (of.ImageFolder, {"path": INPUTS / "photos", "shift": 1, "flip": True}),
    "corpus": (of.TextCorpus, {"path": INPUTS / "corpus.txt", "context": 8}),
    "pairs": (of.ParallelText, {"path": INPUTS / "pairs", "tokenizer": "char"}),
    "mazes": (of.Mazes, {"size": 5}),
}


def drawn(loader, count=8):
    """Between the batches, a model draws too."""
    torch.manual_seed(0)
    batches = [(batch, torch.rand(())) for _, batch in zip(range(count), loader, strict=False)]
    return [part.tolist() for part in tensors_in(batches)]


@pytest.mark.parametrize("name", DATA)
def test_the_batches_are_the_same_and_mostly_made_elsewhere(name, monkeypatch):
    kind, settings = DATA[name]
    monkeypatch.setattr(base, "_POOL", 5)
    wanted = drawn(kind(batch_size=2, **settings).train_dataloader())
    fetch, here = base.Examples.stages.fget, []

    def counted(examples):
        stages = fetch(examples)
        return base.Stages(lambda n: here.append(1) or stages.fetch(n), stages.vary)

    loader = kind(batch_size=2, workers=2, **settings).train_dataloader()
    monkeypatch.setattr(type(loader.dataset), "stages", property(counted))
    assert drawn(loader) == wanted
    assert 1 <= len(here) <= 2
    assert not multiprocessing.active_children()


class Numbers(base.Data):
    def __init__(self, batch, workers):
        super().__init__(2, workers)
        self.batch = batch

    def read(self, part):
        return base.Examples(12, self.batch)


@pytest.mark.parametrize("fault", ["draw random numbers", "terminated"])
def test_if_a_worker_cannot_serve_the_batches_stay_the_same(fault):
    def batch(indices):
        if fault == "terminated" and hasattr(workers, "_fetch"):
            os._exit(1)
        return torch.tensor(indices) + (0 if fault == "terminated" else torch.rand(()))

    with pytest.warns(UserWarning, match=fault):
        assert drawn(Numbers(batch, 1).train_dataloader()) == drawn(
            Numbers(batch, 0).train_dataloader()
        )


def test_a_run_that_changes_its_workers_at_a_resume_is_the_run_without_any(tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder.RunFolder, "_plot", lambda *_: None)
    flags = f"""fit --model TextClassification --data LabelledText --data.tokenizer char
    --data.path {INPUTS}/table.csv --data.batch_size 6 --model.dim 8 --model.heads 2
    --model.depth 1 --trainer.max_steps 6 --trainer.accelerator cpu""".split()
    whole, run = tmp_path / "whole", tmp_path / "run"
    command(*flags, "--out", whole)
    assert attempt(*flags, "--out", run, "--data.workers", 1, *signal_in(2)).status == 143
    assert "changed" not in command("fit", "--out", run, "--resume", "--data.workers", 2).err
    assert outcome(run) == outcome(whole)
    assert "workers" not in (run / "config.yaml").read_text("utf-8")


def test_lightning_can_share_a_loader_with_workers_out_among_devices():
    seen = []
    for count in (0, 1):
        data = of.ParallelText(batch_size=2, workers=count, **DATA["pairs"][1])
        with _replace_dunder_methods(DataLoader, "dataset"), _replace_dunder_methods(BatchSampler):
            loader = data.train_dataloader()
        seen.append(drawn(_update_dataloader(loader, DistributedSampler(loader.dataset, 2, 1))))
    assert seen[0] == seen[1]


def test_a_negative_count_is_refused():
    with pytest.raises(UsageError, match="workers must be a whole number"):
        of.Digits(workers=-1)
