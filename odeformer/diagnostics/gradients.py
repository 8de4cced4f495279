"""How far a gradient mode is from the exact gradient."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from odeformer import internals
from odeformer.diagnostics.memory import peak_bytes
from odeformer.errors import UsageError
from odeformer.integrate.gradients.binomial import CHECKPOINTS
from odeformer.integrate.recording import recording
from odeformer.integrate.solver import Solver
from odeformer.transformer.solvers import ode_transformers, solving_with

Loss = Callable[[], Tensor]


def check_gradients(
    module: nn.Module, loss: Loss, solvers: Iterable[Solver], *, memory: bool = False
) -> list[dict[str, Any]]:
    """Compare the gradient under each solver with backprop through the same steps.

    The module, its gradients and the random state are left as they were.

    Args:
        module: Holds an `ODETransformer`, or has a `solver` attribute that its solves use.
        loss: Runs the module and returns a scalar. It draws the same random numbers each time.
        solvers: Those to check.
        memory: Whether to add `peak_memory`, in bytes, which takes one more pass.

    Returns:
        A dict for each solver, with `method`, `gradient`, `steps`, `rtol`, `relative_error` and
        `cosine` over all parameters, `nfe`, `nfe_backward` and `seconds`.
    """
    rows = []
    exact: dict[Solver, _Pass] = {}
    for solver in solvers:
        if not isinstance(solver, Solver):
            raise UsageError(f"solvers must be a list of Solver objects, but holds {solver!r}.")
        reference = solver.replace(gradient="backprop")
        if reference not in exact:
            exact = {reference: _differentiate(module, loss, reference)}
        run = partial(_differentiate, module, loss, solver)
        got = run()
        row = {name: getattr(solver, name) for name in ("method", "gradient", "steps", "rtol")}
        row |= _compare(got.gradient, exact[reference].gradient)
        row |= {"nfe": got.nfe, "nfe_backward": got.nfe_backward, "seconds": got.seconds}
        if memory:
            row["peak_memory"] = peak_bytes(run, next(module.parameters()).device)
        rows.append(row)
    return rows


def gradient_error(module: nn.Module, loss: Loss) -> float:
    """The relative error under the module's own solvers, in memory that is flat in steps."""
    got = _differentiate(module, loss)
    exact = _differentiate(module, loss, gradient="checkpoint", checkpoints=CHECKPOINTS)
    return _compare(got.gradient, exact.gradient)["relative_error"]


def first_examples(batch: Any, count: int) -> Any:
    """Of a plain tuple of equally long tensors. Any other batch may hold more than examples."""
    parts = [batch] if isinstance(batch, Tensor) else batch
    if type(parts) not in (list, tuple) or not all(isinstance(part, Tensor) for part in parts):
        return batch
    if len({part.shape[:1] for part in parts}) != 1 or not parts[0].ndim:
        return batch
    return internals.map_tensors(lambda part: part[:count], batch)


@dataclass
class _Pass:
    gradient: list[Tensor]
    nfe: float
    nfe_backward: float
    seconds: float


def _differentiate(
    module: nn.Module, loss: Loss, solver: Solver | None = None, **changes: Any
) -> _Pass:
    params = [p for p in module.parameters() if p.requires_grad]
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        _undisturbed(module),
        solving_with(module, solver, **changes),
    ):
        start = time.perf_counter()
        with recording() as record:
            value = loss()
        if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
            raise UsageError("loss() must return one number that depends on the module's weights.")
        if not record.stats:
            raise UsageError("loss() ran no solve. It must call the module each time.")
        gradient = torch.autograd.grad(value, params, materialize_grads=True)
        gradient[0].flatten()[:1].cpu()  # waits for a GPU
        return _Pass(list(gradient), record.nfe, record.nfe_backward, time.perf_counter() - start)


@contextmanager
def _undisturbed(module: nn.Module) -> Iterator[None]:
    devices = list({p.device for p in module.parameters()} - {torch.device("cpu")})
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    stats = [(part, part.stats) for part in ode_transformers(module)]
    try:
        with torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cuda"):
            yield
    finally:
        for buffer, value in buffers:
            buffer.data.copy_(value)  # through .data, so that graphs that saved it stay valid
        for part, own in stats:
            part.stats = own


def _compare(got: list[Tensor], exact: list[Tensor]) -> dict[str, float]:
    sums = torch.zeros(4, dtype=torch.float64)
    for ours, theirs in zip(got, exact, strict=True):
        a, b = ours.cpu().double().flatten(), theirs.cpu().double().flatten()
        sums += torch.stack([(a - b) @ (a - b), a @ a, b @ b, a @ b])
    gap, own, reference, product = sums.tolist()
    if gap == 0:
        return {"relative_error": 0.0, "cosine": 1.0}
    return {
        "relative_error": math.sqrt(gap / reference) if reference else math.inf,
        "cosine": product / math.sqrt(own * reference) if own * reference else 0.0,
    }
