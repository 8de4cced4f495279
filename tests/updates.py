"""A tiny model and a batch for each task."""

import copy

import lightning
import torch
from helpers import QUIET, shaken
from torch.utils.data import DataLoader

import odeformer as of
from odeformer.tasks.common.distillation import Teacher


def small(kind, *args, **settings):
    torch.manual_seed(0)
    return shaken(kind(*args, **{"dim": 8, "heads": 1, "depth": 1} | settings))


IDS = torch.tensor([[1, 2, 3, 4, 0, 2], [3, 1, 4, -1, -1, -1]])
LABELS = torch.tensor([0, 1])
TASKS = {
    "images": (of.ImageClassification, (2, 4), (torch.linspace(0, 1, 96).view(2, 3, 4, 4), LABELS)),
    "language": (of.LanguageModeling, (5, 6), (IDS,)),
    "masked": (of.MaskedLanguageModeling, (5, 6, 0), (IDS,)),
    "table": (of.TextClassification, (2, 5, 6), (IDS, LABELS)),
    "translation": (of.Translation, (5, 6, 0), (IDS, IDS.flip(0))),
    "rounds": (of.Reasoning, (5,), (IDS, IDS)),
}


def task_and_batch(name, taught=False, **settings):
    kind, args, batch = TASKS[name]
    task = small(kind, *args, **settings)
    if taught and name != "rounds":
        task.teacher = Teacher(shaken(copy.deepcopy(task.model)), 0.5)
    return task, batch


def fit(task, batches, *callbacks, **settings):
    trainer = lightning.Trainer(max_epochs=1, callbacks=list(callbacks), **QUIET | settings)
    trainer.fit(task, DataLoader(batches, None))
    return trainer


def trained(name, *callbacks, count=12, trainer=None, **settings):
    """The weights and the last figures, after some batches that all differ from the one before."""
    task, batch = task_and_batch(name, taught=True, **settings)
    batches = [[t.roll(n, 0).roll(n * (t.ndim > 2), -1) for t in batch] for n in range(count)]
    logged = fit(task, batches, *callbacks, **trainer or {}).callback_metrics
    return [*task.parameters(), *logged.values()]
