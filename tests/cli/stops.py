"""What the tests of stopped runs give to `fit` by import path."""

import os
import random
import shutil
import signal
from pathlib import Path

import lightning
import numpy as np
import safetensors
import torch
from lightning.pytorch.callbacks import Checkpoint
from torch.utils.data import DataLoader, Dataset

from odeformer.runs.folder import Folder


class Signal(lightning.Callback):
    """The last device's process gets the signal in the middle of its nth batch."""

    def __init__(self, batch: int = 0, number: int = signal.SIGTERM):
        self.left, self.number = batch, number

    def on_before_backward(self, trainer, *_):
        self.left -= 1
        if self.left == 0 and trainer.global_rank == trainer.world_size - 1:
            os.kill(os.getpid(), self.number)


class Copies(Checkpoint):
    """Before each batch, copies the run as a kill would leave it."""

    def on_train_batch_start(self, trainer, *_):
        run = Path(trainer.default_root_dir)
        shutil.copytree(run, run.with_name(f"killed-{trainer.fit_loop.total_batch_idx}"))


def signal_in(batch, number=signal.SIGTERM):
    named = {"class_path": "cli.stops.Signal", "init_args": {"batch": batch, "number": int(number)}}
    return ["--trainer.callbacks+", str(named)]


class Noisy(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, n):
        noise = torch.rand(1, 8, 8) + random.random() + float(np.random.rand())
        return noise * n / 36, n % 2


class Own(lightning.LightningDataModule):
    def __init__(self, workers: int = 0):
        super().__init__()
        self.workers = workers

    def describe(self):
        return {"num_classes": 2, "image_size": 8, "channels": 1}

    def train_dataloader(self):
        return DataLoader(Noisy(), 3, shuffle=True, num_workers=self.workers)

    def val_dataloader(self):
        return DataLoader([(torch.ones(1, 8, 8), 1)])


class Stream:
    """It keeps its own place, which runs on from one epoch into the next."""

    place = 0

    def __len__(self):
        return 4

    def __iter__(self):
        for _ in range(4):
            self.place += 1
            yield torch.full((2, 1, 8, 8), self.place / 12), torch.tensor([0, self.place % 2])

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Streamed(Own):
    def train_dataloader(self):
        return Stream()


def outcome(run):
    """All that a resumed run shares with the unstopped one."""
    checkpoint = torch.load(run / "checkpoint.ckpt")
    last = {name: weight.tolist() for name, weight in checkpoint["state_dict"].items()}
    log = [{k: v for k, v in row.items() if v and k != "seconds"} for row in Folder(run).metrics()]
    with safetensors.safe_open(run / "model.safetensors", "pt") as file:
        best = {name: file.get_tensor(name).tolist() for name in file.offset_keys()}
        return checkpoint["global_step"], log, file.metadata(), best, last
