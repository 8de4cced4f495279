"""Trading quality against compute: the same weights under many solvers."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.integrate.methods import METHODS
from odeformer.integrate.recording import recording
from odeformer.integrate.solution import SolveError
from odeformer.integrate.solver import Solver, step_count, tolerances
from odeformer.transformer.solvers import solving_with

Row = dict[str, Any]
_METHODS = ("euler", "midpoint", "rk4", "dopri5", "tsit5")
_TOLERANCES = (1e-1, 1e-2, 1e-3)


def candidates(
    own: Solver,
    depth: int,
    methods: Sequence[str] | None = None,
    steps: Sequence[int] | None = None,
    tolerances: Sequence[float] | None = None,
) -> list[Solver]:
    """Each method at each of its step counts or tolerances; by default a spread of them."""
    if methods is None:
        usual = [name for name in _METHODS if name != "tsit5" or find_spec("torchdyn")]
        methods = list(dict.fromkeys([own.method, *usual]))
    solvers = []
    for name in methods:
        base = own.replace(method=name)
        if base.adaptive:
            solvers += [base.replace(rtol=tol, atol=tol) for tol in tolerances or _TOLERANCES]
            continue
        counts = {1, 2, math.ceil(depth / 2), math.ceil(3 * depth / 4), depth, 2 * depth, 4 * depth}
        spread = [n for n in sorted(counts) if n * METHODS[name].stages <= 4 * depth]
        solvers += [base.replace(steps=n) for n in steps or spread]
    return list(dict.fromkeys(solvers))


def explicit(solver: Solver, depth: int) -> Solver:
    """The solver with its default step count or tolerances written out."""
    if solver.adaptive:
        return solver.replace(**tolerances(solver))
    return solver.replace(steps=step_count(solver, depth))


def sweep(
    module: nn.Module, score: Callable[[], Mapping[str, Any]], solvers: Iterable[Solver]
) -> list[Row]:
    """A row for each solver with the metrics of `score()`, or the `error` that it met."""
    rows = []
    for solver in solvers:
        row: Row = {name: getattr(solver, name) for name in ("method", "steps", "rtol")}
        try:
            with solving_with(module, solver):
                row |= score()
        except (SolveError, ValueError, ImportError) as error:
            row["error"] = str(error)
        rows.append(row)
    return rows


class TightSolve:
    """How far the solves in `work` end from where they would at a tight tolerance."""

    def __init__(self, module: nn.Module, work: Callable[[], object], per_sample: bool) -> None:
        tight = Solver("dopri5", rtol=1e-6, atol=1e-6, per_sample=per_sample, max_nfe=100_000)
        try:
            with solving_with(module, tight):
                self.wanted = _ends_of(work)
        except SolveError:
            self.wanted = []

    def distance(self, work: Callable[[], object]) -> float | None:
        """Relative, over all the solves; or if they have come to differ in number, the first."""
        ends, wanted = _ends_of(work), self.wanted
        if [end.shape for end in ends] != [end.shape for end in wanted]:
            ends, wanted = ends[:1], wanted[:1]
        if not ends or not wanted:
            return None
        got, tight = (torch.cat([end.flatten().cpu() for end in side]) for side in (ends, wanted))
        return float((got - tight).norm() / tight.norm())


def _ends_of(work: Callable[[], object]) -> list[Tensor]:
    with torch.no_grad(), recording(ends=True) as record:
        work()
    return record.ends or []


@dataclass(frozen=True)
class Quality:
    """Which figure of a row says how good it is, and which way."""

    metric: str
    higher_is_better: bool

    def of(self, row: Row) -> float:
        """Higher is better. A row that failed is the worst."""
        value = row.get(self.metric, math.nan)
        return -math.inf if math.isnan(value) else value if self.higher_is_better else -value

    def mark_best(self, rows: list[Row]) -> None:
        """Set `best` on the rows that every cheaper or equally cheap row falls short of."""
        record = -math.inf
        for row in sorted(rows, key=lambda row: (row.get("nfe", math.inf), -self.of(row))):
            row["best"] = self.of(row) > record
            record = max(record, self.of(row))


@dataclass(frozen=True)
class Budget:
    """At most so many evaluations, or so much quality lost, or both."""

    max_nfe: float | None
    max_drop: float | None

    def __post_init__(self) -> None:
        if self.max_nfe is not None:
            checks.positive("--max_nfe", self.max_nfe)
        if self.max_drop is not None:
            checks.non_negative("--max_drop", self.max_drop)

    def pick(self, rows: list[Row], reference: Row | None, quality: Quality) -> Row:
        """The cheapest row within `max_drop` of the reference, or else the best affordable."""
        worked = [row for row in rows if quality.of(row) > -math.inf]
        affordable = [row for row in worked if row["nfe"] <= (self.max_nfe or math.inf)]
        if not affordable:
            raise UsageError(
                f"No solver meets --max_nfe {self.max_nfe:g}: the cheapest that worked takes "
                f"{min(row['nfe'] for row in worked):g}. Raise --max_nfe, or sweep fewer --steps."
            )
        best = min(affordable, key=lambda row: (-quality.of(row), row["nfe"]))
        if self.max_drop is None or reference is None:
            return best
        if quality.of(reference) == -math.inf:
            raise UsageError(
                "--max_drop is measured from the run's own solver, which failed. Give another "
                "with --solver.method, or use --max_nfe."
            )
        floor = quality.of(reference) - self.max_drop
        if quality.of(best) < floor:
            raise UsageError(
                f"No solver within --max_nfe {self.max_nfe:g} meets --max_drop {self.max_drop:g}: "
                f"the best loses {quality.of(reference) - quality.of(best):.3g} of "
                f"{quality.metric}. Raise one of them, or train with --model.elastic_steps."
            )
        good = [row for row in affordable if quality.of(row) >= floor]
        return min(good, key=lambda row: (row["nfe"], -quality.of(row)))
