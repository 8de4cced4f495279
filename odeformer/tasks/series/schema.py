"""What a model of series keeps of its table: the columns, the clock, and the scales."""

import math
from dataclasses import dataclass, field, fields
from typing import Any, Self

from odeformer.errors import UsageError

Stored = dict[str, str | bool | int | float | list[str] | list[float] | None]


@dataclass(frozen=True, kw_only=True)
class Columns:
    """Which column holds what. The variables are the targets and then the inputs."""

    time_column: str
    series_column: str | None = None
    object_column: str | None = None
    label_column: str | None = None
    targets: list[str]
    inputs: list[str] = field(default_factory=list)

    @property
    def variables(self) -> list[str]:
        return [*self.targets, *self.inputs]


@dataclass(frozen=True, kw_only=True)
class Clock:
    """How a column becomes numbers: as it is, as seconds in UTC, or as a count of months.

    Attributes:
        month_day: For months, the day of the month on which readings fall; 31 for the last.
    """

    dates: bool = False
    month_day: int | None = None
    date_format: str | None = None


@dataclass(frozen=True, kw_only=True)
class Schema(Columns, Clock):
    """Durations are in the clock's unit. A model's own unit of time is the `bin`.

    Attributes:
        spacing: The usual time between two readings.
        bin: A history is averaged over bins of this width.
        season: The period of the strongest cycle, if there is one.
        means: Of each variable in training.
        scales: Their standard deviations, which are 0 for a constant.
        paces: How far each target usually moves in a bin, in standard deviations.
        weights: Of each target's readings in the loss, so that a rare one is learned too.
        constant_inputs: Those that never changed within a series, such as a body's mass.
        readings: How many the targets had in training.
        complete: Whether nearly every time has a reading of every target.
        scaling: global, or window if each history is scaled by its own mean and spread.
    """

    history: float
    horizon: float
    spacing: float
    bin: float
    season: float | None = None
    means: list[float]
    scales: list[float]
    paces: list[float]
    weights: list[float]
    constant_inputs: list[str] = field(default_factory=list)
    readings: int
    complete: bool = False
    scaling: str = "global"

    @classmethod
    def of(cls, stored: Any) -> Self:
        if not stored:
            raise UsageError(
                "A model of series is built for its table. Give --data Series, or in Python "
                "**data.describe()."
            )
        return cls(**stored)

    def stored(self) -> Stored:
        return {declared.name: getattr(self, declared.name) for declared in fields(self)}

    @property
    def bins_back(self) -> int:
        return max(1, math.ceil(self.history / self.bin - 1e-6))

    @property
    def bins_ahead(self) -> int:
        return max(1, math.ceil(self.horizon / self.bin - 1e-6))

    @property
    def period(self) -> float:
        """The season in bins, or 0 without one."""
        return (self.season or 0) / self.bin

    @property
    def small(self) -> bool:
        """Whether a model could learn the training readings by heart."""
        return self.readings < 20_000

    @property
    def driven(self) -> bool:
        """Whether it is inputs that make the targets move, and no season."""
        return bool(self.varying_inputs) and not self.season

    @property
    def varying_inputs(self) -> list[int]:
        """Their places among the inputs."""
        return [n for n, name in enumerate(self.inputs) if name not in self.constant_inputs]
