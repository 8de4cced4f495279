"""A pass over the built-in data depends on its seed alone: not on workers, nor on a resume."""

import multiprocessing
import pickle
import random
import subprocess
import sys
from itertools import islice
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from helpers import QUIET, sentences
from torch.utils.data import DataLoader

import odeformer as of
from odeformer.errors import UsageError
from odeformer.tasks.common.data import Data, Examples
from odeformer.transformer.scope import tensors_in

INPUTS = Path(__file__).parents[1] / "stopped" / "inputs"
DATA = {
    "images": (of.ImageFolder, {"path": INPUTS / "photos", "shift": 1, "flip": True}),
    "corpus": (of.TextCorpus, {"path": INPUTS / "corpus.txt", "context": 8}),
    "pairs": (of.ParallelText, {"path": INPUTS / "pairs", "tokenizer": "char"}),
    "mazes": (of.Mazes, {"size": 5}),
}


class Noisy(Data):
    """Each row is an example's number, and a draw from each global generator."""

    def __init__(self, workers=0, lengths=None):
        super().__init__(2, workers)
        self.lengths, self.made = lengths, 0

    def read(self, part):
        return Examples(11, self.batch, self.lengths)

    def batch(self, indices):
        self.made += 1
        rows = [[n, random.random(), np.random.rand(), float(torch.rand(()))] for n in indices]
        return torch.tensor(rows)


def first_batch(examples):
    torch.manual_seed(0), np.random.seed(0)
    return [part if isinstance(part, list) else part.tolist() for part in examples.batch([1, 0])]


def drawn(loader):
    """Between the batches, a model draws too."""
    torch.manual_seed(0)
    batches = [(batch, torch.rand(())) for batch in islice(loader, 8)]
    return [part.tolist() for part in tensors_in(batches)]


@pytest.mark.parametrize("name", DATA)
def test_workers_change_no_batch_and_end_with_the_pass(name):
    kind, settings = DATA[name]
    wanted = drawn(kind(batch_size=2, **settings).train_dataloader())
    assert drawn(kind(batch_size=2, workers=2, **settings).train_dataloader()) == wanted
    assert not multiprocessing.active_children()


def test_a_spawned_worker_gets_no_copy_of_the_examples_and_makes_the_same_batches(tmp_path):
    texts = [" ".join(sentences(20, seed)) for seed in range(100)]
    (tmp_path / "pairs").mkdir()
    for name in ("corpus.txt", "pairs/train.src", "pairs/train.tgt"):
        (tmp_path / name).write_text("\n".join(texts))
    (tmp_path / "a.csv").write_text("".join(f"{t},{'ab'[n % 2]}\n" for n, t in enumerate(texts)))
    kinds = [
        of.ImageFolder(INPUTS / "photos", image_size=32),
        of.TextCorpus(tmp_path / "corpus.txt"),
        of.LabelledText(tmp_path / "a.csv", tokenizer="char", context=512),
        of.ParallelText(tmp_path / "pairs", tokenizer="char", context=512),
    ]
    parts = [data.part(part) for data in kinds for part in ("train", "val")]
    assert max(len(pickle.dumps(part)) for part in parts) < 2000
    spawned = {"num_workers": 1, "multiprocessing_context": "spawn"}
    made = list(DataLoader(parts, None, collate_fn=first_batch, **spawned))
    assert made == list(map(first_batch, parts))


def test_workers_make_the_batches_with_the_same_random_numbers():
    data = Noisy(workers=1)
    assert drawn(data.train_dataloader()) == drawn(Noisy().train_dataloader())
    assert data.made == 0


@pytest.mark.parametrize("lengths", [None, [n % 3 for n in range(11)]])
def test_each_pass_has_every_example_once_in_a_new_order_with_new_draws(lengths):
    loader = Noisy(lengths=lengths).train_dataloader()
    first, second = torch.cat(list(loader)), torch.cat(list(loader))
    assert sorted(first[:, 0].tolist()) == sorted(second[:, 0].tolist()) == list(range(11))
    assert first[:, 0].tolist() != second[:, 0].tolist()
    assert torch.cat([first, second])[:, 1:].unique().numel() == 2 * 11 * 3


def test_a_batch_holds_examples_of_similar_length():
    batches = Noisy(lengths=list(range(11))).train_dataloader()
    numbers = sorted(batch[:, 0].tolist() for batch in batches)
    assert numbers == [[0, 1], [2, 3], [4, 5], [6, 7], [8, 9], [10]]


def test_a_loader_goes_on_from_its_state_without_making_the_earlier_batches():
    loader, data = Noisy().train_dataloader(), Noisy()
    batches = iter(loader)
    list(islice(batches, 4))
    again = data.train_dataloader()
    again.load_state_dict(loader.state_dict())
    assert torch.equal(torch.cat(list(again)), torch.cat(list(batches)))
    assert data.made == 2
    assert len(list(again)) == 6


def test_a_second_pass_does_not_disturb_one_that_has_begun():
    loader = Noisy().train_dataloader()
    batches = iter(loader)
    list(loader)
    next(batches)
    assert loader.state_dict()["given"] == 1
    assert len(list(batches)) == 5


@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_steps": 12}])
def test_lightnings_own_checkpoint_resumes_within_the_epoch(limit, tmp_path):
    class Seeing(of.Task):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def step(self, batch):
            self.seen.append(batch.tolist())
            return self.weight * batch.mean()

    whole, resumed = Seeing(), Seeing()
    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        tmp_path, "{step}", save_top_k=-1, every_n_train_steps=8
    )
    settings = QUIET | limit | {"limit_val_batches": 0}
    lightning.Trainer(**settings | {"enable_checkpointing": True}, callbacks=saving).fit(
        whole, Noisy()
    )
    lightning.Trainer(**settings).fit(resumed, Noisy(), ckpt_path=tmp_path / "step=8.ckpt")
    assert resumed.seen == whole.seen[8:]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who sent a signal")
def test_a_worker_outlives_every_signal_but_its_parents():
    batches = iter(Noisy(workers=1).train_dataloader())
    next(batches)
    (worker,) = multiprocessing.active_children()
    for name in ("INT", "TERM", "HUP"):
        subprocess.run(["sh", "-c", f"kill -{name} {worker.pid}"], check=True)
    assert len(list(islice(batches, 4))) == 4
    worker.terminate()
    worker.join(10)
    assert worker.exitcode == 0


def test_a_negative_count_is_refused():
    with pytest.raises(UsageError, match="workers must be a whole number"):
        of.Digits(workers=-1)
