"""Run by test_devices.py, as each of two nodes on the loopback address."""

import copy
import os
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import lightning
import torch
from cli.stops import signal_in
from helpers import MODES, QUIET, TINY, attempt, command, gap, shaken
from measurements import saved, waves
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_param_group as group
from torch.utils.data import DataLoader, TensorDataset

import odeformer as of
from odeformer.runs.log import Plot
from odeformer.tasks.common.data import Data, Examples

REVERSIBLE = of.Solver("leapfrog", steps=6, gradient="reversible")
SOLVERS = {
    "backprop": of.Solver("rk4", steps=4),
    "checkpoint": of.Solver("midpoint", steps=4, gradient="checkpoint"),
    "adjoint": of.Solver("midpoint", steps=8, gradient="adjoint", checkpoints=2),
    "coupled": of.Solver("coupled", gradient="reversible"),
    "reversible": REVERSIBLE,
}
CASES = {name: (solver, "piecewise", True) for name, solver in SOLVERS.items()}
CASES |= {"smooth": (REVERSIBLE, "smooth", True), "one unit": (REVERSIBLE, "piecewise", False)}
DDP_SOLVERS = MODES | {
    f"dopri5-{mode}": of.Solver("dopri5", rtol=1e-6, atol=1e-6, gradient=mode)
    for mode in ("backprop", "checkpoint", "adjoint")
}
NODES = {"num_nodes": 2, "devices": 1, "strategy": "ddp"}
TABLE = Path(__file__).parents[1] / "stopped/inputs/table.csv"
TEXTS = ["--model", "TextClassification", *TINY, "--model.dropout", 0.1, "--data", "LabelledText"]
TEXTS += ["--data.path", TABLE, "--data.batch_size", 4, "--trainer.max_epochs", 2]
LOOPED = ["--model", "LanguageModeling", *TINY, "--model.rounds", 3, "--model.dropout", 0.1]
LOOPED += ["--data", "TextCorpus", "--data.path", TABLE.with_name("corpus.txt")]
LOOPED += ["--data.context", 8, "--data.batch_size", 2, "--trainer.max_steps", 6]
LOOPED += ["--trainer.limit_val_batches", 1, "--trainer.log_every_n_steps", 1]
IMAGES = ["--model", "ImageClassification", *TINY, "--model.weight_sets", 2, "--data", "Digits"]
IMAGES += ["--model.optimizer", "muon", "--model.ema", 0.9, "--model.clip", 0.1]
IMAGES += ["--model.solver.method", "leapfrog", "--model.solver.gradient", "reversible"]
IMAGES += ["--trainer.precision", "64-true", "--trainer.accumulate_grad_batches", 2]
IMAGES += ["--trainer.max_steps", 4, "--trainer.val_check_interval", 2, "--data.batch_size", 4]
IMAGES += ["--trainer.limit_val_batches", 1, "--trainer.log_every_n_steps", 1]


class Seen(lightning.Callback):
    def __init__(self):
        self.gradients, self.steps = [], []

    def on_before_optimizer_step(self, trainer, task, _):
        self.gradients.append([p.grad.clone() for p in task.parameters()])
        self.steps.append(task.solver.steps)


def train(devices, updates=2, seed=0, padded=False, **settings):
    """With padding, the devices' accumulated batches all have other counts of tokens."""
    torch.manual_seed(0)
    settings |= {"activation": "gelu", "rotary": None, "convolution": None}  # smooth, for dopri5
    task = shaken(
        of.Translation(9, 6, dim=8, heads=2, depth=2, weight_sets=2, dropout=0, **settings)
    )
    source, target = torch.randint(9, (2, 8, 6))
    if padded:
        target[torch.arange(6) > torch.tensor([0, 1, 5, 2, 3, 0, 4, 5])[:, None]] = -1
    accumulated = devices if padded else 1
    data = DataLoader(TensorDataset(source, target), 8 // devices // accumulated)
    torch.manual_seed(seed)
    seen, settings = Seen(), QUIET | (NODES if devices > 1 else {})
    settings |= {"accumulate_grad_batches": accumulated, "precision": "64-true"}
    lightning.Trainer(max_steps=updates, callbacks=[seen], **settings).fit(task, data)
    return seen


def looped(devices):
    """Each update's gradient."""
    torch.manual_seed(0)
    task = shaken(of.LanguageModeling(9, 6, dim=8, heads=2, depth=2, rounds=3, optimizer="adamw"))
    data = DataLoader(torch.randint(9, (4, 7)), 4 // devices)
    seen, settings = Seen(), QUIET | (NODES if devices > 1 else {}) | {"precision": "64-true"}
    lightning.Trainer(max_steps=6, callbacks=[seen], **settings).fit(task, data)
    return seen.gradients


def rounds():
    """The inputs of each round on this device, over a stop and a resume, and the last weights."""
    seen = []
    for steps, checkpoint in ((2, None), (3, folder / "rounds.ckpt")):
        torch.manual_seed(steps)
        task = of.Reasoning(
            9, dim=8, heads=2, depth=2, test_rounds=2, settle=None, solver=MODES["reversible"]
        )
        task.model.embedding.register_forward_pre_hook(
            lambda part, ids: seen.append(ids[0]) if part.training else None
        )
        data = DataLoader(TensorDataset(*torch.randint(9, (2, 32, 6))), 4)
        trainer = lightning.Trainer(max_steps=steps, **NODES, **QUIET)
        trainer.fit(task, data, data, ckpt_path=checkpoint, weights_only=True)
        trainer.save_checkpoint(folder / "rounds.ckpt")
    return seen, [weight.detach() for weight in task.parameters()]


class Numbers(Data):
    def read(self, part):
        return Examples(5, torch.tensor)


class Mean(of.Task):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = nn.Parameter(torch.ones(())), []

    def step(self, batch):
        if self.training:
            self.seen += batch.tolist()
        return self.weight * 0 + batch.float().mean()


def shared_out():
    """The numbers from 0 to 4 that this device trained on, and their mean in a validation."""
    trainer = lightning.Trainer(max_epochs=1, **NODES, **QUIET)
    trainer.fit(task := Mean(), Numbers(2))
    return task.seen, float(trainer.callback_metrics["val/loss"])


def fitted_twice():
    """After each fit, the logits of the model and of a deep copy."""
    torch.manual_seed(0)
    task, ids, found = of.LanguageModeling(9, 6, dim=8, heads=2), torch.randint(9, (4, 6)), []
    for _ in range(2):
        settings = NODES | {"strategy": "fully_shard", "max_steps": 1}
        lightning.Trainer(**settings, **QUIET).fit(task, DataLoader(ids, 2))
        task.load_state_dict(task.state_dict())
        found.append([model(ids).detach() for model in (task.model, copy.deepcopy(task.model))])
    return found


def sharded(model, blocks=True, **settings):
    model, mesh = copy.deepcopy(model), init_device_mesh("cpu", (2,))
    for block in [*model.before, *model.blocks, *model.after] if blocks else []:
        fully_shard(block, mesh=mesh, **settings)
    return fully_shard(model, mesh=mesh, **settings)


def collectives(work):
    """The result, and how often FSDP gathered weights and averaged gradients."""
    with (
        patch.object(group, "foreach_all_gather", wraps=group.foreach_all_gather) as gather,
        patch.object(group, "foreach_reduce", wraps=group.foreach_reduce) as average,
    ):
        return work(), (gather.call_count, average.call_count)


def compare(solver, basis, blocks, **policy):
    """The gradients' gap from one process's, and the collectives of each pass."""
    torch.manual_seed(0)
    settings = {"weight_sets": 2, "basis": basis, "sandwich": 1, "cross_attention": True}
    model = shaken(of.ODETransformer(8, 2, 2, solver=solver, **settings))
    model = model if policy else model.double()
    x, context = torch.randn(2, 4, 3, 8).to(policy.get("param_dtype", torch.float64))
    ours = sharded(model, blocks, mp_policy=MixedPrecisionPolicy(**policy))
    model.to(x.dtype)

    def loss(model, rows):
        solution = model.solve(x[rows], context=context[rows], times=[0.3, 1], kinetic=True)
        assert solution.path.element_size() >= 4
        again = model(solution.state, context=context[rows])  # as a second round would
        return again.sin().mean() + solution.path.cos().mean() + solution.kinetic

    own = slice(distributed.get_rank(), None, 2)
    for each, rows in ((model, slice(None)), (ours, own)):
        loss(each, rows).backward()
    grads = [weight.grad.full_tensor() for weight in ours.parameters()]
    error = gap(grads, [weight.grad for weight in model.parameters()])
    output, forwards = collectives(lambda: ours(x[own], context=context[own]))
    return error, forwards, collectives(output.sum().backward)[1]


class Field(nn.Linear):
    def forward(self, t, x):
        return super().forward(x).tanh()


class Solving(nn.Linear):
    def forward(self, x):
        return of.solve(self.slope, x, 0, 1, REVERSIBLE, params=self.parameters()).state

    def slope(self, t, x):
        return super().forward(x).tanh()


def own_module(kind, run):
    torch.manual_seed(0)
    field, x = kind(4, 4).double(), torch.randn(2, 4).double()
    ours = fully_shard(copy.deepcopy(field), mesh=init_device_mesh("cpu", (2,)))
    for f, rows in ((field, x), (ours, x[distributed.get_rank()])):
        run(f, rows).mean().backward()
    return gap(ours.weight.grad.full_tensor(), field.weight.grad)


def refusals():
    plain, x = of.ODETransformer(8, 2, 2), torch.randn(2, 3, 8)
    model, inner = sharded(plain), copy.deepcopy(plain)
    fully_shard(inner.blocks[0].mlp, mesh=init_device_mesh("cpu", (2,)))

    def under(model, solver):
        model.solver = solver
        return model(x)

    attempts = {
        "dopri5": lambda: under(model, of.Solver("dopri5")),
        "backsolve": lambda: under(model, of.Solver(gradient="backsolve")),
        "whole blocks": lambda: under(inner, REVERSIBLE),
        "halted": lambda: of.Loop(model).run(x, 2, halt=lambda state: state[:, 0, 0] > 0),
        "unshard()": lambda: model.field()(0.0, x),
        "only a part": lambda: model.save_pretrained(folder / "part"),
    }
    found = dict.fromkeys(attempts, "")
    for name, work in attempts.items():
        try:
            work()
        except ValueError as error:
            found[name] = str(error)
    return found


def halting():
    """The rounds that this device ran in a validation, where only the first one's inputs halt."""
    task, rounds = of.Reasoning(9, dim=8, heads=2, depth=2, test_rounds=4, settle=None), []
    task.model.config = replace(task.model.config, confidence=1 if rank else 1e-9)
    task.model.encoder.register_forward_hook(lambda part, *_: rounds.append(not part.training))
    data = DataLoader(TensorDataset(*torch.randint(9, (2, 4, 6))), 2)
    settings = NODES | {"strategy": "fully_shard", "max_steps": 1, "num_sanity_val_steps": 0}
    lightning.Trainer(**settings, **QUIET).fit(task, data, data)
    return sum(rounds)


def fit(name, *flags, strategy="fully_shard", run=command):
    nodes = ["--trainer.accelerator", "cpu", "--trainer.devices", 1, "--trainer.num_nodes", 2]
    result = run("fit", *flags, *nodes, "--trainer.strategy", strategy, "--out", folder / name)
    distributed.barrier()
    return result.status


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(os.environ["NODE_RANK"])
    distributed.init_process_group("gloo", rank=rank, world_size=2)
    Plot.draw = lambda *_: None  # which would take a third of the time
    found = {name: compare(*case) for name, case in CASES.items()}
    found["bfloat16"] = compare(*CASES["checkpoint"], param_dtype=torch.bfloat16)
    found["own field"] = own_module(Field, lambda f, x: of.solve(f, x, 0, 1, REVERSIBLE).state)
    found |= {"own method": own_module(Solving, Solving.__call__), "refusals": refusals()}

    found["ddp"] = {n: train(2, solver=s, kinetic=0.1).gradients for n, s in DDP_SOLVERS.items()}
    found["padded"] = train(2, 1, padded=True).gradients
    found["elastic"] = train(2, 8, seed=rank, elastic_steps=[2, 9]).steps
    found |= {"rounds": rounds(), "shared out": shared_out(), "twice": fitted_twice()}
    found["looped"] = looped(2)
    for name, flags, batch in (("texts", TEXTS, 7), ("looped", LOOPED, 3)):
        stopped = f"stopped {name}"
        fit(name, *flags, strategy="ddp")
        found[stopped] = fit(stopped, *flags, *signal_in(batch), strategy="ddp", run=attempt)
        fit(stopped, "--resume", strategy="ddp")

    if rank == 0:
        saved(waves(203), folder / "waves.csv")
    distributed.barrier()
    series = ["--model", "Forecasting", "--data", "Series", "--data.path", folder / "waves.csv"]
    series += ["--data.horizon", 4, "--data.batch_size", 4, "--trainer.max_steps", 2]
    for state in ("hidden", "observed"):
        fit(state, *series, "--model.state", state, strategy="ddp")

    fit("ddp", *IMAGES, strategy="ddp")
    fit("whole", *IMAGES)
    found["stopped"] = fit("stopped", *IMAGES, *signal_in(3), run=attempt)
    fit("stopped", "--resume")
    found["halting"] = halting()
    tuned = ["--init", folder / "whole", "--model.lora", 2, "--trainer.limit_val_batches", 0]
    fit("tuned", *tuned, "--data", "Digits", "--trainer.max_steps", 2)
    torch.save(found, folder / f"{rank}.pt")
    distributed.destroy_process_group()
