"""`solve`: integrate dx/dt = f(t, x)."""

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
from odeformer.integrate.libraries import StepUnderflow
from odeformer.integrate.methods import METHODS
from odeformer.integrate.methods.base import WithEnergy
from odeformer.integrate.monitor import Monitor
from odeformer.integrate.per_sample_plan import PerSamplePlan, has_rows, times_have_rows
from odeformer.integrate.plan import Plan, Time, Times
from odeformer.integrate.recording import active_recording
from odeformer.integrate.sharding import gathered_view
from odeformer.integrate.solution import Solution
from odeformer.integrate.solver import Solver

Function = Callable[..., Tensor]
_OUTSIDE = (
    "An adaptive method, times for each sample and each gradient mode that keeps no graph run a "
    "loop that one graph cannot hold."
    " Drop fullgraph=True, or call model.compile(), which compiles the field alone."
)


def solve(
    f: Function,
    x0: Tensor,
    t0: Time,
    t1: Time,
    solver: Solver,
    *,
    args: Sequence[Tensor] = (),
    params: Iterable[Tensor] | None = None,
    times: Times | None = None,
    breaks: Times | None = None,
    kinetic: bool = False,
) -> Solution:
    """Integrate dx/dt = f(t, x) from `t0` to `t1`.

    Args:
        f: A module or function of a time and a state. It must repeat its own result. The time is
            0-d, or (batch,) where samples have times or steps of their own.
        x0: The state at `t0`. It is carried in float32 or wider. Its first dimension is the batch.
        t0: The start: a number, or (batch,).
        t1: The end, likewise. It may lie before the start.
        solver: The method, its step control and the gradient mode.
        args: Tensors with a row for each sample, for `f(t, x, *args)`. A row leaves the batch with
            its sample, and gets its gradient.
        params: The tensors besides those that need gradients; by default a module's parameters.
            Under `adjoint`, `backsolve` and `reversible`, using an unlisted one is an error.
        times: Times at which to return the state, in `Solution.path`: (n,), or (batch, n) in
            order and padded with NaN, for which the path holds the sample's end state.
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
    _check_args(args, x0, f)
    listed = None if params is None else [params] if isinstance(params, Tensor) else list(params)
    if isinstance(f, FieldModule):
        problem = f.problem(x0, listed or ())
    else:
        problem = _UsersFunction(f, tuple(args), listed, x0.dtype)
    return integrate(problem, x0, t0, t1, solver, times, kinetic, breaks)


def _check_args(args: Sequence[Tensor], x0: Tensor, f: Function) -> None:
    if not isinstance(args, list | tuple):
        raise UsageError("args must be a tuple of tensors, such as args=(rates,).")
    if args and isinstance(f, FieldModule):
        raise UsageError("A transformer's field takes no args. Give them to field() by keyword.")
    for n, each in enumerate(args):
        if not isinstance(each, Tensor) or not each.ndim or each.shape[:1] != x0.shape[:1]:
            got = f"shape {tuple(each.shape)}" if isinstance(each, Tensor) else type(each).__name__
            raise UsageError(
                f"args[{n}] must be a tensor with a row for each sample of x0, which has shape "
                f"{tuple(x0.shape)}, not {got}. Let f read what all samples share by itself."
            )


class _UsersFunction(Problem):
    def __init__(
        self, f: Function, args: tuple[Tensor, ...], params: list[Tensor] | None, dtype: torch.dtype
    ) -> None:
        owner = getattr(f, "__self__", f)  # a module, or a method of one
        self.f, self.args, self.dtype = f, args, dtype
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
            args=self.args,
            inputs=[*params, *self.args],
            module=module,
            dtype=dtype,
            precision=precision,
        )


def integrate(
    problem: Problem,
    x0: Tensor,
    t0: Time,
    t1: Time,
    solver: Solver,
    times: Times | None = None,
    kinetic: bool = False,
    breaks: Times | None = None,
    span: float | None = None,
) -> Solution:
    """`solve`, where `solver.steps` divide `span`: by default, the interval."""
    per_sample = solver.per_sample or has_rows(t0, x0) or has_rows(t1, x0) or times_have_rows(times)
    mode = gradient_mode(solver, per_sample)
    if torch.compiler.is_compiling() and (solver.adaptive or per_sample or not mode.traceable):
        _leave_graph(solver)
        arguments = problem, x0, t0, t1, solver, times, kinetic, breaks, span
        return torch.compiler.disable(integrate)(*arguments)
    _check_usable(problem, x0, solver, mode, per_sample)

    x, record = x0.to(torch.promote_types(x0.dtype, torch.float32)), active_recording()
    kinetic = kinetic or (record is not None and record.kinetic)
    kind = PerSamplePlan if per_sample else Plan
    plan = kind(problem, x, (t0, t1), solver, times, breaks, span, mode.interpolates)
    monitor, base = plan.start(problem, x), plan.method
    steps = sum([len(piece.steps) for piece in plan.grid])
    for may_repeat in (not problem.sharded, False):  # no device may solve again alone
        monitor.limit, method = base.limit(x.dtype), plan.wrapped(base)
        if x.numel():
            monitor.record(plan.t0, x)
        try:
            with Precision(x.device).restore():
                method = WithEnergy(inner=method) if kinetic else method
                result = mode(solver, monitor).run(method, problem, plan.grid, x)
        except StepUnderflow as underflow:
            raise monitor.underflow(*underflow.args) from None
        energy = result.state[-1] if kinetic else None
        monitor.check(result.end, energy)
        if not steps or x.is_meta:
            break
        if (finer := base.refined(x, result.end, monitor.peak, steps, may_repeat)) is None:
            break
        base = finer

    path, stats = None if times is None else plan.path(result, x), monitor.finished()
    if torch.compiler.is_compiling():
        side_steps = [len(segment.side_steps) for piece in plan.grid for segment in piece.segments]
        stats.nfe = (steps + sum(side_steps)) * base.stages
    elif mode.evaluates_again:
        monitor.start_backward([each for each in (result.end, energy, path) if each is not None])
    if record is not None:
        record.stats.append(stats)
        record.energies += [] if energy is None else [energy]
        if record.ends is not None:
            record.ends.append(result.end)
    return Solution(result.end, stats, path, energy)


def _leave_graph(solver: Solver) -> None:
    if not internals.exporting():
        internals.break_graph(_OUTSIDE)
    elif solver.adaptive:
        raise UsageError(
            f"{solver.method} chooses its steps as it goes, which an exported graph cannot. "
            "Set a fixed solver first, such as Solver('rk4', steps=4)."
        )
    else:
        raise UsageError("An exported graph needs an interval and times that all samples share.")


def gradient_mode(solver: Solver, per_sample: bool = False) -> type[Backprop]:
    """Where no backward pass of ours can follow, every mode is a plain forward pass."""
    if not torch.is_grad_enabled() or internals.exporting():
        return Backprop
    mode = mode_for(solver.gradient, METHODS[solver.method], solver.checkpoints, per_sample)
    if mode is None:
        raise UsageError(
            f"gradient={solver.gradient!r} needs times that all samples share. Use 'adjoint'."
        )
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


def _check_usable(
    problem: Problem, x: Tensor, solver: Solver, mode: type[Backprop], per_sample: bool
) -> None:
    if problem.sharded:
        check_sharded_solver(solver, mode)
        if not x.numel():
            raise UsageError("With sharded weights, every device needs at least one example.")
        if per_sample:
            raise UsageError("With sharded weights, all samples must share their times. Use DDP.")
    if (solver.adaptive or solver.backend == "torchdiffeq") and internals.batching():
        raise UsageError("vmap cannot batch a library. Use a fixed method with backend='auto'.")
