"""`solve`: integrate dx/dt = f(t, x)."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from odeformer.errors import UsageError
from odeformer.integrate.field import Function, PiecewiseField, Precision
from odeformer.integrate.methods import METHODS
from odeformer.integrate.plan import Leg, make_plan
from odeformer.integrate.recording import active_recording
from odeformer.integrate.runner import Runner, gradient_mode
from odeformer.integrate.solution import Solution, SolveError
from odeformer.integrate.solver import Solver, step_count

Times = Sequence[float] | Tensor
_OUTSIDE = (
    "An adaptive method, the adjoint and the reversible mode each run a loop that one graph "
    "cannot hold. Drop fullgraph=True, or call model.compile(), which compiles the field alone."
)


def solve(
    f: Function,
    x0: Tensor,
    t0: float,
    t1: float,
    solver: Solver,
    *,
    params: Iterable[Tensor] | None = None,
    times: Times | None = None,
    breaks: Times | None = None,
    kinetic: bool = False,
) -> Solution:
    """Integrate dx/dt = f(t, x) from `t0` to `t1`.

    Args:
        f: A module or function of a 0-d time and a state. It must repeat its own result.
        x0: The state at `t0`. It is carried in float32 or wider. Adaptive methods take its
            first dimension as the batch, and hold the worst sample to the tolerance.
        t0: The start.
        t1: The end, which may lie before the start.
        solver: The method, its step control and the gradient mode.
        params: The tensors besides `x0` that need gradients; by default a module's parameters.
            Under `adjoint` and `reversible`, using one that is not listed is an error.
        times: Times at which to return the state, in `Solution.path`.
        breaks: Times where `f` jumps. Adaptive methods and leapfrog start afresh there.
        kinetic: Whether to return `Solution.kinetic`.

    Raises:
        SolveError: The state became non-finite, or the solve needs more than `solver.max_nfe`.
    """
    if torch.compiler.is_compiling() and not _traceable(solver):
        if torch.compiler.is_exporting():
            raise UsageError(
                f"{solver.method} chooses its steps as it goes, which an exported graph cannot. "
                "Set a fixed solver first, such as Solver('rk4', steps=4)."
            )
        torch._dynamo.graph_break(msg=_OUTSIDE)
        settings = {"params": params, "times": times, "breaks": breaks, "kinetic": kinetic}
        return torch.compiler.disable(solve)(f, x0, t0, t1, solver, **settings)
    t0, t1 = _floats("t0 and t1", (t0, t1))
    _check(x0, t0, t1, solver)
    if isinstance(params, Tensor):
        params = [params]
    if params is None:
        plain = isinstance(f, nn.Module) and not isinstance(f, PiecewiseField)
        params = f.parameters() if plain else ()  # type: ignore[attr-defined]
    listed = list(params)
    field = f if isinstance(f, PiecewiseField) else None
    jumps = [] if breaks is None else _floats("breaks", breaks)
    wanted = [] if times is None else _floats("times", times)
    plan = make_plan(t0, t1, solver, wanted, jumps + list(field.breaks if field else ()))
    record = active_recording()
    kinetic = kinetic or (record is not None and record.kinetic)

    x = x0.to(torch.promote_types(x0.dtype, torch.float32))
    precision = Precision(x.device)
    # Without autocast, a field whose weights are in half precision needs its input so too.
    halved = not precision.enabled and not field and all(p.dtype != x.dtype for p in listed)
    dtype = x0.dtype if halved else x.dtype
    runner = Runner(solver, x, t0, field.real if field else None)

    def run(leg: Leg, x: Tensor, kinetic: bool) -> tuple[list[Tensor], Tensor | None]:
        if x.numel() == 0:
            return [x for _ in leg.stops], None
        piece, tensors = field.piece(leg.inside, x) if field else (f, ())
        low, high = _bounds(leg, jumps, torch.finfo(x.dtype).eps)

        def evaluate(t: Tensor, x: Tensor) -> Tensor:
            with precision.restore():
                value = piece(t.clamp(low, high), x.to(dtype))
            if not isinstance(value, Tensor) or value.shape != x.shape:
                got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
                raise UsageError(
                    f"f(t, x) must return a tensor of the state's shape {tuple(x.shape)}, "
                    f"not {got}."
                )
            return value.to(x.dtype)

        return runner.run(evaluate, [*tensors, *listed], x, leg, kinetic)

    needed = {node for node, _ in plan.outputs}
    states, energy = {t0: x}, x.new_zeros(())
    for leg in plan.legs:
        stops, share = run(leg, x, kinetic)
        for n, state in zip(leg.stops, stops, strict=True):
            if leg.grid[n] in needed:
                states[leg.grid[n]] = state
        x = stops[-1]
        energy = energy if share is None else energy + share

    path = None
    if times is not None:
        points = [
            states[node] if aside is None else run(aside, states[node], False)[0][-1]
            for node, aside in plan.outputs
        ]
        path = torch.stack(points) if points else x.new_empty((0, *x.shape))
    solution = Solution(x, runner.monitor.stats, path, energy if kinetic else None)
    outputs = [out for out in (x, path, solution.kinetic) if out is not None and out.numel()]
    if outputs:
        runner.finish(outputs)
    if record is not None:
        record.stats.append(solution.stats)
        record.energies.append(energy)
    return solution


def _traceable(solver: Solver) -> bool:
    return not solver.adaptive and gradient_mode(solver) not in ("adjoint", "reversible")


def _floats(name: str, values: Iterable[float | Tensor]) -> list[float]:
    if isinstance(values, int | float) or getattr(values, "ndim", 1) != 1:
        raise UsageError(f"{name} must be a flat list of numbers, such as [0.5, 1.0].")
    values = list(values)
    if any(isinstance(value, Tensor) and value.requires_grad for value in values):
        raise UsageError(f"{name} cannot get a gradient. Detach them, or scale the field instead.")
    numbers = [float(value) for value in values]
    if not all(math.isfinite(number) for number in numbers):
        raise UsageError(f"{name} must be finite, not {numbers}.")
    return numbers


def _check(x0: Tensor, t0: float, t1: float, solver: Solver) -> None:
    if not isinstance(solver, Solver):
        raise UsageError(f"solver must be a Solver, such as Solver('rk4'), not {solver!r}.")
    if not isinstance(x0, Tensor) or not x0.is_floating_point():
        got = x0.dtype if isinstance(x0, Tensor) else type(x0).__name__
        raise UsageError(f"x0 must be one floating-point tensor, not {got}.")
    steps = step_count(solver, t1 - t0)
    needed = steps * METHODS[solver.method].stages
    if not solver.adaptive and needed > solver.max_nfe:
        raise SolveError(
            f"{steps} steps of {solver.method} from t={t0:g} need {needed} evaluations, over the "
            f"limit of max_nfe={solver.max_nfe}. Lower steps, or raise max_nfe."
        )


def _bounds(leg: Leg, breaks: Sequence[float], eps: float) -> tuple[float, float]:
    """The times that the field may see: none outside the leg, and at a break this side's."""
    low, high = min(leg.grid[0], leg.grid[-1]), max(leg.grid[0], leg.grid[-1])
    margin = 2 * eps * max(abs(low), abs(high))
    for time in breaks:
        if abs(time - low) <= margin:
            low = time + margin
        elif abs(time - high) <= margin:
            high = time - margin
    return low, high
