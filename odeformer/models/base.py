"""What the task models share, and reaching the solvers inside any module."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from torch import nn

from odeformer.errors import UsageError
from odeformer.inputs.preprocessing import Preprocessing
from odeformer.integrate.solution import Stats
from odeformer.integrate.solver import Solver
from odeformer.models.hub import Shareable
from odeformer.models.transformer import ODETransformer


class Model(Shareable):
    """A transformer with its embedding and head.

    Attributes:
        task: The public name of the task that trains it, which stored files call it by.
        settings: The arguments that build it again, but for the solver.
        classes: The name of each logit, for a classifier.
        tokenizer: What turns text into its token ids, for a text model.
        preprocessing: What turns pictures into its input, for a pretrained image model.
        base_model: The Hub name of the model that it descends from.
    """

    task: ClassVar[str]

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self.settings = {name: value for name, value in settings.items() if name != "solver"}
        self.classes: list[str] | None = None
        self.tokenizer: Any = None
        self.preprocessing: Preprocessing | None = None
        self.base_model: str | None = None

    @property
    def solver(self) -> Solver:
        """Set it to run the same weights another way."""
        return ode_transformers(self)[0].solver

    @solver.setter
    def solver(self, solver: Solver) -> None:
        for transformer in ode_transformers(self):
            transformer.solver = solver

    def compile(self, **options: Any) -> None:
        """Compile each transformer's field in place, with the options of `torch.compile`."""
        for transformer in ode_transformers(self):
            transformer.compile(**options)

    @property
    def stats(self) -> Stats:
        """The evaluations of the latest call, over all its solves."""
        parts = [transformer.stats for transformer in ode_transformers(self)]
        return Stats(sum(s.nfe for s in parts), sum(s.nfe_backward for s in parts))


def end_norms(plain: bool, dim: int, transformer: dict[str, Any]) -> tuple[nn.Module, nn.LayerNorm]:
    """The norms before and after the solve. A state that enters tiny makes the field stiff."""
    if plain:
        return nn.Identity(), nn.LayerNorm(dim, transformer.get("norm_eps", 1e-5))
    return nn.LayerNorm(dim), nn.LayerNorm(dim)


def ode_transformers(module: nn.Module) -> list[ODETransformer]:
    return [part for part in module.modules() if isinstance(part, ODETransformer)]


def solving_parts(module: nn.Module) -> list[Any]:
    """Each transformer in the module, and any other part that keeps a `solver` of its own."""
    return [
        part
        for part in module.modules()
        if isinstance(part, ODETransformer) or isinstance(vars(part).get("solver"), Solver)
    ]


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
        for part, own in before:
            part.solver = solver or own.replace(**changes)
        yield
    finally:
        for part, own in before:
            part.solver = own
