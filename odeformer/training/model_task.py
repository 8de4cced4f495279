"""The base of the built-in tasks, each of which trains one of our models."""

from dataclasses import asdict
from typing import Any, ClassVar, Self

from torch import Tensor

from odeformer.data.base import Data
from odeformer.integrate.solver import Solver
from odeformer.models.base import Model
from odeformer.training.distillation import Teacher
from odeformer.training.elastic import check_elastic
from odeformer.training.task import Figures, Task

_TRAINING = ("lr", "weight_decay", "warmup", "clip", "elastic_steps", "kinetic", "watch")


class ModelTask(Task):
    """A task around `self.model`. The arguments are those of `ODETransformer`.

    Args:
        dim: The width of a token.
        heads: Attention heads.
        depth: The length of the interval. One unit is one ordinary layer.
        block: parallel, sequential, macaron, sas or sas-p.
        weight_sets: Sets of weights along the depth, from 1 to depth.
        basis: piecewise, one set after another, or smooth, blended in t.
        time_conditioning: Whether t scales, shifts and gates the block's branches.
        sandwich: Ordinary unshared layers on each side of the solve.
        mlp_ratio: The MLP's width, as a multiple of dim.
        dropout: The rate on each branch's output. One mask serves a solve and weight set.
        activation: gelu, gelu_tanh, silu or relu.
        norm: layer, rms or none.
        norm_eps: The norm's epsilon.
        plain: The ends of GPT-2 and ViT, with no norm on entry. --init takes it from a conversion.
    """

    model_class: ClassVar[type[Model]]
    data_classes: ClassVar[tuple[str, ...]]
    teacher: Teacher | None = None

    def __init__(
        self,
        own: dict[str, Any],
        *,
        dim: int,
        heads: int,
        depth: int,
        block: str = "parallel",
        weight_sets: int = 1,
        basis: str = "piecewise",
        time_conditioning: bool = True,
        sandwich: int = 0,
        mlp_ratio: float = 4.0,
        dropout: float = 0.0,
        activation: str = "gelu",
        norm: str = "layer",
        norm_eps: float = 1e-5,
        plain: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        solver = Solver(**self._solver_changes)
        self._solver_changes = {}
        self.model: Any = self.model_class(
            **own,
            dim=dim,
            heads=heads,
            depth=depth,
            block=block,
            weight_sets=weight_sets,
            basis=basis,
            time_conditioning=time_conditioning,
            sandwich=sandwich,
            mlp_ratio=mlp_ratio,
            dropout=dropout,
            activation=activation,
            norm=norm,
            norm_eps=norm_eps,
            plain=plain,
            solver=solver,
        )
        if self.elastic_steps is not None:
            check_elastic(self, self.elastic_steps[0])
        stored = {name: value for name, value in self.model.settings.items() if not callable(value)}
        stored |= {name: getattr(self, name) for name in _TRAINING} | self._optimizing
        self.save_hyperparameters(stored | {"solver": asdict(solver), "compile": self.compiles})

    @classmethod
    def around(cls, model: Model) -> Self:
        """The task of a trained model, to evaluate it."""
        task = cls.__new__(cls)
        Task.__init__(task)
        task.model = model
        return task.train(model.training)

    def forward(self, *inputs: Any, **named: Any) -> Any:
        return self.model(*inputs, **named)

    def setup(self, stage: str) -> None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if isinstance(data, Data):
            data.equip(self.model)

    def on_fit_start(self) -> None:
        if self.teacher is not None:
            self.teacher.model.to(next(self.parameters()))

    def objective(self, figures: Figures) -> Tensor:
        if self.teacher is not None and "distillation" in figures:
            share = self.teacher.share
            mixed = (1 - share) * figures["loss"] + share * figures["distillation"]
            figures = figures | {"loss": mixed}
        return super().objective(figures)


def widened(logits: Tensor) -> Tensor:
    """A loss is taken in float32 or wider."""
    return logits if logits.element_size() >= 4 else logits.float()
