"""`solve`: integrate dx/dt = f(t, x)."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from odeformer import internals
from odeformer.errors import UsageError
from odeformer.integrate.field import BoundField, FieldModule, Precision, Problem
from odeformer.integrate.gradients import mode_for
from odeformer.integrate.gradients.backprop import Backprop
from odeformer.integrate.gradients.checkpoint import Recomputed
from odeformer.integrate.gradients.heap import HeapTrimmer
from odeformer.integrate.grid import Grid, even_nodes, landing_nodes, make_grid, snapped
from odeformer.integrate.libraries import StepUnderflow
from odeformer.integrate.methods import METHODS
from odeformer.integrate.methods.base import WithEnergy
from odeformer.integrate.monitor import Monitor
from odeformer.integrate.recording import active_recording
from odeformer.integrate.sharding import gathered_view
from odeformer.integrate.solution import Solution, SolveError
from odeformer.integrate.solver import Solver, method_of, step_count

Function = Callable[[Tensor, Tensor], Tensor]
Times = Sequence[float] | Tensor
_FAR = 256  # intervals from zero, beyond which float32 cannot tell a solve's times apart
_OUTSIDE = (
    "An adaptive method, and each gradient mode that keeps no graph, runs a loop that one graph "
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
            Under `adjoint`, `backsolve` and `reversible`, using an unlisted one is an error.
        times: Times at which to return the state, in `Solution.path`.
        breaks: Times where `f` jumps. Adaptive methods and leapfrog start afresh there.
        kinetic: Whether to return `Solution.kinetic`.

    Raises:
        SolveError: The state became non-finite, or the solve needs more than `solver.max_nfe`.
    """
    if not isinstance(solver, Solver):
        raise UsageError(f"solver must be a Solver, such as Solver('rk4'), not {solver!r}.")
    if not isinstance(x0, Tensor) or not x0.is_floating_point():
        got = x0.dtype if isinstance(x0, Tensor) else type(x0).__name__
        raise UsageError(f"x0 must be one floating-point tensor, not {got}.")
    t0, t1 = one_time("t0", t0), one_time("t1", t1)
    listed = None if params is None else [params] if isinstance(params, Tensor) else list(params)
    if isinstance(f, FieldModule):
        problem = f.problem(x0, listed or ())
    else:
        problem = _UsersFunction(f, listed, x0.dtype)
    return integrate(problem, x0, t0, t1, solver, times, kinetic, breaks)


class _UsersFunction(Problem):
    def __init__(self, f: Function, params: list[Tensor] | None, dtype: torch.dtype) -> None:
        owner = getattr(f, "__self__", f)  # a module, or a method of one
        self.f, self.dtype = f, dtype
        self.module = owner if isinstance(owner, nn.Module) else None
        if params is None:
            params = list(internals.named_weights(f).values()) if isinstance(f, nn.Module) else []
        self.params, self.sharded = params, internals.is_sharded(f)

    def modules_at(self, t: float) -> list[nn.Module]:
        return [] if self.module is None else [self.module]

    def bind(self, t: float, x: Tensor) -> BoundField:
        precision, f, module, params = Precision(x.device), self.f, self.module, self.params
        if self.sharded and module is not None:
            f = module = gathered_view(module)
            params = [*module.parameters(), *[p for p in params if not hasattr(p, "full_tensor")]]
        # Without autocast, a field whose weights are in half precision needs its input so too.
        narrow = not precision.enabled and all(p.dtype != x.dtype for p in params)
        dtype = self.dtype if narrow else x.dtype
        return BoundField(
            function=f,
            inputs=params,
            module=module,
            dtype=dtype,
            precision=precision,
        )


def integrate(
    problem: Problem,
    x0: Tensor,
    t0: float,
    t1: float,
    solver: Solver,
    times: Times | None = None,
    kinetic: bool = False,
    breaks: Times | None = None,
    span: float | None = None,
) -> Solution:
    """`solve`, where `solver.steps` divide `span`: by default, the interval."""
    mode = gradient_mode(solver)
    if torch.compiler.is_compiling() and (solver.adaptive or not mode.traceable):
        if internals.exporting():
            raise UsageError(
                f"{solver.method} chooses its steps as it goes, which an exported graph cannot. "
                "Set a fixed solver first, such as Solver('rk4', steps=4)."
            )
        internals.break_graph(_OUTSIDE)
        arguments = problem, x0, t0, t1, solver, times, kinetic, breaks, span
        return torch.compiler.disable(integrate)(*arguments)
    _check_usable(problem, x0, solver, mode)

    x = x0.to(torch.promote_types(x0.dtype, torch.float32))
    wanted, jumps = _many_times("times", times), _many_times("breaks", breaks)
    problem.origin = t0 if abs(t0) > _FAR * abs(t1 - t0) else None
    origin = problem.origin or 0.0
    grid, wanted = plan(problem, x, (t0, t1), span or t1 - t0, solver, wanted, jumps)
    record = active_recording()
    kinetic = kinetic or (record is not None and record.kinetic)
    steps = sum([len(piece.steps) for piece in grid])
    base = method_of(solver, real=problem.real)
    if solver.adaptive and solver.atol is None and x.numel():
        base = base.scaled_to(x)
    monitor = Monitor(solver.method, x, t0 - origin, solver.max_nfe if solver.adaptive else None)
    monitor.origin = origin

    for may_repeat in (not problem.sharded, False):  # no device may solve again alone
        monitor.limit = base.limit(x.dtype)
        if x.numel():
            monitor.record(t0 - origin, x)
        try:
            with Precision(x.device).restore():
                method = WithEnergy(inner=base) if kinetic else base
                result = mode(solver, monitor).run(method, problem, grid, x)
        except StepUnderflow as underflow:
            raise monitor.underflow(*underflow.args) from None
        if kinetic:
            monitor.record(t1 - origin, result.state[-1].detach() * 0)  # finite, whatever its size
        monitor.check()
        if not steps or x.is_meta:
            break
        if (finer := base.refined(x, result.state[0], monitor.peak, steps, may_repeat)) is None:
            break
        base = finer

    end = result.stops.get(t1 - origin, x)
    energy = result.state[-1] if kinetic else None
    path = None
    if times is not None:
        found = [result.stops.get(t - origin, x) for t in wanted]
        path = torch.stack(found) if found else x.new_empty((0, *x.shape))
    if torch.compiler.is_compiling():
        side_steps = sum([len(segment.side_steps) for piece in grid for segment in piece.segments])
        monitor.stats.nfe = (steps + side_steps) * base.stages
    elif mode.evaluates_again:
        monitor.start_backward([each for each in (end, energy, path) if each is not None])
    if record is not None:
        record.stats.append(monitor.stats)
        record.energies += [] if energy is None else [energy]
    return Solution(end, monitor.stats, path, energy)


def gradient_mode(solver: Solver) -> type[Backprop]:
    """Where no backward pass of ours can follow, every mode is a plain forward pass."""
    if not torch.is_grad_enabled() or internals.exporting():
        return Backprop
    mode = mode_for(solver.gradient, METHODS[solver.method], solver.checkpoints)
    assert mode is not None  # or the solver would have refused
    if mode.evaluates_again and internals.transforming():
        raise UsageError(
            f"torch.func and forward-mode derivatives cannot see through gradient="
            f"{solver.gradient!r}. Use solver.replace(gradient='backprop')."
        )
    return mode


def evaluate_once(field: BoundField, t: float, x: Tensor, solver: Solver) -> Tensor:
    """For an ordinary layer beside a solve. It is recomputed if the solve saves memory too."""
    with field.precision.restore():
        if not gradient_mode(solver).evaluates_again:
            return field(t, x)
        recomputed = Recomputed(field, Monitor(solver.method, x, t, None), HeapTrimmer())
        value = recomputed.field()(t, x)
    recomputed.seal()
    return value


def plan(
    problem: Problem,
    x: Tensor,
    interval: tuple[float, float],
    span: float,
    solver: Solver,
    times: Sequence[float] = (),
    jumps: Sequence[float] = (),
) -> tuple[Grid, list[float]]:
    """The grid, and for each of `times` the time on it that stands for it."""
    (t0, t1), size = interval, None
    if solver.adaptive or t0 == t1:
        nodes = landing_nodes(t0, t1, [*jumps, *problem.breaks], times)
    else:
        steps = step_count(solver, span)
        _check_length(solver, math.ceil((t1 - t0) / span * steps - 1e-6), t0)
        nodes, size = even_nodes(t0, t1, span, steps), span / steps
    times = snapped(times, nodes)
    if t0 == t1 or not x.numel():
        return [], times
    eps = torch.finfo(x.dtype if problem.origin is None else torch.float64).eps
    return make_grid(nodes, size, times, problem.breaks, jumps, eps, problem.origin or 0.0), times


def check_sharded_solver(solver: Solver, mode: type[Backprop] | None = None) -> None:
    """`mode` is by default the one in which that solver trains."""
    mode = mode or mode_for(solver.gradient, METHODS[solver.method], solver.checkpoints)
    if solver.adaptive or (mode is not None and not mode.shardable):
        named = solver.method if solver.adaptive else f"gradient={solver.gradient!r}"
        raise UsageError(
            f"Sharded weights need a fixed method and an exact gradient mode, not {named}: a solve "
            "that one device gives up or checks alone would leave the others waiting. Use a fixed "
            "method with gradient='adjoint', or strategy='ddp'."
        )


def _check_usable(problem: Problem, x: Tensor, solver: Solver, mode: type[Backprop]) -> None:
    if problem.sharded:
        check_sharded_solver(solver, mode)
        if not x.numel():
            raise UsageError("With sharded weights, every device needs at least one example.")
    if (solver.adaptive or solver.backend == "torchdiffeq") and internals.batching():
        raise UsageError("vmap cannot batch a library. Use a fixed method with backend='auto'.")


def _check_length(solver: Solver, steps: int, t0: float) -> None:
    needed = steps * METHODS[solver.method].stages
    if needed > solver.max_nfe:
        raise SolveError(
            f"{steps} steps of {solver.method} from t={t0:g} need {needed} evaluations, over the "
            f"limit of max_nfe={solver.max_nfe}. Lower steps, or raise max_nfe."
        )


def one_time(name: str, value: float | Tensor) -> float:
    if isinstance(value, Tensor) and value.requires_grad:
        raise UsageError(f"{name} cannot get a gradient. Detach it, or scale the field instead.")
    try:
        time = float(value)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(
            f"{name} must be one number, which serves the whole batch. For a span of its own, "
            "multiply each sample's field by that span, or solve the samples one by one."
        ) from None
    if not math.isfinite(time):
        raise UsageError(f"{name} must be finite, not {time}.")
    return time


def _many_times(name: str, values: Times | None) -> list[float]:
    if isinstance(values, int | float) or getattr(values, "ndim", 1) != 1:
        raise UsageError(f"{name} must be a flat list of numbers, such as [0.5, 1.0].")
    return [one_time(f"Each of {name}", value) for value in (() if values is None else values)]
