"""Reaching the transformers and solvers inside any module."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from odeformer.errors import UsageError
from odeformer.integrate.solver import Solver
from odeformer.transformer.model import ODETransformer


def ode_transformers(module: nn.Module) -> list[ODETransformer]:
    return [part for part in module.modules() if isinstance(part, ODETransformer)]


def solving_parts(module: nn.Module) -> list[Any]:
    """Each transformer in the module, and any other part that keeps a `solver` of its own."""
    return list(filter(_solves, module.modules()))


def solvers_of(module: nn.Module) -> dict[str, Solver]:
    """Those of its solving parts, by the parts' names."""
    parts: Any = module.named_modules()
    return {name: part.solver for name, part in parts if _solves(part)}


def set_solvers(module: nn.Module, solvers: Mapping[str, Solver]) -> None:
    for name, solver in solvers.items():
        part: Any = module.get_submodule(name)
        part.solver = solver


def _solves(part: nn.Module) -> bool:
    return isinstance(part, ODETransformer) or isinstance(vars(part).get("solver"), Solver)


@contextmanager
def solving_with(module: nn.Module, solver: Solver | None = None, **changes: Any) -> Iterator[None]:
    """For a while, give every part `solver`, or its own solver with `changes`."""
    before = [(part, part.solver) for part in solving_parts(module)]
    if not before:
        raise UsageError(
            f"{type(module).__name__} holds no ODETransformer and has no `solver` attribute, so "
            "there is no solver to change."
        )
    try:
        for part, earlier in before:
            part.solver = solver or earlier.replace(**changes)
        yield
    finally:
        for part, earlier in before:
            part.solver = earlier
