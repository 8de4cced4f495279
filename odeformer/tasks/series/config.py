"""The settings of the models of series."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal

from odeformer import checks
from odeformer.errors import UsageError
from odeformer.settings import Check, setting
from odeformer.tasks.common.config import FROM_DATA, ModelConfig, two_or_more
from odeformer.tasks.series.schema import Stored

STATES = ("hidden", "observed")
Auto = Literal["auto"]  # for what suits the data


def _or_auto(check: Check) -> Check:
    return lambda name, value: None if value == "auto" else check(name, value)


@dataclass(frozen=True, kw_only=True)
class SeriesConfig(ModelConfig):
    # These models have no norms at their ends, and are never converted.
    entry_norm: ClassVar[bool] = False  # type: ignore[misc]
    end_norm: ClassVar[str] = "none"  # type: ignore[misc]
    end_norm_eps: ClassVar[float] = 1e-5  # type: ignore[misc]
    pretrained: ClassVar[bool] = False  # type: ignore[misc]

    schema: Stored | None = setting(None, f"The table's columns, clock and scales.{FROM_DATA}")
    dim: int | Auto = setting(
        "auto", "The width of a hidden token, or of the law.", _or_auto(checks.whole)
    )
    heads: int = setting(4, "Attention heads among hidden tokens.", checks.whole)
    depth: int | Auto = setting(
        "auto", "The solver's units of time in a horizon.", _or_auto(checks.whole)
    )
    dropout: float | Auto = setting(
        "auto", "The share of a token that training drops.", _or_auto(checks.fraction)
    )


@dataclass(frozen=True, kw_only=True)
class ForecasterConfig(SeriesConfig):
    state: str = setting(
        "hidden",
        "hidden: tokens sum up the history. observed: the state is the table's own columns.",
        partial(checks.one_of, valid=STATES),
    )
    rates: dict[str, str] | None = setting(None, "{x: vx} says that dx/dt is vx.")
    vectors: list[list[str]] | None = setting(
        None, "[[x, y, z], [vx, vy, vz]]: these turn with space, and the first is a position."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.state == "hidden" and (self.rates or self.vectors):
            raise UsageError(
                "rates and vectors describe an observed state. Leave them out, or leave out "
                "--model.state hidden."
            )
        if self.state == "observed" and self.dropout not in (0, "auto"):
            raise UsageError(
                "An observed state has no dropout. Give --model.state hidden for that."
            )


@dataclass(frozen=True, kw_only=True)
class SeriesClassifierConfig(SeriesConfig):
    num_classes: int = setting(
        2, f"The number of classes, or 1 for a number.{FROM_DATA}", checks.whole
    )
    labels: str = setting(
        "classes",
        f"classes or numbers.{FROM_DATA}",
        partial(checks.one_of, valid=("classes", "numbers")),
    )
    label_mean: float = setting(0.0, f"For numbers: what an output of 0 stands for.{FROM_DATA}")
    label_scale: float = setting(
        1.0, f"For numbers: their standard deviation.{FROM_DATA}", checks.positive
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.labels == "classes":
            two_or_more("num_classes", self.num_classes)
