"""Run by test_devices.py. Lightning starts it a second time, for the other device."""

import sys
from pathlib import Path

import lightning
import torch
from cli.stops import signal_in
from helpers import MODES, QUIET, TINY, attempt, command, shaken
from torch.utils.data import DataLoader, TensorDataset

import odeformer as of

SOLVERS = MODES | {
    f"dopri5-{mode}": of.Solver("dopri5", rtol=1e-6, atol=1e-6, gradient=mode)
    for mode in ("backprop", "checkpoint", "adjoint")
}


class Seen(lightning.Callback):
    def __init__(self):
        self.gradients, self.steps = [], []

    def on_before_optimizer_step(self, trainer, task, _):
        self.gradients.append([p.grad.clone() for p in task.parameters()])
        self.steps.append(task.solver.steps)


def train(devices, updates=2, seed=0, **settings):
    torch.manual_seed(0)
    task = shaken(
        of.Translation(9, 6, dim=8, heads=2, depth=2, weight_sets=2, dropout=0, **settings)
    )
    data = DataLoader(TensorDataset(*torch.randint(9, (2, 8, 6))), 8 // devices)
    torch.manual_seed(seed)
    seen = Seen()
    lightning.Trainer(
        devices=devices, max_steps=updates, callbacks=[seen], precision="64-true", **QUIET
    ).fit(task, data)
    return seen


def rounds(folder):
    """The inputs of each round on this device, over a stop and a resume, and the last weights."""
    seen = []
    for steps, checkpoint in ((2, None), (3, folder / "rounds.ckpt")):
        torch.manual_seed(steps)
        task = of.Reasoning(9, dim=8, heads=2, depth=2, test_rounds=2, solver=MODES["reversible"])
        task.model.embedding.register_forward_pre_hook(
            lambda part, ids: seen.append(ids[0]) if part.training else None
        )
        data = DataLoader(TensorDataset(*torch.randint(9, (2, 32, 6))), 4)
        trainer = lightning.Trainer(devices=2, max_steps=steps, **QUIET)
        trainer.fit(task, data, data, ckpt_path=checkpoint, weights_only=True)
        trainer.save_checkpoint(folder / "rounds.ckpt")
    return seen, [weight.detach() for weight in task.parameters()]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    found = {name: train(2, solver=s, kinetic=0.1).gradients for name, s in SOLVERS.items()}
    rank = torch.distributed.get_rank()
    found["elastic"] = train(2, 8, seed=rank, elastic_steps=[2, 9]).steps
    found["rounds"] = rounds(folder)
    torch.save(found, folder / f"{rank}.pt")
    for name, solver in SOLVERS.items():
        flags = ["--model.solver.method", solver.method, "--model.solver.gradient", solver.gradient]
        flags += ["--trainer.accelerator", "cpu", "--trainer.devices", 2, "--out", folder / name]
        flags += ["--trainer.limit_val_batches", 1, "--trainer.log_every_n_steps", 1]
        fit = ["fit", "--model", "ImageClassification", *TINY, "--data", "Digits", *flags]
        if not name.endswith(("-backprop", "-checkpoint")):
            command(*fit, "--trainer.max_steps", 2)
            command(*fit, "--trainer.max_steps", 4, "--resume")

    table = Path(__file__).parents[1] / "stopped/inputs/table.csv"
    fit = ["fit", "--model", "TextClassification", *TINY, "--model.dropout", 0.1]
    fit += ["--data", "LabelledText", "--data.path", table, "--data.batch_size", 4]
    fit += ["--trainer.accelerator", "cpu", "--trainer.devices", 2, "--trainer.max_epochs", 2]
    command(*fit, "--out", folder / "whole")
    status = attempt(*fit, "--out", folder / "stopped", *signal_in(7)).status
    assert status == (0 if rank else 143)
    command(*fit, "--out", folder / "stopped", "--resume")
