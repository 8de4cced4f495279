"""Run by test_sharding.py, as each of two nodes on the loopback address."""

import copy
import os
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import lightning
import torch
from cli.stops import signal_in
from helpers import QUIET, TINY, attempt, command, gap, shaken
from odeformer.training.run_folder import RunFolder
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_param_group as group
from torch.utils.data import DataLoader, TensorDataset

import odeformer as of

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
IMAGES = ["--model", "ImageClassification", *TINY, "--model.weight_sets", 2, "--data", "Digits"]
IMAGES += ["--model.optimizer", "muon", "--model.ema", 0.9, "--model.clip", 0.1]
IMAGES += ["--model.solver.method", "leapfrog", "--model.solver.gradient", "reversible"]
IMAGES += ["--trainer.precision", "64-true", "--trainer.accumulate_grad_batches", 2]
IMAGES += ["--trainer.max_steps", 4, "--trainer.val_check_interval", 2, "--data.batch_size", 4]
IMAGES += ["--trainer.limit_val_batches", 1, "--trainer.log_every_n_steps", 1]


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
    task, rounds = of.Reasoning(9, dim=8, heads=2, depth=2, test_rounds=4), []
    task.model.config = replace(task.model.config, confidence=1 if rank else 1e-9)
    task.model.encoder.register_forward_hook(lambda part, *_: rounds.append(not part.training))
    data = DataLoader(TensorDataset(*torch.randint(9, (2, 4, 6))), 2)
    settings = {"num_nodes": 2, "devices": 1, "max_steps": 1, "num_sanity_val_steps": 0}
    lightning.Trainer(strategy="fully_shard", **settings, **QUIET).fit(task, data, data)
    return sum(rounds)


def fit(name, *flags, strategy="fully_shard", run=command):
    nodes = ["--trainer.accelerator", "cpu", "--trainer.devices", 1, "--trainer.num_nodes", 2]
    result = run("fit", *flags, *nodes, "--trainer.strategy", strategy, "--out", folder / name)
    distributed.barrier()
    return result.status


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(os.environ["NODE_RANK"])
    distributed.init_process_group("gloo", rank=rank, world_size=2)
    RunFolder._plot = lambda *_: None  # which would take a third of the time
    found = {name: compare(*case) for name, case in CASES.items()}
    found["bfloat16"] = compare(*CASES["checkpoint"], param_dtype=torch.bfloat16)
    found["own field"] = own_module(Field, lambda f, x: of.solve(f, x, 0, 1, REVERSIBLE).state)
    found |= {"own method": own_module(Solving, Solving.__call__), "refusals": refusals()}

    fit("ddp", *IMAGES, strategy="ddp")
    fit("whole", *IMAGES)
    found["stopped"] = fit("stopped", *IMAGES, *signal_in(3), run=attempt)
    early = ["--trainer.callbacks+", "cli.stops.EarlySignal"] * rank  # as the best is scored again
    found["early"] = fit("stopped", "--resume", *early, run=attempt)
    fit("stopped", "--resume")
    found["halting"] = halting()
    tuned = ["--init", folder / "whole", "--model.lora", 2, "--trainer.limit_val_batches", 0]
    fit("tuned", *tuned, "--data", "Digits", "--trainer.max_steps", 2)
    torch.save(found, folder / f"{rank}.pt")
    distributed.destroy_process_group()
